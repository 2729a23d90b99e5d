"""What a worker takes when it is idle and when it holds many slow calls, and how fast the command line starts."""

import asyncio
from asyncio.subprocess import DEVNULL
from collections.abc import AsyncIterator
from statistics import median
from time import monotonic

from jobs import Work, publish_all
from report import MET, Cell, Options, Table, check
from scratch import connections, python, scratch_database, until_started, value, worker_process
from timings import IS_DRAINED, handling_seconds

from postbus import Bus

AT_ONCE = "SELECT count(*) FROM postbus.handled WHERE started_at < (SELECT min(handled_at) FROM postbus.handled)"


def within(figure: float, limit: int) -> tuple[Cell, ...]:
    return figure, limit, figure <= limit


async def help_milliseconds() -> float:
    began = monotonic()
    async with python("-m", "postbus", "--help", stdout=DEVNULL) as process:
        check("The exit status of postbus --help", await process.wait(), 0)
    return 1000 * (monotonic() - began)


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    count, call, idle = options.size((10_000, 5.0, 20.0), (100, 0.5, 0.5))
    table = Table("Footprint", ["Measure", "Figure", "Limit", MET])
    async with (
        scratch_database(server) as dsn,
        worker_process(dsn, "jobs", "--concurrency", str(count), bus="plain") as worker,
    ):
        await until_started(dsn, worker)
        await asyncio.sleep(idle / 10)
        worker.cpu_percent()
        await asyncio.sleep(idle)
        table.add("Idle worker: CPU, % of a core", *within(worker.cpu_percent(), 1))
        table.add("Idle worker: RSS, MB", worker.memory_info().rss / 1e6, None, None)

        async with Bus(dsn) as client:
            await publish_all(client, (Work(id=n, sleep=call) for n in range(count)))
        samples: list[tuple[int, float]] = []
        while not samples or not await value(dsn, IS_DRAINED):
            samples.append((await connections(dsn), worker.memory_info().rss / 1e6))
            await asyncio.sleep(0.2)
        busy = f"{count:,} calls of {call:g} s"
        table.add(f"{busy}: seconds in all", await handling_seconds(dsn, count), None, None)
        table.add(f"{busy}: running at once", await value(dsn, AT_ONCE), None, None)
        table.add(f"{busy}: most connections", *within(max(held for held, _ in samples), 10))
        table.add(f"{busy}: most RSS, MB", *within(max(megabytes for _, megabytes in samples), 500))
    starts = [await help_milliseconds() for _ in range(options.size(11, 1))]
    table.add("postbus --help: median ms", *within(median(starts), 300))
    yield table
