"""Tail shows each committed message once, however late its commit."""

import asyncio
import json
import signal
import subprocess

import asyncpg
import pytest

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus.recovery.explain import following
from postbus.recovery.explain.following import Filter, Follower
from tests.support import forks
from tests.support.cli import cli_fixture  # noqa: F401

PUBLISH = "SELECT postbus.publish('Note', '{}', id => $1)"
MANY = "SELECT postbus.publish('Bulk', '{}') FROM generate_series(1, $1)"


@pytest.fixture
async def db(dsn):
    async with Database(Dsn.resolve(dsn), 1) as db:
        yield db


@pytest.fixture
async def other(dsn):
    connection = await asyncpg.connect(dsn)
    yield connection
    connection.terminate()


async def test_a_late_commit_is_shown_and_gaps_are_forgotten_once_nobody_can_fill_them(db, sql, other):
    follower = Follower(db, Filter())

    async def look():
        return [row["message_id"] async for row in follower._rows([at for at, _ in await follower._look()])]

    await other.execute("BEGIN")
    await other.execute(PUBLISH, "open before the start")
    await sql.execute(PUBLISH, "past")
    assert [row["message_id"] async for row in follower.past(10)] == ["past"]
    await other.execute(PUBLISH, "open after it")
    await sql.execute(PUBLISH, "past")  # a duplicate, which leaves a gap for good
    await sql.execute(PUBLISH, "prompt")
    assert [await look() for _ in range(4)] == [["prompt"], [], [], []]
    await other.execute("COMMIT")
    assert [await look() for _ in range(2)] == [["open before the start", "open after it"], []]
    assert len(follower._gaps) == 1


async def test_a_late_commit_of_many_pages_is_shown_whole(db, sql, other, monkeypatch):
    monkeypatch.setattr(following, "_POLL", 0.01)
    follower = Follower(db, Filter(types=["Note"]))
    async with other.transaction():
        await other.execute(MANY, following._PAGE + 10)
        await other.execute(PUBLISH, "last of many")
        await sql.execute(PUBLISH, "prompt")
        assert [row async for row in follower.past(0)] == []
    await sql.execute(PUBLISH, "after")
    new = follower.new()
    assert [(await anext(new))["message_id"] for _ in range(2)] == ["last of many", "after"]


async def test_filters_and_the_exact_payload(sql, cli):
    exact = '{"b": 1e400,\n "a": "\\u0000 \u00e9\U0001f600\u009b\u202e", "n": 0.10000000000000000001}'
    await sql.execute("SELECT postbus.publish('A', $1::text, topic => 'x.\x1b', key => 'k', id => 'a')", exact)
    await sql.execute("SELECT postbus.publish('B', json_build_object('text', repeat('long', 99)), 'x.b', id => 'b')")
    await sql.execute("SELECT postbus.publish('B', '{}', task_id => 't', id => 'c')")

    async def shown(*arguments):
        lines = (await cli.ok("tail", "--no-follow", "--json", *arguments)).splitlines()
        return "".join(json.loads(line)["message_id"] for line in lines)

    assert await shown() == await shown("--type", "A", "--type", "B") == "abc"
    assert await shown("-n", 2) == await shown("--type", "B") == "bc"
    assert await shown("--topic", "x.*") == await shown("--limit", 2) == "ab"
    assert [await shown(*pair) for pair in (("--task", "t"), ("--key", "k"), ("--sender", "Z"))] == ["c", "a", ""]
    line = await cli.ok("tail", "--no-follow", "--json", "--key", "k")
    assert json.loads(line, parse_float=str)["payload"] == json.loads(exact, parse_float=str)
    first, second, _ = (await cli.ok("tail", "--no-follow")).splitlines()
    assert first.isprintable() and "A  topic=x.\\x1b  key=k  {" in first and second.endswith("...")
    assert "only a prefix" in await cli.fails("tail", "--topic", "*.b")


async def test_the_command_prints_as_messages_come_and_stops_on_ctrl_c(dsn, sql, other):
    process = await forks.python("-m", "postbus", "tail", "--dsn", dsn, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        async with asyncio.timeout(60):
            assert b"Following" in await process.stderr.readline()
            async with other.transaction():
                await other.execute("SELECT postbus.publish('Late', '{}')")
                await sql.execute(PUBLISH, "live")
                assert (await process.stdout.readline()).endswith(b"Z  Note  {}\n")
            assert (await process.stdout.readline()).endswith(b"Z  Late  {}\n")
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
