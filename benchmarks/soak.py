"""Whole tasks at a steady rate with retention on: whether memory, table size and latency stay flat."""

import asyncio
import sys
from collections.abc import AsyncIterator
from statistics import median, quantiles
from time import monotonic

from jobs import JOINS, PARTS, Job, result_of
from report import MET, Options, Table, check, shown
from scratch import scratch_database, until_started, value, worker_process

from postbus import Bus

RATE = 20  # tasks a second, of 11 messages each
LIMIT = 1.3
RETENTION = 60
WATCHED = ["RSS MB", "Tables MB", "Stored tasks", "Median ms"]
SIZE = """
SELECT sum(pg_total_relation_size(oid))::float8 / 1e6 FROM pg_class
WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r'
"""

bus = Bus(agents=JOINS["coordinated"], retention=RETENTION)  # the worker process imports this


async def task_milliseconds(client: Bus) -> float:
    began = monotonic()
    task = await client.start(Job(parts=PARTS))
    check("A task's result", await task.result(RETENTION), result_of(PARTS))
    return 1000 * (monotonic() - began)


async def steadily(client: Bus, count: int) -> list[float]:
    """Starts keep to the clock, so that a slow task delays no other."""
    began, tasks = monotonic(), []
    async with asyncio.TaskGroup() as group:
        for number in range(1, count + 1):
            await asyncio.sleep(began + number / RATE - monotonic())
            tasks.append(group.create_task(task_milliseconds(client)))
    return [task.result() for task in tasks]


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    intervals, seconds = options.size((20, options.minutes * 3), (4, 0.25))
    count = max(round(RATE * seconds), 2)
    table = Table(f"Soak: {RATE} tasks a second, kept for {RETENTION} s", ["Minute", "Tasks", *WATCHED, "p99 ms"])
    figures: list[list[float]] = []
    async with scratch_database(server) as dsn, worker_process(dsn, "soak") as worker, Bus(dsn) as client:
        await until_started(dsn, worker)
        began = monotonic()
        for _ in range(intervals):
            times = await steadily(client, count)
            stored = await value(dsn, "SELECT count(*) FROM postbus.tasks")
            figures.append([worker.memory_info().rss / 1e6, await value(dsn, SIZE), stored, median(times)])
            p99 = quantiles(times, n=100, method="inclusive")[-1]
            table.add((monotonic() - began) / 60, len(times), *figures[-1], p99)
            print(", ".join(f"{name} {shown(cell)}" for name, cell in table.rows[-1].items()), file=sys.stderr)
    yield table

    # In the first quarter the tables fill, and autovacuum finds its pace.
    quarter = intervals // 4
    trend = Table("Soak: trend", ["Median of", "Second quarter", "Last quarter", "Ratio", "Limit", MET])
    for name, series in zip(WATCHED, zip(*figures, strict=True), strict=True):
        early, late = median(series[quarter : 2 * quarter]), median(series[-quarter:])
        trend.add(name, early, late, late / early, LIMIT, late / early <= LIMIT)
    yield trend
