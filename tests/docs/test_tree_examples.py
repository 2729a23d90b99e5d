"""The order and the research job, with kills, and with a cancel and a time-out at every step."""

import asyncio
from itertools import pairwise

import pytest

from postbus import Bus
from tests.apps.tree_examples import order, research
from tests.support import connected
from tests.support.kills import Kills

pytestmark = pytest.mark.slow

OPPOSITES = {"reserve": "release", "charge": "refund", "ship": "recall"}
STATUSES = {"cancel": "cancelled", "deadline": "timed_out"}
SUBJECTS = ["subject 1", "subject 2", "subject 7"]


@pytest.fixture
def kills(dsn, tmp_path):
    return Kills(dsn, tmp_path, "tests.apps.tree_examples:bus")


def all_is_over(sql):
    query = """SELECT NOT EXISTS (SELECT FROM postbus._tasks WHERE outcome IS NULL OR ending IS NOT NULL)
        AND NOT EXISTS (SELECT FROM postbus._deliveries)"""
    return lambda: sql.value(query)


def assert_taken_back(calls, last_step):
    """A kill may repeat a call, under the same key."""
    steps = list(OPPOSITES)[: list(OPPOSITES).index(last_step) + 1]
    made = [call.split() for call, following in pairwise([*calls, None]) if call != following]
    assert [words[0] for words in made] == [*steps, *(OPPOSITES[step] for step in reversed(steps))]
    keys = [words[-1] for words in made]
    assert keys == keys[::-1]
    assert len(set(keys)) == len(steps)


@pytest.mark.parametrize("how", STATUSES)
@pytest.mark.parametrize("step", OPPOSITES)
async def test_an_order_that_is_ended_at_a_step_is_taken_back_through_kills(dsn, sql, kills, tmp_path, how, step):
    (tmp_path / "ending").write_text(f"{how} job {step}")
    async with Bus(dsn) as bus:
        task = await bus.start(order.Order(item="tea"), to="Orders", task_id="job")
        assert await kills.chain(all_is_over(sql)) >= 3
        assert await task.status() == STATUSES[how]
    assert_taken_back(kills.calls(), step)


@pytest.mark.timeout(300)
async def test_an_order_that_fails_is_taken_back_wherever_its_worker_dies(dsn, sql, kills):
    async with Bus(dsn) as bus:

        async def start(name):
            await bus.start(order.Order(item="the moon"), to="Orders", task_id=name)
            return all_is_over(sql)

        async for point in kills.each_point(start):
            assert_taken_back(point.calls, "ship")
    assert await sql.count("tasks WHERE status <> 'failed'") == 0


async def test_an_order_that_goes_well_is_not_taken_back(dsn, sql, kills):
    async with Bus(dsn) as bus:
        task = await bus.start(order.Order(item="tea"), to="Orders")
        await kills.chain(all_is_over(sql))
        assert await task.result(0) == "shipped"
    assert [call.split()[0] for call in kills.calls()] == list(OPPOSITES)


async def test_research_takes_what_has_come_and_stops_the_rest_through_kills(dsn, sql, kills):
    async def let_the_time_run_out():
        await sql_of_clock.until_count("tasks WHERE status = 'completed'", 2, timeout=100)
        await sql_of_clock.until_count("steps WHERE kind = 'join'", 1, timeout=100)
        await sql_of_clock.skip(600)

    async with Bus(dsn) as bus, connected(dsn) as sql_of_clock:
        task = await bus.start(research.Study(question="Why?", subjects=SUBJECTS, patience=600), to="Lead")
        await asyncio.gather(kills.chain(all_is_over(sql)), let_the_time_run_out())
        result = await task.result(0)
    assert result == {
        "findings": 2,
        "stopped": 1,
        "summary": "<Why? <Read <Sources on subject 1>> <Read <Sources on subject 2>>.>",
    }
    assert await sql.value("SELECT tokens FROM postbus.tasks WHERE parent_id IS NULL") == 500


@pytest.mark.parametrize("how", STATUSES)
@pytest.mark.parametrize("step", ["Sources on subject 1", "Read <Sources on subject 1", "Why?"])
async def test_research_that_is_ended_at_a_step_leaves_nothing_running(dsn, sql, kills, tmp_path, how, step):
    (tmp_path / "ending").write_text(f"{how} job {step}")
    subjects = SUBJECTS[:2] if step == "Why?" else SUBJECTS
    async with Bus(dsn) as bus:
        await bus.start(research.Study(question="Why?", subjects=subjects, patience=600), to="Lead", task_id="job")
        await kills.chain(all_is_over(sql))
    statuses = await sql.column("SELECT status FROM postbus.tasks ORDER BY parent_id NULLS FIRST")
    assert statuses[0] == STATUSES[how]
    assert set(statuses[1:]) <= {"completed", STATUSES[how]}
    assert statuses.count(STATUSES[how]) >= (1 if step == "Why?" else 3)
    assert bool(kills.calls("Why?")) == (step == "Why?")
