"""A clean-up outlives kill -9 at each of its commits."""

import pytest

from postbus import Bus
from tests.apps.laboratory import Laboratory
from tests.support.jobs import Go
from tests.support.kills import Kills

pytestmark = pytest.mark.slow

CLEAN_UP = ["back a", "back b", "lock", "refund done charge"]


@pytest.fixture
async def cancelled_job(dsn, sql, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))

    async def start(name):
        async with Bus(dsn, agents=[Laboratory], version="1") as bus:
            task = await bus.start(Go(), task_id=name)
            await bus.run_until_idle()
            await task.cancel()

        async def is_over():
            return await sql.value("SELECT ending IS NULL FROM postbus._tasks WHERE task_id = $1", name)

        return is_over

    return start


async def test_a_kill_after_every_commit_repeats_no_stored_step(dsn, sql, tmp_path, cancelled_job):
    kills = Kills(dsn, tmp_path, "tests.apps.laboratory:bus")
    assert await kills.chain(await cancelled_job("job")) >= 4
    assert (sorted(set(kills.calls()[3:])), kills.calls()[-2:]) == (CLEAN_UP, CLEAN_UP[2:])
    assert len(kills.calls("back")) <= 3 and len(kills.calls("lock")) == 1  # a call beside the commit is lost
    assert await sql.count("dead_letters") == 0


async def test_a_kill_at_each_commit_loses_no_step_of_the_clean_up(dsn, sql, tmp_path, cancelled_job):
    kills = Kills(dsn, tmp_path, "tests.apps.laboratory:bus")
    async for point in kills.each_point(cancelled_job):
        assert sorted(set(point.calls[3:])) == CLEAN_UP, point
        assert point.calls.count("lock") == 1 or point.when == "before", point
    assert await sql.count("dead_letters") == 0
