"""What handlers have finished and the worker has yet to commit."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from postbus._model.rows import CommitNotes, Finished, StepState, StepWrite, Unfinished, weight

if TYPE_CHECKING:
    from postbus._engine.run import Run

# Each outcome may take a mailbox lock, and a default server has room for about 14,000 in all.
MAX_BATCH = 1000
_MAX_WEIGHT = 8_000_000
WORTH_A_COMMIT = 32


class Write(NamedTuple):
    row: StepWrite
    stored: asyncio.Future[StepState | None]


class Ending(NamedTuple):
    row: Finished | Unfinished
    run: "Run"


class Batch:
    def __init__(self, items: Iterable[Write | Ending] = ()) -> None:
        self.items: list[Write | Ending] = []
        self.weight = 0
        self.ended: list[int] = []  # tokens
        self.plain_ids: list[int] = []  # of the deliveries that postbus._finish_plain could commit
        self._writes: list[Write] = []
        self._done: list[Finished] = []
        self._undone: list[tuple[Unfinished, Run]] = []
        for item in items:
            self.add(item)

    def add(self, item: Write | Ending) -> None:
        self.items.append(item)
        if isinstance(item, Write):
            self._writes.append(item)
            self.weight += weight(item.row.messages, item.row.result)
            return
        row = item.row
        self.ended.append(row.token)
        if isinstance(row, Finished):
            self._done.append(row)
            if item.run.is_plain:
                self.plain_ids.append(row.id)
            else:
                self.weight += weight(row.messages, row.state, row.reply, row.result)
        else:
            self._undone.append((row, item.run))
            self.weight += weight(None, row.traceback)

    def arguments(self) -> tuple[list[Any] | None, ...]:
        """The steps, done and undone of postbus._commit_and_claim."""
        undone = [
            row._replace(kind="release") if row.kind == "crash" and run.blames_outage() else row
            for row, run in self._undone
        ]
        return [write.row for write in self._writes] or None, self._done or None, undone or None

    def acknowledge_writes(self, notes: CommitNotes | None) -> None:
        """No notes mean that the worker was evicted, and all are refused."""
        if not self._writes:
            return
        refused = set(notes.refused or ()) if notes else None
        waits = {(w["token"], w["name"]): StepState(*w) for w in (notes.waits or () if notes else ())}
        for row, stored in self._writes:
            if stored.done():
                continue
            if refused is None or row.token in refused:
                stored.cancel()
            else:
                stored.set_result(waits.get((row.token, row.name)))


def take_batch(queue: deque[Write | Ending], most: int) -> Batch:
    batch = Batch()
    for _ in range(min(most, MAX_BATCH, len(queue))):
        batch.add(queue.popleft())
        if batch.weight >= _MAX_WEIGHT:
            break
    return batch


def count_stepless_endings(queue: deque[Write | Ending]) -> int:
    """The runs at the front that stored no step, so that no write must commit before them."""
    count = 0
    for item in queue:
        if isinstance(item, Write) or item.run.has_journal:
            break
        count += 1
    return count
