"""Work in the shapes that real jobs have."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median
from time import monotonic
from types import new_class

import asyncpg
from jobs import DEFAULT, JOINS, TUNED, Agents, Keyed, Plain, Work, publish_all
from report import Options, Table, check
from scratch import scratch_database, value
from timings import drain_rate, handling_seconds, join_seconds, task_rate

from postbus import Bus

CALLERS = 32
LISTENERS: Agents = [new_class(f"Listener{number}", (Plain,)) for number in range(10)]
Rate = Callable[[], Awaitable[float]]


async def backlog_rate(server: str, agents: Agents, count: int, concurrency: int = TUNED) -> float:
    async with scratch_database(server) as dsn:
        return await drain_rate(dsn, agents, [Work(id=n) for n in range(count)], concurrency)


async def large_payloads(server: str, count: int) -> tuple[float, float]:
    """Messages published and drained a second. Their text is random, so that Postgres cannot compress it."""
    messages = [Work(id=n, body=secrets.token_urlsafe(75_000)) for n in range(count)]
    async with scratch_database(server) as dsn, Bus(dsn, agents=[Plain]) as bus:
        began = monotonic()
        await publish_all(bus, messages, batch=1)
        seconds = monotonic() - began
        await bus.run_until_idle()
        return count / seconds, count / await handling_seconds(dsn, count)


async def callers_rate(server: str, seconds: float, publishes: bool) -> float:
    """Transactions a second, each of which inserts a row of the caller's own."""
    async with (
        scratch_database(server) as dsn,
        Bus(dsn, agents=[Plain]) as bus,
        asyncpg.create_pool(dsn, min_size=CALLERS, max_size=CALLERS) as pool,
    ):

        async def caller(end: float) -> int:
            count = 0
            async with pool.acquire() as connection:
                while not count or monotonic() < end:
                    async with connection.transaction():
                        order = await connection.fetchval("INSERT INTO orders DEFAULT VALUES RETURNING id")
                        if publishes:
                            await bus.publish(Work(id=order), session=connection)
                    count += 1
            return count

        async def burst(length: float) -> int:
            end = monotonic() + length
            return sum(await asyncio.gather(*(caller(end) for _ in range(CALLERS))))

        await pool.execute("CREATE TABLE orders (id bigserial PRIMARY KEY)")
        warm_up = await burst(seconds / 2)
        began = monotonic()
        count = await burst(seconds)
        rate = count / (monotonic() - began)
        stored = await value(dsn, f"SELECT count(*) FROM {'postbus.pending' if publishes else 'orders'}")
        check("Stored rows", stored, warm_up + count)
    return rate


async def in_turn(options: Options, *rates: Rate) -> list[float]:
    rounds = [[await rate() for rate in rates] for _ in range(options.repeats())]
    return [median(each) for each in zip(*rounds, strict=True)]


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    table = Table("Shapes", ["Work", "Per second", "Of"])
    (fan_out,) = await in_turn(options, partial(backlog_rate, server, LISTENERS, options.size(2000, 10)))
    table.add(f"Fan-out to {len(LISTENERS)} agents", fan_out, "deliveries")
    parts = options.size(1000, 20)
    (seconds,) = await in_turn(options, partial(join_seconds, server, "coordinated", parts))
    table.add("One hot coordinator", parts / seconds, "parts")
    large = [await large_payloads(server, options.size(500, 5)) for _ in range(options.repeats())]
    for verb, rates in zip(("Publish", "Drain"), zip(*large, strict=True), strict=True):
        table.add(f"{verb} payloads of 100 KB", median(rates), "messages")
    callers = partial(callers_rate, server, options.size(1.5, 0.1))
    publishing, bare = await in_turn(options, partial(callers, True), partial(callers, False))
    table.add(f"Publish in the caller's transaction, {CALLERS} connections", publishing, "transactions")
    table.add("The same transactions with no publish", bare, "transactions")
    yield table

    messages, tasks = options.size((10_000, 500), (50, 5))
    works: dict[str, Callable[[int], Awaitable[float]]] = {
        "Drain": partial(backlog_rate, server, [Plain], messages),
        "Drain, with mailboxes and state": partial(backlog_rate, server, [Keyed], messages),
        **{f"Whole tasks, {join}": partial(task_rate, server, join, tasks) for join in JOINS},
    }
    table = Table("Default and tuned, per second", ["Work", f"concurrency={DEFAULT}", f"concurrency={TUNED}", "Ratio"])
    for name, rate in works.items():
        default, tuned = await in_turn(options, partial(rate, DEFAULT), partial(rate, TUNED))
        table.add(name, default, tuned, tuned / default)
    yield table
