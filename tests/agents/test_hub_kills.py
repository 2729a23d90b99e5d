"""Hubs whose program or workers are killed."""

import asyncio
import signal

import pytest

from postbus import Bus
from tests.apps import salon
from tests.support import until
from tests.support.kills import Kills

SAID = ["Welcome", "1 after user", "2 after ann", "Bob has left", "2 after user", "5 after cy"]
CALLS = ["ann 1", "bob 2", "cy 2", "ann 5"]
PROGRAM = """
import asyncio, sys
from postbus import Bus
from tests.apps.salon import evening

async def main():
    async with Bus() as bus:
        await evening(bus, "night", die_after=int(sys.argv[1]))

asyncio.run(main())
"""


async def assert_whole(sql):
    assert await sql.column("SELECT text FROM postbus.transcripts ORDER BY position") == SAID
    heard = await sql.rows("SELECT agent, count(*) FROM postbus._chat_histories GROUP BY 1 ORDER BY 1")
    assert heard == [("ann", 6), ("bob", 3), ("cy", 4)]
    assert await sql.count("_chat_hubs") == await sql.count("subscriptions WHERE topic LIKE 'postbus.hub:%'") == 0


async def test_a_program_that_is_killed_between_calls_goes_on_with_members_on_two_workers(sql, workers, tmp_path):
    await workers.start("tests.apps.salon:bus", "--agent", "ann")
    await workers.start("tests.apps.salon:bus", "--agent", "bob", "--agent", "cy")
    await until(lambda: sql.count("workers"))
    for die_after, members in [(1, ["ann", "bob"]), (3, ["ann", "bob", "cy"]), (5, ["ann", "cy"]), (2, ["ann", "cy"])]:
        assert await (await workers.python("-c", PROGRAM, die_after)).wait() == -signal.SIGKILL
        assert await sql.column("SELECT members FROM postbus._chat_hubs") == [members]
    assert await (await workers.python("-c", PROGRAM, -1)).wait() == 0

    await assert_whole(sql)
    assert (tmp_path / "calls").read_text().splitlines() == CALLS
    assert await sql.value("SELECT count(DISTINCT worker) FROM postbus.handled") == 2


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_a_hub_ends_the_same_when_its_worker_is_killed_after_every_commit(dsn, sql, tmp_path):
    kills = Kills(dsn, tmp_path, "tests.apps.salon:bus", "--concurrency", "1")
    async with Bus(dsn, agents=salon.team.agents) as bus:
        program = asyncio.create_task(salon.evening(bus, "night"))
        assert await kills.chain(program.done) >= 15
        await program
    await assert_whole(sql)
    assert kills.calls() == CALLS
