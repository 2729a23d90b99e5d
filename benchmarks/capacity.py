"""What a message, a step and a task cost in WAL, rows, disk and CPU, from publish to commit."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import process_time
from typing import NamedTuple

import psutil
from jobs import JOINS, PARTS, TUNED, Agents, Job, Keyed, Plain, Work, publish_all
from report import Options, Table, check
from scratch import scratch_database, value
from timings import start_all

from postbus import Bus

STEPS = 50
TABLES = """
SELECT array_agg(oid::regclass::text) FROM pg_class WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r'
"""
CHECKPOINTER = """
SELECT (pid, extract(epoch FROM backend_start)::float8) FROM pg_stat_activity WHERE backend_type = 'checkpointer'
"""
WAL = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"


class Unit(NamedTuple):
    name: str
    agents: Agents
    publish: Callable[[Bus, int], Awaitable[None]]
    times: int
    deliveries: float = 1  # for each unit


async def postmaster(dsn: str) -> psutil.Process | None:
    """The postmaster, or None unless the server runs on this host, where its processes can be seen."""
    pid, started = await value(dsn, CHECKPOINTER) or (0, 0)
    with suppress(psutil.Error):
        if abs(psutil.Process(pid).create_time() - started) < 5:
            return psutil.Process(pid).parent()
    return None


def cpu_seconds(server: psutil.Process | None) -> float:
    """The CPU time of all the server's processes. Those that have ended count as the postmaster's children."""
    while server:
        with suppress(psutil.NoSuchProcess):
            children = server.children()
            total = sum(server.cpu_times()[:4]) + sum(sum(child.cpu_times()[:2]) for child in children)
            return float(total)
        server.status()  # raises if it is the server that has gone
    return 0


async def stored(dsn: str) -> dict[str, tuple[int, int]]:
    """Rows and bytes, by table."""
    rows = (
        f"('{table}'::text, (SELECT count(*) FROM {table}), pg_total_relation_size('{table}'))"
        for table in await value(dsn, TABLES)
    )
    return {table: (count, size) for table, count, size in await value(dsn, f"SELECT ARRAY[{', '.join(rows)}]")}


async def works(bus: Bus, count: int) -> None:
    await publish_all(bus, (Work(id=number) for number in range(count)))


async def hops(bus: Bus, count: int) -> None:
    await bus.publish(Work(id=0, hops=count - 1))


async def steps(bus: Bus, count: int) -> None:
    await publish_all(bus, (Work(id=number, steps=STEPS) for number in range(count // STEPS)))


async def tasks(bus: Bus, count: int) -> None:
    await start_all(partial(bus.start, Job(parts=PARTS)), count)


async def measure(server: str, unit: Unit, table: Table) -> None:
    postgres = await postmaster(server)
    async with scratch_database(server) as dsn, Bus(dsn, agents=unit.agents, concurrency=TUNED) as bus:
        await bus.run_until_idle()  # so that imports and connections are not counted
        before = await stored(dsn)
        wal, theirs, ours = await value(dsn, WAL), cpu_seconds(postgres), process_time()
        await unit.publish(bus, unit.times)
        await bus.run_until_idle()
        ours, theirs, wal = process_time() - ours, cpu_seconds(postgres) - theirs, await value(dsn, WAL) - wal
        handled = await value(dsn, "SELECT count(*) FROM postbus.handled")
        check("Handled deliveries", handled, round(unit.times * unit.deliveries))
        grown = [(rows - before[name][0], size - before[name][1]) for name, (rows, size) in (await stored(dsn)).items()]
        kept = [(rows, size) for rows, size in grown if rows > 0]  # a queue's space is used again
    totals = (wal, sum(rows for rows, _ in kept), sum(size for _, size in kept))
    postgres_cpu = 1e6 * theirs / unit.times if postgres else None
    table.add(unit.name, unit.times, *(total / unit.times for total in totals), postgres_cpu, 1e6 * ours / unit.times)


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    many, few = options.size((30_000, 2000), (200, 10))
    units = [
        Unit("Message", [Plain], works, many),
        Unit("Keyed message, each with a new state", [Keyed], works, many),
        Unit("Keyed message, one commit each", [Keyed], hops, few // 2),
        Unit("Step", [Plain], steps, many, 1 / STEPS),
        *(Unit(f"Task of {PARTS} parts, {join}", agents, tasks, few, 1 + 2 * PARTS) for join, agents in JOINS.items()),
    ]
    columns = ["Each", "Of", "WAL bytes", "Rows kept", "Bytes kept", "Postgres CPU µs", "Python CPU µs"]
    table = Table("Capacity", columns)
    for unit in units:
        await measure(server, unit, table)
    yield table
