"""Timings that several parts take. A span is read from the database's own record, so start-up is never in it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from jobs import JOINS, PARTS, TUNED, Agents, Job, Keyed, Work, publish_all, result_of
from report import check
from scratch import scratch_database, until, until_started, value, worker_process

from postbus import Bus

SPAN = "SELECT extract(epoch FROM max(handled_at) - min(started_at))::float8 FROM postbus.handled"
IS_DRAINED = "SELECT NOT EXISTS (SELECT FROM postbus.pending)"
STARTERS = 32


async def handling_seconds(dsn: str, deliveries: int) -> float:
    """The time from the first claim to the last commit."""
    check("Handled deliveries", await value(dsn, "SELECT count(*) FROM postbus.handled"), deliveries)
    return float(await value(dsn, SPAN))


async def drain_rate(dsn: str, agents: Agents, messages: Sequence[Work], concurrency: int = TUNED) -> float:
    """Deliveries a second, for a backlog that is in place before this process begins to work."""
    async with Bus(dsn, agents=agents, concurrency=concurrency) as bus:
        await publish_all(bus, messages)
        await value(dsn, "ANALYZE")
        await bus.run_until_idle()
    deliveries = len(agents) * sum(1 + message.hops for message in messages)
    return deliveries / await handling_seconds(dsn, deliveries)


async def hop_milliseconds(dsn: str, hops: int) -> float:
    return 1000 / await drain_rate(dsn, [Keyed], [Work(id=0, hops=hops)])


async def join_seconds(server: str, join: str, parts: int) -> float:
    async with scratch_database(server) as dsn, Bus(dsn, agents=JOINS[join], concurrency=TUNED) as bus:
        task = await bus.start(Job(parts=parts))
        await bus.run(until=task)
        check("The join's result", await task.result(), result_of(parts))
        return await handling_seconds(dsn, 1 + 2 * parts)


async def start_all(start: Callable[[], Awaitable[object]], count: int) -> None:
    numbers = iter(range(count))

    async def starter() -> None:
        for _ in numbers:
            await start()

    await asyncio.gather(*(starter() for _ in range(STARTERS)))


async def task_rate(server: str, join: str, count: int, concurrency: int = TUNED) -> float:
    """Whole tasks a second, from the first call of `start` until none is left, with one worker process."""
    async with (
        scratch_database(server) as dsn,
        worker_process(dsn, "jobs", "--concurrency", str(concurrency), bus=join) as worker,
        Bus(dsn) as client,
    ):
        await until_started(dsn, worker)
        began = monotonic()
        await start_all(lambda: client.start(Job(parts=PARTS)), count)
        await until(dsn, IS_DRAINED, True, worker, every=0.02)
        seconds = monotonic() - began
        right = f"SELECT count(*) FROM postbus.tasks WHERE result = '{result_of(PARTS)}' AND parent_id IS NULL"
        check("Tasks with the right result", await value(dsn, right), count)
    return count / seconds
