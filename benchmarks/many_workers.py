"""How evenly many workers share slow work, what a publish costs among them, and what distance to the database costs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack
from statistics import median
from time import monotonic

from jobs import DEFAULT, Plain, Work, publish_all
from proxy_process import ProxyProcess, proxied
from report import Options, Table, check
from scratch import connected, scratch_database, until, until_started, value, worker_process
from timings import IS_DRAINED, drain_rate, hop_milliseconds

from postbus import Bus

TRICKLE_RATE = 20
CONNECTIONS = 7  # the most that a worker opens
SHARES = """
SELECT array_agg((SELECT count(*) FROM postbus.handled h WHERE h.worker = w.worker AND h.started_at >= '{since}'))
FROM postbus.workers w
"""


async def trickle(client: Bus, count: int, sleep: float) -> None:
    began = monotonic()
    for number in range(count):
        await asyncio.sleep(began + number / TRICKLE_RATE - monotonic())
        await client.publish(Work(id=number, sleep=sleep))


async def counted(proxy: ProxyProcess, *steps: Awaitable[None]) -> tuple[int, float]:
    """The workers' calls during the steps, and the seconds that those took."""
    before, began = await proxy.calls(), monotonic()
    for step in steps:
        await step
    return await proxy.calls() - before, monotonic() - began


async def share(server: str, processes: int, options: Options, table: Table) -> None:
    sleep, idle = options.size((1.0, 2.0), (0.1, 0.3))
    async with scratch_database(server) as dsn, proxied(dsn) as proxy, Bus(dsn) as client, AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(worker_process(proxy.dsn, "jobs", bus="plain")) for _ in range(processes)
        ]
        await until_started(dsn, *workers)
        await asyncio.sleep(idle / 2)
        idle_calls, idle_seconds = await counted(proxy, asyncio.sleep(idle))
        idle_rate = idle_calls / idle_seconds
        # A burst fits in a fifth of the workers' slots, and a backlog fills them three times.
        loads = {
            "Trickle": max(5 * processes, 60),
            "Burst": DEFAULT // 5 * processes,
            "Backlog": 3 * DEFAULT * processes,
        }
        for load, full in loads.items():
            count = options.size(full, full // 10)
            since = await value(dsn, "SELECT now()")
            messages = [Work(id=number, sleep=sleep) for number in range(count)]
            publishing = trickle(client, count, sleep) if load == "Trickle" else publish_all(client, messages)
            calls, seconds = await counted(proxy, publishing, until(dsn, IS_DRAINED, True, *workers))
            shares = await value(dsn, SHARES.format(since=since))
            check("Workers, and the messages that they handled", (len(shares), sum(shares)), (processes, count))
            each = (calls - idle_rate * seconds) / count
            evenness = max(shares) * processes / count
            table.add(load, processes, count, seconds, min(shares), max(shares), evenness, each, idle_rate / processes)


async def round_trip_milliseconds(dsn: str) -> float:
    async with connected(dsn) as connection:
        times = []
        for _ in range(100):
            began = monotonic()
            await connection.execute("SELECT 1")
            times.append(1000 * (monotonic() - began))
        return median(times)


async def at_distance(server: str, options: Options) -> tuple[float, float, float]:
    hops, messages = options.size((300, 10_000), (10, 100))
    async with scratch_database(server) as dsn:
        hop = await hop_milliseconds(dsn, hops)
    async with scratch_database(server) as dsn:
        drain = await drain_rate(dsn, [Plain], [Work(id=number) for number in range(messages)])
    return await round_trip_milliseconds(server), hop, drain


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    sizes = options.size([1, 2, 8, 32], [2])
    if int(await value(server, "SHOW max_connections")) < (needed := CONNECTIONS * max(sizes) + 10):
        raise RuntimeError(f"{max(sizes)} workers need max_connections of {needed}. Raise it, or leave the DSN out.")
    columns = ["Load", "Workers", "Messages", "Seconds", "Least", "Most", "Most / mean", "Calls a message"]
    table = Table("Shares of slow work", [*columns, "Idle calls /s a worker"])
    for processes in sizes:
        await share(server, processes, options, table)
    yield table

    table = Table("Distance to the database", ["Way", "Round trip ms", "Hop ms", "Drain /s"])
    async with proxied(server) as near, proxied(server, 0.001) as far:
        ways = {"Direct": server, "Through the proxy": near.dsn, "With 1 ms of delay": far.dsn}
        rounds = [[await at_distance(dsn, options) for dsn in ways.values()] for _ in range(options.repeats())]
    for way, samples in zip(ways, zip(*rounds, strict=True), strict=True):
        table.add(way, *(median(each) for each in zip(*samples, strict=True)))
    yield table
