"""What it costs to join and to cancel a tree of 10,000 children, against one of 1,000."""

from collections.abc import AsyncIterator
from functools import partial
from time import monotonic

from jobs import TUNED, Job, result_of
from report import MET, Options, Table, check
from scratch import scratch_database, until, until_started, value, worker_process
from shapes import in_turn

from postbus import Bus

LIMIT = 15.0
SUSPENDED = "SELECT count(*) FROM postbus._deliveries WHERE state = 'waiting'"
IS_OVER = """
SELECT NOT EXISTS (SELECT FROM postbus._deliveries) AND NOT EXISTS (SELECT FROM postbus._tasks WHERE ending IS NOT NULL)
"""


async def seconds_to(action: str, server: str, children: int) -> float:
    """To join: from the start to the result. To cancel: from the call until every suspended child has stopped."""
    async with (
        scratch_database(server) as dsn,
        worker_process(
            dsn, "jobs", "--concurrency", str(TUNED), bus="joined" if action == "join" else "hung"
        ) as worker,
        Bus(dsn) as client,
    ):
        await until_started(dsn, worker)
        began = monotonic()
        task = await client.start(Job(parts=children))
        if action == "join":
            check("The sum of the children's results", await task.result(), result_of(children))
            return monotonic() - began
        await until(dsn, SUSPENDED, children + 1, worker)
        began = monotonic()
        await task.cancel()
        await until(dsn, IS_OVER, True, worker, every=0.05)
        seconds = monotonic() - began
        events = await value(dsn, "SELECT count(*) FROM postbus.messages WHERE type = 'TaskCancelled'")
        check("Tasks that were cancelled", events, children + 1)
        return seconds


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    sizes = options.size((1000, 10_000), (5, 50))
    columns = ["To", *(f"{size:,} children, s" for size in sizes), "Times as long", "Limit", MET]
    table = Table("A tree of tasks", columns)
    for action in ("join", "cancel"):
        small, large = await in_turn(options, *(partial(seconds_to, action, server, size) for size in sizes))
        table.add(action, small, large, large / small, LIMIT, large / small <= LIMIT)
    yield table
