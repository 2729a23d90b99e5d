"""Runs Postbus and the fastest peers at each workload in turn, and says how many times better it is."""

import json
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from statistics import median
from typing import NamedTuple

from report import MET, Options, Table, shown
from scratch import python


class Row(NamedTuple):
    work: str
    subject: str
    workload: str
    figure: str
    peers: list[str]
    target: float


ROWS = {
    "drain": Row("Drain a backlog", "postbus", "drain", "msgs_per_s", ["pgqueuer"], 2.0),
    "drain_keyed": Row("Drain, with mailboxes and state", "postbus_keyed", "drain", "msgs_per_s", ["pgqueuer"], 1.2),
    "drain_held": Row("Drain under an old snapshot", "postbus", "drain_5x_held", "msgs_per_s", ["pgqueuer"], 3.0),
    "publish_one": Row("One publisher", "postbus", "publish_one", "msgs_per_s", ["pgqueuer"], 1.1),
    "publish_32": Row("32 publishers", "postbus", "publish_32", "msgs_per_s", ["pgqueuer", "absurd"], 5.0),
    "publish_batch": Row(
        "Batches of 1,000", "postbus", "publish_batch", "msgs_per_s", ["pgqueuer", "faststream_outbox"], 1.1
    ),
    "latency": Row("Publish to handler", "postbus_keyed", "latency", "p50_ms", ["pgqueuer", "oban"], 1.5),
    "chain": Row("One hop between agents", "postbus_keyed", "chain", "ms_per_hop", ["pgqueuer"], 3.0),
    "chains": Row("200 conversations at once", "postbus_keyed", "chains", "hops_per_s", ["pgqueuer", "oban"], 5.0),
    "steps": Row("Stored steps", "postbus", "steps", "steps_per_s", ["absurd", "dbos"], 20.0),
    "recovery": Row("Takeover after kill -9", "postbus_keyed", "recovery", "recovery_s", ["pgqueuer"], 10.0),
}
NAMES = {
    "absurd": "Absurd",
    "dbos": "DBOS",
    "faststream_outbox": "faststream-outbox",
    "oban": "Oban",
    "pgqueuer": "PgQueuer",
}
UNITS = {"p50_ms": "ms", "ms_per_hop": "ms", "recovery_s": "s"}  # the rest are rates
QUICK_ROWS = [name for name in ROWS if name != "recovery"]  # a peer's takeover cannot be hurried


async def measure(server: str, peer: str, row: Row, quick: bool) -> float:
    command = ["-m", "peers.measure", server, peer, row.workload, *(["--quick"] if quick else [])]
    async with python(*command, grace=20, stdout=PIPE) as process:
        output, _ = await process.communicate()
    figure = json.loads(output or "{}").get(row.figure)
    if figure is None:
        raise RuntimeError(f"{peer} gave no {row.figure} for {row.workload}.")
    return float(figure)


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    columns = ["Work", "Unit", "Postbus", "Fastest peer", "Peer", "Times better", "Target", MET]
    table = Table("Beside other Postgres queues", columns)
    try:
        for name in options.rows or options.size(list(ROWS), QUICK_ROWS):
            row = ROWS[name]
            runs = [
                [await measure(server, peer, row, options.quick) for peer in (row.subject, *row.peers)]
                for _ in range(options.repeats())
            ]
            ours, *theirs = (median(figures) for figures in zip(*runs, strict=True))
            is_rate = row.figure not in UNITS
            best, peer = (max if is_rate else min)(zip(theirs, row.peers, strict=True))
            ratio = ours / best if is_rate else best / ours
            unit = UNITS.get(row.figure, "/s")
            table.add(row.work, unit, ours, NAMES[peer], best, ratio, row.target, ratio >= row.target)
            print(f"{name}: {ratio:.2f}x; {shown(ours)} against {shown(best)} {unit}", file=sys.stderr)
    except RuntimeError:
        yield table  # the rows so far took minutes
        raise
    yield table
