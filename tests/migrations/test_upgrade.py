"""The steps of "Upgrade without downtime" in docs/deploy.md, with real workers and traffic throughout."""

import asyncio
import shutil
import signal

from postbus import Bus
from postbus._db import schema
from tests.apps.releases import Order, Tick
from tests.support import ROOT, until

APP = "tests.apps.releases"
# The tables of every turn, in another order than a turn locks them, and with their row types in use.
ADDITIONS = """
ALTER TABLE postbus.outbox ADD COLUMN region text;
ALTER TABLE postbus._tasks ADD COLUMN region text;
ALTER TABLE postbus._steps ADD COLUMN region text;
ALTER TABLE postbus._deliveries ADD COLUMN region text NOT NULL DEFAULT 'home';
CREATE TABLE postbus._regions (name text PRIMARY KEY);
"""


def write_next_release(folder):
    shutil.copytree(ROOT / "migrations", folder, ignore=shutil.ignore_patterns("__pycache__"))
    script = (folder / "script.py.mako").read_text()
    for name, value in {"message": "Add regions.", "up_revision": "9000", "down_revision": schema.REQUIRED}.items():
        script = script.replace(f"${{{name}}}", value)
    (folder / "versions/9000_regions.py").write_text(script)
    (folder / "versions/9000").mkdir()
    (folder / "versions/9000/01_regions.sql").write_text(ADDITIONS)


async def test_an_old_worker_goes_on_through_a_migration_and_hands_over_to_a_new_one(dsn, sql, workers, tmp_path):
    write_next_release(tmp_path / "migrations")
    sent, is_over = [], asyncio.Event()

    async def traffic():
        while not is_over.is_set():
            await bus.publish(Tick(n=len(sent)))
            sent.append(len(sent))
            await asyncio.sleep(0.02)

    async def more_is_handled():
        mark = len(sent)
        await until(lambda: sql.count(f"agent_states WHERE state -> 'ticks' @> '{mark + 1}'"), 60)

    old = await workers.start(f"{APP}:bus")
    await sql.until_count("workers", 1, 60)  # what comes before its subscriptions is backfilled, in no promised order
    async with Bus(dsn) as bus:
        publishing = asyncio.create_task(traffic())
        early, late = await bus.start(Order()), await bus.start(Order())
        await sql.until_count("steps WHERE status = 'waiting'", 2, 60)
        await more_is_handled()

        too_soon = await workers.python("-m", APP, "worker", f"{APP}:bus")
        assert await too_soon.wait() == 1 and "this version needs 9000" in workers.log()
        assert await (await workers.python("-m", APP, "migrate")).wait() == 0
        assert await sql.count("alembic_version WHERE version_num = '9000'") == 1
        await more_is_handled()
        await early.signal("go")
        assert await early.result(60) == [old.pid, old.pid]

        new = await workers.python("-m", APP, "worker", f"{APP}:bus")
        await sql.until_count("workers", 2, 60)
        await more_is_handled()
        old.send_signal(signal.SIGTERM)
        assert await old.wait() == 0
        await more_is_handled()
        await late.signal("go")
        assert await late.result(60) == [old.pid, new.pid]

        is_over.set()
        await publishing
        await sql.until_count("pending", 0)
        assert await bus.export_state("Tally") == {"default": {"ticks": sent}}
    assert await sql.count("failures") == 0
