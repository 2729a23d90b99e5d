"""One run of one Postbus delivery, as the runtime writes through it."""

import asyncio
import hashlib
from contextlib import suppress
from typing import Any, cast

from postbus import Context
from postbus._engine.run import Run
from postbus._model import addressing
from postbus._model.rows import MessageRow, StepState, StepWrite

_LINGER = 0.1  # how long a handler's messages wait for it to end, and so to commit with its state
_FAILURES = "SELECT count(*) FROM postbus._failures WHERE delivery_id = $1 AND NOT crashed"


class Delivery:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.run = cast(Run, ctx._run)
        self.claim = self.run.claim
        self.db = self.run.resources.connections.db
        self.replays = 0  # how often its message has failed and been replayed
        self._unsent: list[MessageRow] = []
        self._size = 0
        self._flushes: list[asyncio.Future[Any]] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_rerun(self) -> bool:
        return self.claim.runs > 1 or self.replays > 0

    async def failures(self) -> int:
        return int(await self.db.value(_FAILURES, self.claim.id)) if self.claim.runs > 1 else 0

    def row(self, type_name: str, payload: str, **address: Any) -> MessageRow:
        """A message that descends from this one."""
        row = addressing.addressed((type_name, payload), task_id=self.claim.task_id, **address)
        return self.ctx._descendant(row, cast(Any, None))

    def write(self, name: str, kind: str, status: str, **fields: Any) -> asyncio.Future[StepState | None]:
        """Not through the journal, which suspends a handler that waits. AutoGen's are not written to run twice."""
        return self.run.resources.store(StepWrite(self.claim.id, self.claim.token, name, kind, status, **fields))

    def post(self, row: MessageRow) -> None:
        self._size = addressing.grown(self._size, row)
        self._unsent.append(row)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LINGER, self.flush)

    def flush(self) -> None:
        """Writes keep their order. Ids are the same in every run, so a repeat sends nothing twice."""
        if (rows := self._take()) and not self.run.interrupted:
            digest = hashlib.sha256("".join(row.message_id for row in rows).encode()).hexdigest()[:12]
            self._flushes.append(self.write(f"flush:{digest}", "flush", "done", messages=rows))

    async def flushed(self) -> None:
        while self._flushes:
            flush = self._flushes[0]
            await asyncio.shield(flush)
            with suppress(ValueError):  # another branch was first
                self._flushes.remove(flush)

    async def finish(self) -> None:
        """Leaves what is unsent to the handler's own commit."""
        rows = self._take()
        await self.flushed()
        self.run.effects.messages += rows

    def _take(self) -> list[MessageRow]:
        if self._timer:
            self._timer.cancel()
        rows, self._unsent, self._size, self._timer = self._unsent, [], 0, None
        return rows
