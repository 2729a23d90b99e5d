"""Creating the schema, by any of its routes."""

import asyncio
import hashlib
import os
import sys
from pathlib import Path

import asyncpg
import pytest
from alembic.script import ScriptDirectory
from pydantic import BaseModel

from postbus import Agent, Bus, Message, SchemaError, handler, migrations
from postbus._db import schema
from postbus._model.rows import Claimed, Finished
from tests.schema_dump import FILE
from tests.support import ROOT, Sql, running

_DEFINITIONS = """
WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = 'postbus'::regnamespace)
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'postbus'::regnamespace
UNION ALL SELECT concat_ws(' ', relname, relkind, reloptions, pg_get_viewdef(oid), pg_get_indexdef(oid)) FROM relations
UNION ALL SELECT concat_ws(' ', relname, attnum, attname, atttypid::regtype, attnotnull, attidentity, attcollation,
    pg_get_expr(adbin, adrelid))
FROM relations r JOIN pg_attribute ON attrelid = r.oid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
"""


class Ping(Message):
    pass


async def definitions(dsn, setup=None):
    connection = await asyncpg.connect(dsn)
    try:
        if setup:
            await connection.execute(setup)
        return {row[0] for row in await connection.fetch(_DEFINITIONS)}
    finally:
        await connection.close()


async def run_module(*arguments, dsn):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", *arguments),
        cwd=ROOT,
        env=os.environ | {"POSTBUS_DSN": dsn},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


def test_the_code_requires_the_newest_revision():
    assert ScriptDirectory(str(Path(migrations.__file__).parent)).get_current_head() == schema.REQUIRED


@pytest.mark.parametrize(
    ("revision", "digest"),
    [
        ("0001", "6ab273d9e0a91c07e4a649156c551b58565a2884529aa70a4013047a6f1ca59c"),
        ("0002", "8112d2fc65b3b44ebfaa94265dcfe0872047bfcc8abadd1c97e5e85c9eaf4752"),
    ],
)
def test_a_released_revision_never_changes(revision, digest):
    files = sorted((ROOT / "migrations/versions" / revision).glob("*.sql"))
    text = "".join(file.read_text("utf-8") for file in files)
    assert hashlib.sha256(text.encode()).hexdigest() == digest, "put the change in a new revision"


async def test_schema_sql_is_current(dsn, empty_dsn):
    assert await definitions(empty_dsn, FILE.read_text()) == await definitions(dsn), "run `make schema`"


async def test_alembic_from_the_root_does_the_same(dsn, empty_dsn):
    assert await run_module("alembic", "upgrade", "head", dsn=empty_dsn) == (0, "")
    assert await definitions(empty_dsn) == await definitions(dsn)


async def test_alembic_can_print_the_sql_instead(dsn, empty_dsn):
    _, script = await run_module("alembic", "upgrade", "head", "--sql", dsn="")
    assert await definitions(empty_dsn, script) == await definitions(dsn)


async def test_processes_migrate_at_once_beside_the_users_own_history(empty_dsn):
    connection = await asyncpg.connect(empty_dsn)
    await connection.execute("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    await connection.execute("SELECT pg_advisory_lock(hashtext('postbus.migrate'), 0)")
    runs = asyncio.gather(*(run_module("postbus", "migrate", dsn=empty_dsn) for _ in range(4)))
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
    while await connection.fetchval(waiting) < 4:
        assert not runs.done(), runs.result()
        await asyncio.sleep(0.02)
    await connection.execute("SELECT pg_advisory_unlock_all()")
    assert [status for status, _ in await runs] == [0] * 4
    versions = "SELECT a.version_num, b.version_num FROM alembic_version a, postbus.alembic_version b"
    assert await connection.fetch(versions) == [("theirs", schema.REQUIRED)]
    await connection.close()


async def test_a_missing_schema_names_the_command_and_may_be_made_inside_the_block(empty_dsn):
    bus = Bus(empty_dsn)
    with pytest.raises(SchemaError, match=r"no Postbus schema\. Run `postbus migrate`"):
        await bus.run()
    async with bus:
        with pytest.raises(SchemaError):
            await bus.publish(Ping())
        await bus.migrate()
        assert await bus.publish(Ping(), id="stored") == "stored"


async def test_an_older_schema_is_refused_and_a_newer_one_accepted(dsn, sql):
    await sql.execute("UPDATE postbus.alembic_version SET version_num = '0000'")
    with pytest.raises(SchemaError, match=r"revision 0000 .* `postbus migrate`"):
        await Bus(dsn).run()
    await sql.execute("UPDATE postbus.alembic_version SET version_num = '9999'")
    async with Bus(dsn) as bus:
        await bus.migrate()
        await bus.publish(Ping())
    assert await sql.count("messages") == 1


async def test_work_that_was_begun_at_revision_0001_is_finished_after_a_migration(empty_dsn, monkeypatch):
    class Ids(BaseModel):
        seen: list[str] = []

    class Keeper(Agent[Ids]):
        @handler
        async def on_ping(self, message: Ping, ctx):
            self.state.seen.append(ctx.message_id)
            if ctx.task_id:
                ctx.complete(self.state.seen)

    async def earlier_turn(token, done=None):
        turn = "SELECT claimed FROM postbus._turn('earlier', 0, NULL, $1, NULL, $2, 1, '{Keeper}', NULL, NULL, 1)"
        return Claimed._make((await sql.value(turn, done, token))[0])

    assert await run_module("alembic", "upgrade", "0001", dsn=empty_dsn) == (0, "")
    sql = await Sql.on(await asyncpg.connect(empty_dsn))
    with monkeypatch.context() as patch:
        patch.setattr(schema, "REQUIRED", "0001")
        async with Bus(empty_dsn, agents=[Keeper]) as bus:
            for id, delay in [("handled", None), ("running", None), ("queued", None), ("delayed", 3600)]:
                await bus.publish(Ping(), id=id, delay=delay)
            await bus.start(Ping(), task_id="job", key="default")
    await sql.execute(
        "INSERT INTO postbus._workers (name, host, pid, handles) VALUES ('earlier', '', 0, $1)", {"Keeper": ["Ping"]}
    )
    first = await earlier_turn(1 << 40)
    await earlier_turn(1 << 50, [Finished(first.id, first.token, first.mailbox, 1, '{"seen": ["handled"]}')])
    views = [f"SELECT * FROM postbus.{view}" for view in ("messages", "pending", "handled", "agent_states", "tasks")]
    before = [await sql.rows(view) for view in views]

    await Bus(empty_dsn).migrate()
    assert [await sql.rows(view) for view in views] == before
    async with running(Bus(empty_dsn, agents=[Keeper])) as bus:
        assert await bus.task("job").result(timeout=60) == ["handled", "running", "queued", "postbus.start:job"]
        await sql.skip(3600)
        await sql.until_count("handled WHERE message_id = 'delayed'", 1)
    await sql.connection.close()
