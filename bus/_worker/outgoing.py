"""What handlers have finished and the worker has yet to commit."""

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import asyncpg

from postbus._storage.rows import Done, StepState, StepWrite, Undone, weight

if TYPE_CHECKING:
    from postbus._worker.run import Run

# Each outcome may take a mailbox lock, and a default server has room for about 14,000 in all.
MAX_BATCH = 1000
_MAX_WEIGHT = 8_000_000
WORTH_A_COMMIT = 32


class Write(NamedTuple):
    row: StepWrite
    stored: asyncio.Future[StepState | None]


class Ending(NamedTuple):
    row: Done | Undone
    run: "Run"


class Batch:
    def __init__(self, items: Iterable[Write | Ending] = ()) -> None:
        self.items: list[Write | Ending] = []
        self.weight = 0
        for item in items:
            self.add(item)

    def add(self, item: Write | Ending) -> None:
        row = item.row
        self.items.append(item)
        if isinstance(row, Done):
            self.weight += weight(row.messages, row.state, row.reply, row.result)
        elif isinstance(row, StepWrite):
            self.weight += weight(row.messages, row.result)
        else:
            self.weight += weight(None, row.traceback)

    def arguments(self) -> tuple[list[Any] | None, ...]:
        """The steps, done and undone of postbus._turn."""
        rows: dict[type, list[Any]] = {StepWrite: [], Done: [], Undone: []}
        for item in self.items:
            row = item.row
            if (
                isinstance(item, Ending)
                and isinstance(row, Undone)
                and row.kind == "crash"
                and item.run.blames_outage()
            ):
                row = row._replace(kind="release")
            rows[type(row)].append(row)
        return tuple(kind or None for kind in rows.values())

    def acknowledge_writes(self, answer: asyncpg.Record | None) -> None:
        """No answer means that the worker was evicted, and all are refused."""
        refused = set(answer["refused"] or ()) if answer else None
        waits = {(w["token"], w["name"]): StepState(*w) for w in (answer["waits"] or () if answer else ())}
        for item in self.items:
            if isinstance(item, Write) and not item.stored.done():
                if refused is None or item.row.token in refused:
                    item.stored.cancel()
                else:
                    item.stored.set_result(waits.get((item.row.token, item.row.name)))


def take_batch(queue: deque[Write | Ending], most: int) -> Batch:
    batch, most = Batch(), min(most, MAX_BATCH)
    while queue and len(batch.items) < most and batch.weight < _MAX_WEIGHT:
        batch.add(queue.popleft())
    return batch


def take_plain_endings(queue: deque[Write | Ending]) -> Batch | None:
    """The runs at the front that stored no step, so that no write must commit before them. None if they are few."""
    plain = sum(1 for _ in takewhile(lambda item: isinstance(item, Ending) and not item.run.has_journal, queue))
    return take_batch(queue, plain) if plain >= WORTH_A_COMMIT else None
