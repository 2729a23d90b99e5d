"""Looks at the database until one wait has an outcome, and takes it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from postbus._engine.retrace.entries import OPEN
from postbus._engine.visit import Visit
from postbus._model.rows import NOT_STORED, StepState, StepWrite

# Says why a signal's JSON does not fit its wait, or returns None.
Misfit: TypeAlias = Callable[[str], str | None]

_POLL = 0.25


class Resolver:
    def __init__(self, visit: Visit, misfit: Misfit | None) -> None:
        self._visit = visit
        self._journal = visit.journal
        self._misfit = misfit

    async def until_resolved(self, write: StepWrite) -> StepState:
        """Among several branches a wait first looks, and takes its outcome only when the gate says so."""
        visit, journal, gate, kind = self._visit, self._journal, self._visit.gate, write.kind
        visit.last_write = write._replace(status="abandoned")
        if gate:
            gate.looking += 1
            try:
                state = await self._poll(write)
            finally:
                gate.looking -= 1
                gate.wake()
        else:
            state = await self._take(write, visit.number())
        write = write._replace(messages=None, members=None)
        visit.last_write = write._replace(status="abandoned")
        while state.status == "waiting":
            if state.due_at is None:
                visit.leave_gate()
                with journal.waiting(visit, state):
                    await self._pause(kind, state)
            if gate is None:
                state = await self._take(write, visit.number())
            elif state.due_at is None and kind != "ask":
                state = await self._poll(write)
            else:
                state = await self._take(write, await visit.number_when_due(state.due_at))
        if kind == "ask" or (state.remaining is not None and state.remaining <= 1):
            journal.linger()
        return state

    async def _take(self, write: StepWrite, seen: int) -> StepState:
        self._visit.entry.seen = seen
        return await self._poll(write._replace(seen=seen))

    async def _poll(self, write: StepWrite) -> StepState:
        """A signal with a type is read before it is taken, so that none which does not fit is ever an outcome."""
        if self._misfit is None:
            return await self._send(write)
        state = await self._send(write._replace(signal_id=""))
        while state.status == "waiting" and state.result is not None:
            reason = self._misfit(state.result)
            if reason is None and write.seen is None:
                break
            state = await self._send(write._replace(signal_id=state.result_type, error=reason))
        return state

    async def _send(self, write: StepWrite) -> StepState:
        if self._journal.is_over:  # an outcome that was taken now would wake nobody
            raise asyncio.CancelledError
        if self._journal.halt:
            await self._journal.halt.admit(self._visit, self._visit.entry)
        sent = self._journal.send(write)
        if write.within is not None:
            sent.add_done_callback(self._keep_outcome)
            sent = asyncio.shield(sent)
        state = await sent
        assert state is not None
        if (halt := self._journal.halt) and state.status in ("waiting", NOT_STORED):
            await halt.admit(self._visit, self._visit.entry)
            halt.check_sleep(self._visit, state.remaining or 0)
        return state

    def _keep_outcome(self, sent: asyncio.Future[StepState | None]) -> None:
        """It is stored even if the wait is cancelled meanwhile, so the next attempt of the step around must find it.

        A signal is given back instead.
        """
        state, entry = None if sent.cancelled() or sent.exception() else sent.result(), self._visit.entry
        if state and state.status not in (*OPEN, NOT_STORED) and (entry.kind, state.status) != ("signal", "done"):
            entry.end_with(state)

    async def _pause(self, kind: str, state: StepState) -> None:
        """Returns when the wait may have an outcome."""
        loop = asyncio.get_running_loop()
        if kind == "ask" and state.awaits:
            deadline = None if state.remaining is None else loop.time() + state.remaining
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._journal.run.answer(state.awaits)
        else:
            longest = _POLL if kind in ("signal", "join") else 3600
            await asyncio.sleep(longest if state.remaining is None else min(state.remaining, longest))
