"""Whether a message costs more as the backlog, the history, its task or the subscriptions grow."""

import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import monotonic

from bulk import multiply
from jobs import JOINS, TUNED, Keyed, Plain, Work, publish_all
from report import MET, Options, Table, check
from scratch import scratch_database, value
from timings import join_seconds

from postbus import Bus

LIMIT = 1.3
_ids = itertools.count()


@dataclass(frozen=True)
class Case:
    name: str
    agent: type[Plain | Keyed] = Plain
    backlog: int = 0
    finished: int = 0
    subscriptions: int = 0
    by_prefix: bool = False

    def room(self, number: int, last: str) -> str:
        return f"room.{number:04}.{last}"

    @property
    def topic(self) -> str | None:
        return self.room(self.subscriptions // 2, "work") if self.subscriptions else None


async def prepare(dsn: str, case: Case) -> None:
    async with Bus(dsn, agents=[case.agent]) as bus:
        for number in range(case.subscriptions):
            await bus.subscribe(case.room(number, "*" if case.by_prefix else "work"), to=case.agent)
        await bus.publish(Work(id=next(_ids)), topic=case.topic)
        if case.finished:
            await bus.run_until_idle()
    await (multiply(dsn, "handled", case.finished) if case.finished else multiply(dsn, "pending", case.backlog))


async def sample(dsn: str, case: Case, size: int) -> tuple[float, float, float]:
    """Microseconds a message: published alone, published in batches, and drained. The backlog stays about the same."""
    alone, warm_up = size // 20, size // 10
    starts: list[float] = []

    def note() -> None:
        starts.append(monotonic())
        if len(starts) == size:
            bus.stop()

    async with Bus(dsn, agents=[partial(case.agent, note)], concurrency=TUNED) as bus:
        await bus.publish(Work(id=next(_ids)), topic=case.topic)  # connects, and plans
        began = monotonic()
        for number in itertools.islice(_ids, alone):
            await bus.publish(Work(id=number), topic=case.topic, key=str(number))
        between = monotonic()
        await publish_all(bus, (Work(id=number) for number in itertools.islice(_ids, size)), topic=case.topic)
        published = monotonic()
        await bus.run()
    drained = starts[size - 1] - starts[warm_up - 1]
    return 1e6 * (between - began) / alone, 1e6 * (published - between) / size, 1e6 * drained / (size - warm_up)


async def compare(server: str, title: str, cases: Sequence[Case], options: Options) -> Table:
    """Samples the cases by rotation, so that a slow moment of the machine hits them all. The first is the baseline."""
    async with AsyncExitStack() as stack:
        dsns = [await stack.enter_async_context(scratch_database(server)) for _ in cases]
        for dsn, case in zip(dsns, cases, strict=True):
            await prepare(dsn, case)
        rounds = [
            [await sample(dsn, case, options.size(6000, 100)) for dsn, case in zip(dsns, cases, strict=True)]
            for _ in range(options.repeats())
        ]
        for dsn in dsns:
            lost = "SELECT (SELECT count(*) FROM postbus.failures) + (SELECT count(*) FROM postbus.unrouted)"
            check("Failed and unrouted messages", await value(dsn, lost), 0)
    costs = [[median(cost) for cost in zip(*samples, strict=True)] for samples in zip(*rounds, strict=True)]
    columns = ["Publish µs", "In batches µs", "Drain µs", "Publish ratio", "Batches ratio", "Drain ratio"]
    table = Table(title, ["Case", *columns, "Limit", MET])
    table.add(cases[0].name, *costs[0], *[None] * 5)
    for case, each in zip(cases[1:], costs[1:], strict=True):
        ratios = [cost / baseline for cost, baseline in zip(each, costs[0], strict=True)]
        table.add(case.name, *each, *ratios, LIMIT, max(ratios) <= LIMIT)
    return table


async def joins(server: str, options: Options) -> Table:
    small, large = options.size((1000, 10_000), (5, 50))
    table = Table("Cost of a task's part", ["Join", f"ms, of {small:,}", f"ms, of {large:,}", "Ratio", "Limit", MET])
    for join in JOINS:
        few = median([await join_seconds(server, join, small) for _ in range(options.repeats())]) / small
        many = await join_seconds(server, join, large) / large
        table.add(join, 1000 * few, 1000 * many, many / few, LIMIT, many / few <= LIMIT)
    return table


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    small, *_ = backlogs = options.size((2000, 100_000, 1_000_000), (200, 2000))
    finished = options.size(5_000_000, 5000)
    plain = [Case(f"Backlog of {count:,}", backlog=count) for count in backlogs]
    history = Case(f"{finished:,} finished", finished=finished)
    yield await compare(server, "Cost of a message", [*plain, history], options)
    keyed = [Case(f"Backlog of {count:,}", Keyed, backlog=count) for count in backlogs]
    yield await compare(server, "Cost of a message with a mailbox and state", keyed, options)
    for kind in ("exact", "prefix"):
        cases = [
            Case(f"{count:,} subscriptions", backlog=small, subscriptions=count, by_prefix=kind == "prefix")
            for count in (10, options.size(1000, 30))
        ]
        yield await compare(server, f"Cost of a message, with {kind} subscriptions", cases, options)
    yield await joins(server, options)
