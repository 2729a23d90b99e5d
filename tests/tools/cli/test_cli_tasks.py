"""Listing, showing and controlling tasks, and what all commands do with bad input."""

import asyncio
import getpass
import re
import socket
import sys

import psycopg

from postbus import Budget
from postbus._tools import embedded
from tests.apps.repair_shop import Approval, Essay, Job, Part, bench
from tests.support import ROOT
from tests.support.cli import Cli, bus_fixture, cli_fixture, finished  # noqa: F401


async def test_tasks_lists_the_newest_first_by_status(bus, cli):
    done = await bus.start(Essay())
    waiting = await bus.start(Approval())
    await bus.run_until_idle()

    assert [(task["task_id"], task["result"]) for task in await cli.json("tasks")] == [
        (waiting.id, None),
        (done.id, [1, 1, 1]),
    ]
    assert [task["task_id"] for task in await cli.json("tasks", "--status", "completed")] == [done.id]
    assert "Raise --limit" in (await cli.run("tasks", "--limit", 1)).err
    assert "timed_out" in await cli.fails("tasks", "--status", "lost", status=2)


async def test_show_puts_each_message_under_the_delivery_that_sent_it(bus, cli):
    bench.set("break-bad")
    task = await bus.start(Job(parts=["fine", "bad"]), task_id="job")
    await bus.publish(Part(name="stray"), topic="nowhere", task_id="job")
    await bus.run_until_idle()
    (dead,) = (await task.replay(dry_run=True)).deliveries
    await cli.ok("replay", "--message", dead.message_id, "--payload", '{"name": "good"}')

    tree, log = (await cli.ok("show", "job")).split("\n\n")[1:]

    assert [re.match(r" *(-> \w+(  \w+)?|! .*?failed|\w+)", line)[0] for line in tree.splitlines()] == [
        "Job",
        "  -> Coordinator  handled",
        "    Part",
        "      -> Maker  handled",
        "        Made",
        "          -> Coordinator  handled",
        "    Part",
        "      -> Maker  withdrawn",
        "        ! attempt 1 failed",
        "        DeliveryFailed",
        "        Part",
        "          -> Maker  ready",
        "Part",
        "  -> unrouted",
    ]
    assert "bad is 100% broken" in tree
    assert f"replayed by {getpass.getuser()}" in log


async def test_show_has_steps_and_the_failures_before_a_success(bus, cli):
    bench.set("break-draft")
    task = await bus.start(Essay())
    await bus.run_until_idle()
    bench.clear("break-draft")
    await task.replay()
    await bus.run_until_idle()

    (delivery,) = (await cli.json("show", task.id))["messages"][0]["deliveries"]

    assert delivery["status"] == "handled"
    assert [(step["name"], step["result_preview"]) for step in delivery["steps"]] == [
        ("outline", "1"),
        ("draft", "2"),
        ("polish", "1"),
    ]
    assert "Traceback" in delivery["failures"][0]["traceback"]
    assert "* polish  done" in await cli.ok("show", task.id)


async def test_show_copes_with_a_deep_chain_in_a_large_task(cli, sql):
    await sql.execute("""
        SELECT postbus.publish('Link', '{}', task_id => 'big', id => '0');
        INSERT INTO postbus.outbox (message_id, caused_by, task_id, topic, key, type, payload, sender, sender_key,
            published_at, depth, priority, wants_reply, after_end)
        SELECT n, least(n - 1, 1500), 'big', 'Link', 'k', 'Link', '{}', 'A', 'k', now(), 0, 0, false, false
        FROM generate_series(1, 9999) n;
        INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, task_id,
            worker)
        SELECT position, now(), now(), 1, message_id, 'A', 'k', 'big', 'w' FROM postbus.outbox
    """)

    lines = (await cli.ok("show", "big")).splitlines()

    assert sum("-> A/k  handled" in line for line in lines) == 10_000
    assert "[1501] Link  9999" in lines[-2]
    assert max(map(len, lines)) < 100
    assert len((await cli.json("show", "big"))["messages"]) == 10_000


async def test_peoples_text_is_neither_markup_nor_escapes_nor_cut(bus, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    nasty = "[bold]:smile:[red]\x1b[2J\x9b\r"
    bench.set(f"break-{nasty}")
    task = await bus.start(Part(name=nasty), task_id=f"[/x]{nasty}{'x' * 900}")
    await bus.run_until_idle()

    for arguments in (["tasks"], ["show", task.id, "--tracebacks"], ["explain", task.id], ["replay", task.id]):
        said = await cli.ok(*arguments)
        assert f"[/x][bold]:smile:[red]\\x1b[2J\\x9b\\r{'x' * 900}" in said
        assert said.replace("\n", "").isprintable()


async def test_pause_resume_budget_and_signal_steer_a_task(bus, cli):
    task = await bus.start(Approval(), budget=Budget(tokens=10))

    assert await cli.json("pause", task.id) == {"task_id": task.id, "status": "paused"}
    assert "Resumed" in await cli.ok("resume", task.id)
    assert "was not paused" in await cli.ok("resume", task.id)
    assert "tokens: 0 spent, limit 10" in await cli.ok("budget", task.id)
    assert (await cli.json("budget", task.id, "--cost", "0.1"))["cost"] == {"spent": 0, "limit": 0.1}

    await bus.run_until_idle()
    assert "The task waits for 'verdict'" in await cli.ok("signal", task.id, "verdikt")
    assert "not JSON" in await cli.fails("signal", task.id, "verdict", "yes")
    await cli.ok("signal", task.id, "verdict", '{"b": 1, "a": 2}', "--id", "once")

    assert list(await finished(bus, task)) == ["b", "a"]
    assert "stays completed" in await cli.fails("cancel", task.id)
    assert "stays completed" in await cli.fails("pause", task.id)


async def test_cancel_withdraws_and_is_harmless_twice(bus, cli, sql):
    task = await bus.start(Essay())

    assert "Cancelled" in await cli.ok("cancel", task.id)
    assert "already" in await cli.ok("cancel", task.id)
    assert await sql.column("SELECT reason FROM postbus.withdrawn") == ["cancelled"]


async def test_an_unknown_task_is_one_line(cli):
    for name, *more in (["show"], ["explain"], ["cancel"], ["pause"], ["resume"], ["budget"], ["signal", "go"]):
        assert (
            await cli.fails(name, "nobody", *more) == "Error: There is no task 'nobody'. `postbus tasks` lists them.\n"
        )
        assert "surrogate" in await cli.fails(name, "\udcff", *more)


async def test_an_unreachable_database_is_named_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        for name in ("tasks", "migrate", "sweep"):
            error = await Cli(f"postgresql://me:hunter2@{place}/db").fails(name)
            assert place in error
            assert "hunter2" not in error
            assert error.count("\n") == 1


async def test_a_named_database_is_migrated_only_on_request(empty_dsn, monkeypatch):
    monkeypatch.setenv("POSTBUS_DSN", empty_dsn)
    cli = Cli(None)

    assert "Run `postbus migrate`" in await cli.fails("tasks")
    assert "Created the schema" in await cli.ok("migrate")
    assert "up to date" in await cli.ok("migrate")
    assert await cli.json("tasks") == []


async def test_with_no_database_named_the_embedded_one_is_announced_and_migrated(empty_dsn, monkeypatch):
    monkeypatch.setattr(embedded.Server, "start", lambda _: empty_dsn)

    result = await Cli(None).run("tasks", "--json")

    assert (result.status, result.out) == (0, "[]\n")
    assert "Using the embedded database" in result.err


async def test_the_embedded_database_is_not_upgraded_under_a_worker_or_by_the_doctor(empty_dsn, monkeypatch):
    monkeypatch.setattr(embedded.Server, "start", lambda _: empty_dsn)
    alembic = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "alembic", "-x", f"dsn={empty_dsn}", "upgrade", "0002", cwd=ROOT
    )
    assert await alembic.wait() == 0
    with psycopg.connect(empty_dsn, autocommit=True) as connection:
        assert "revision 0002" in (await Cli(None).run("doctor")).out
        connection.execute(
            "INSERT INTO postbus._workers (name, host, pid, handles, last_seen) VALUES ('w', '', 0, '{}', 'infinity')"
        )
        refused = await Cli(None).run("tasks")
        assert refused.status == 1 and "First stop the earlier version's processes" in refused.err
        connection.execute("DELETE FROM postbus._workers")

    upgraded = await Cli(None).run("tasks")
    assert upgraded.status == 0 and "Upgraded its schema" in upgraded.err


async def test_help_loads_nothing_heavy():
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-X", "importtime", "-m", "postbus", "--help"), stdout=-1, stderr=-1
    )
    out, imports = await process.communicate()

    assert b"replay" in out
    assert not re.findall(rb"\| +(pydantic|asyncpg|sqlalchemy|alembic|rich\.console)$", imports, re.MULTILINE)
