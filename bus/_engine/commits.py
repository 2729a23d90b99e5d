"""What runs have stored or ended with, from there until it is committed."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import asyncpg

from postbus._db.database import Database, Evicted, retrying_transient
from postbus._db.statements import Statements
from postbus._engine.claims import NO_CLAIM, ClaimRequest
from postbus._engine.run import Run
from postbus._engine.slots import Slots
from postbus._model.error_logs import without_text
from postbus._model.errors import PostbusError
from postbus._model.rows import (
    NOT_STORED,
    CommitNotes,
    Finished,
    StepState,
    StepWrite,
    Unfinished,
    deadline_for,
    weight,
)

log = logging.getLogger("postbus")
sql = Statements(__file__)

# Each ending may take a mailbox lock, and a default server has room for about 14,000 in all.
MAX_BATCH = 1000
_MAX_WEIGHT = 8_000_000


@dataclass
class Identity:
    """Who commits. An eviction gives a worker a new name, and a reconnect a new epoch. No epoch passes for any."""

    name: str
    epoch: int | None = 0


class Write(NamedTuple):
    row: StepWrite
    stored: asyncio.Future[StepState | None]


class Ending(NamedTuple):
    row: Finished | Unfinished
    run: Run


class Batch:
    def __init__(self, items: Iterable[Write | Ending] = ()) -> None:
        self.items: list[Write | Ending] = []
        self.weight = 0
        self.ended: list[int] = []  # tokens
        self.writes: list[Write] = []
        self._finished: list[Finished] = []
        self._unfinished: list[tuple[Unfinished, Run]] = []
        for item in items:
            self.add(item)

    def add(self, item: Write | Ending) -> None:
        self.items.append(item)
        if isinstance(item, Write):
            self.writes.append(item)
            write = item.row
            self.weight += weight(write.messages, write.result) if write.messages else len(write.result or "")
            if write.question:
                self.weight += weight(None, *write.question)
            return
        row = item.row
        self.ended.append(row.token)
        if isinstance(row, Finished):
            self._finished.append(row)
            if row.messages or row.state or row.reply or row.result:
                self.weight += weight(row.messages, row.state, row.reply, row.result)
        else:
            self._unfinished.append((row, item.run))
            self.weight += weight(None, row.traceback)

    async def exchange(self, db: Database, who: Identity, claim: ClaimRequest = NO_CLAIM) -> list[asyncpg.Record]:
        """Commits the batch and claims, in one call. Returns a row for each claim, and a last one with the notes."""
        unfinished = [
            row._replace(kind="release") if row.kind == "crash" and run.met_outage() else row
            for row, run in self._unfinished
        ]
        rows = [write.row for write in self.writes] or None, self._finished or None, unfinished or None
        return await db.fetch_once(
            sql.commit_and_claim, who.name, who.epoch, *rows, *claim, deadline=deadline_for(self.weight)
        )

    async def commit(self, db: Database, who: Identity) -> CommitNotes:
        return CommitNotes.of((await self.exchange(db, who))[-1])


class Commits:
    def __init__(self, slots: Slots, wake: asyncio.Event) -> None:
        self.queue: deque[Write | Ending] = deque()
        self.uncommitted: set[int] = set()  # the tokens of ended runs, whether queued or in flight
        self._slots = slots
        self._wake = wake

    def store(self, write: StepWrite) -> asyncio.Future[StepState | None]:
        """Cancelling the future does not take the write back."""
        stored: asyncio.Future[StepState | None] = asyncio.get_running_loop().create_future()
        self.queue.append(Write(write, stored))
        self._wake.set()
        return stored

    def end(self, run: Run, ending: Finished | Unfinished | None) -> None:
        """A run that committed on its own session has no ending left."""
        self._slots.free(run.claim.token)
        if ending:
            self.uncommitted.add(ending.token)
            self.queue.append(Ending(ending, run))
        self._wake.set()

    def take(self, most: int) -> Batch:
        batch = Batch()
        for _ in range(min(most, MAX_BATCH, len(self.queue))):
            batch.add(self.queue.popleft())
            if batch.weight >= _MAX_WEIGHT:
                break
        return batch

    def put_back(self, batch: Batch) -> None:
        self.queue.extendleft(reversed(batch.items))

    def acknowledge(self, batch: Batch, notes: CommitNotes) -> None:
        self._slots.heed(notes)
        self.uncommitted.difference_update(batch.ended)
        if not batch.writes:
            return
        refused = set(notes.refused or ())
        halted = {token: self._slots.runs.get(token) for token in notes.halted or ()}
        waits = {(wait["token"], wait["name"]): StepState(*wait) for wait in notes.waits or ()}
        for row, stored in batch.writes:
            if row.token in refused:
                stored.cancel()
            elif halted and row.token in halted and _is_barred_by_a_halt(row):
                if not (run := halted[row.token]) or run.interrupted:
                    stored.cancel()
                elif not stored.done():
                    stored.set_result(StepState(row.token, row.name, NOT_STORED, None, None, None, None, None))
            elif not stored.done():
                stored.set_result(waits.get((row.token, row.name)) if waits else None)

    async def commit_alone(self, db: Database, worker: str, item: Write | Ending) -> None:
        """For the items of a batch that failed. One that is blocked waits here, and one that is bad fails here."""
        notes: CommitNotes | None = None
        while notes is None:
            try:
                notes = await retrying_transient(None)(Batch([item]).commit, db, Identity(worker, None))
            except Evicted:
                notes = CommitNotes(refused=[item.row.token])
            except Exception as error:
                if isinstance(item, Write):
                    if not item.stored.done():
                        item.stored.set_exception(error)
                    return
                if isinstance(item.row, Finished):
                    item = Ending(item.run.failure(error), item.run)
                else:
                    why = error if isinstance(error, PostbusError) else without_text(error)
                    log.error("The failure of message %r cannot be stored: %s", item.run.claim.message_id, why)
                    await asyncio.sleep(5)
        self.acknowledge(Batch([item]), notes)
        self._wake.set()


def _is_barred_by_a_halt(write: StepWrite) -> bool:
    """As in postbus._store_steps."""
    return write.messages is not None or (write.status == "waiting" and write.kind != "sleep")
