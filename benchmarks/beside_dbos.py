"""Whole tasks (start, fan out to 5, join, complete) beside the same job in DBOS."""

import json
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from functools import partial

from jobs import JOINS
from report import MET, Options, Table, check
from scratch import python
from shapes import in_turn
from timings import task_rate

TARGET = 10.0
WAYS = {
    "queued": "Child workflows on a queue",
    "children": "Child workflows in the parent's process",
    "steps": "Steps of one workflow",
}


async def dbos_rate(server: str, way: str, count: int) -> float:
    async with python("-m", "peers.dbos_tasks", server, way, str(count), grace=20, stdout=PIPE) as process:
        output, _ = await process.communicate()
    check("The exit status of the DBOS run", process.returncode, 0)
    return float(json.loads(output))


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    ours, theirs = options.size((1000, 100), (10, 5))
    rates = await in_turn(
        options,
        *(partial(task_rate, server, join, ours) for join in JOINS),
        *(partial(dbos_rate, server, way, theirs) for way in WAYS),
    )
    counted, coordinated, *others = rates
    columns = ["The parts in DBOS", "DBOS", "Counted", "Times better", "Coordinated", "Times better, coordinated"]
    table = Table("Whole tasks a second, beside DBOS", [*columns, "Target", MET])
    for (way, name), rate in zip(WAYS.items(), others, strict=True):
        # Only on a queue can any worker take a part, as in Postbus.
        verdict = (TARGET, counted / rate >= TARGET) if way == "queued" else (None, None)
        table.add(name, rate, counted, counted / rate, coordinated, coordinated / rate, *verdict)
    yield table
