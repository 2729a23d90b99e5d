"""What tasks in a long wait cost an idle worker, and how fast a signal wakes one of them.

python benchmarks/waiting_tasks.py postgresql://postgres@localhost/postgres [--tasks 100000]

It works in a scratch database, which it creates on that server and drops at the end.
"""

import argparse
import asyncio
import os
import random
import statistics
from datetime import timedelta
from time import monotonic
from typing import NamedTuple

import psutil
from scratch import scratch_database, value, worker_process

from postbus import Agent, Bus, Context, Message, handler

CHUNK = 1000
SIGNALS = 20
SUSPENDED = "SELECT count(*) FROM postbus.pending WHERE status = 'waiting' AND worker IS NULL"
CONNECTIONS = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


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


async def until_count(dsn: str, query: str, count: int, worker: psutil.Process) -> None:
    while await value(dsn, query) != count:
        if not worker.is_running():
            raise RuntimeError("The worker process ended; its log is above.")
        await asyncio.sleep(1)


async def idle_footprint(dsn: str, worker: psutil.Process, seconds: float) -> Footprint:
    worker.cpu_percent()
    await asyncio.sleep(seconds)
    return Footprint(worker.memory_info().rss / 1e6, worker.cpu_percent(), await value(dsn, CONNECTIONS))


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


async def measure(server: str, count: int, idle_seconds: float) -> None:
    async with scratch_database(server) as dsn, worker_process(dsn, "waiting_tasks") as worker:
        await until_count(dsn, "SELECT count(*) FROM postbus.workers", 1, worker)
        empty = await idle_footprint(dsn, worker, idle_seconds)
        began = monotonic()
        await start_tasks(dsn, count)
        await until_count(dsn, SUSPENDED, count, worker)
        took = monotonic() - began
        waiting = await idle_footprint(dsn, worker, idle_seconds)
        wakes = await wake_times(dsn, count)
        version = await value(dsn, "SHOW server_version")

    print(f"\nPostgres {version}, {os.cpu_count()} cores. {count:,} tasks were waiting after {took:.0f} s.\n")
    print(f"{'Waiting tasks':>13}  {'Memory (RSS)':>12}  {'Idle CPU':>8}  {'Connections':>11}")
    for tasks, footprint in ((0, empty), (count, waiting)):
        print(f"{tasks:13,}  {footprint.megabytes:9.0f} MB  {footprint.cpu_percent:7.1f}%  {footprint.connections:11}")
    print(f"\nSignal to completed task: median {statistics.median(wakes):.0f} ms,", end=" ")
    print(f"slowest of {len(wakes)} {max(wakes):.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dsn", help="a server on which this user may create databases")
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--idle-seconds", type=float, default=10, help="how long each idle measurement lasts")
    options = parser.parse_args()
    if options.tasks < 1:
        parser.error("--tasks must be at least 1")
    asyncio.run(measure(options.dsn, options.tasks, options.idle_seconds))


if __name__ == "__main__":
    main()
