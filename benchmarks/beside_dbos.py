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

TARGET = 20.0
OURS = ("Postbus, counted", "Postbus, coordinated", "Postbus, child tasks")
WAYS = {
    "queued": "DBOS, child workflows on a queue",
    "children": "DBOS, child workflows in the parent's process",
    "steps": "DBOS, steps of one workflow",
}


async def dbos_rate(server: str, way: str, count: int) -> float:
    async with python("-m", "peers.dbos_tasks", server, way, str(count), grace=20, stdout=PIPE) as process:
        output, _ = await process.communicate()
    check("The exit status of the DBOS run", process.returncode, 0)
    return float(json.loads(output))


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    ours, theirs = options.size((1000, 100), (10, 5))
    joins = [*JOINS, "joined"]
    rates = await in_turn(
        options,
        *(partial(task_rate, server, join, ours) for join in joins),
        *(partial(dbos_rate, server, way, theirs) for way in WAYS),
    )
    table = Table("Whole tasks a second", ["Job", "A second", "Times DBOS on a queue", "Target", MET])
    queued = rates[len(joins)]  # only on a queue can any worker take a part, as in Postbus
    for name, rate in zip((*OURS, *WAYS.values()), rates, strict=True):
        verdict = (TARGET, rate / queued >= TARGET) if name == OURS[0] else (None, None)
        table.add(name, rate, rate / queued, *verdict)
    yield table
