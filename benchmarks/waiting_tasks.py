"""What tasks in a long wait cost an idle worker, and how fast a signal wakes one of them."""

import asyncio
import random
import statistics
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import NamedTuple

import psutil
from report import Options, Table
from scratch import connections, scratch_database, until, until_started, value, worker_process

from postbus import Agent, Bus, Context, Message, handler

CHUNK = 1000
SIGNALS = 20
SUSPENDED = "SELECT count(*) FROM postbus.pending WHERE status = 'waiting' AND worker IS NULL"


class Review(Message):
    pass


class Approver(Agent):
    @handler
    async def on_review(self, message: Review, ctx: Context) -> None:
        ctx.complete(await ctx.wait_for("approval", timeout=timedelta(days=30)))


bus = Bus(agents=[Approver])  # the worker process imports this


class Footprint(NamedTuple):
    megabytes: float
    cpu_percent: float
    connections: int


async def idle_footprint(dsn: str, worker: psutil.Process, seconds: float) -> Footprint:
    worker.cpu_percent()
    await asyncio.sleep(seconds)
    return Footprint(worker.memory_info().rss / 1e6, worker.cpu_percent(), await connections(dsn))


async def start_tasks(dsn: str, count: int) -> None:
    async with Bus(dsn) as client:
        for first in range(0, count, CHUNK):
            numbers = range(first, min(first + CHUNK, count))
            await asyncio.gather(*(client.start(Review(), task_id=f"task-{n}") for n in numbers))


async def wake_times(dsn: str, count: int) -> list[float]:
    """Milliseconds from the signal's storing to the task's completion, both on the database's clock."""
    async with Bus(dsn) as client:
        for n in random.sample(range(count), min(SIGNALS, count)):
            task = client.task(f"task-{n}")
            await task.signal("approval", n)
            if await task.result(60) != n:
                raise RuntimeError(f"{task.id} got another task's signal.")
            await asyncio.sleep(0.1)  # so that each signal finds the worker at rest
    times: list[timedelta] = await value(
        dsn, "SELECT array_agg(finished_at - sent_at) FROM postbus._signals JOIN postbus.tasks USING (task_id)"
    )
    return [time.total_seconds() * 1000 for time in times]


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    count, idle_seconds = options.size((100_000, 10), (10, 1))
    idle = Table("An idle worker among waiting tasks", ["Waiting tasks", "RSS MB", "CPU, % of a core", "Connections"])
    async with scratch_database(server) as dsn, worker_process(dsn, "waiting_tasks") as worker:
        await until_started(dsn, worker)
        idle.add(0, *await idle_footprint(dsn, worker, idle_seconds))
        await start_tasks(dsn, count)
        await until(dsn, SUSPENDED, count, worker, every=1)
        idle.add(count, *await idle_footprint(dsn, worker, idle_seconds))
        yield idle
        wakes = await wake_times(dsn, count)
    table = Table("From a signal to its completed task", ["Signals", "Median ms", "Slowest ms"])
    table.add(len(wakes), statistics.median(wakes), max(wakes))
    yield table
