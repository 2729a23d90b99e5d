"""What a journal needs of those around it. Their own modules import the journal's."""

import asyncio
from contextlib import AbstractContextManager
from typing import Any, Protocol

from postbus._engine.forked import Guard
from postbus._engine.left_threads import Thread
from postbus._engine.retrace.branches import Branch, Scope
from postbus._engine.retrace.entries import Entry
from postbus._model.outcomes import Effects
from postbus._model.rows import Claimed, MessageRow, Setback, StepState, StepWrite


class JournalRun(Protocol):
    """What a journal needs of its run: a worker's, or one on stored entries alone."""

    claim: Claimed
    effects: Effects
    interrupted: Setback | None
    began: float
    is_a_rehearsal: bool  # it runs on stored entries alone, and has no effect

    @property
    def is_draining(self) -> bool: ...

    @property
    def is_crowded(self) -> bool:
        """Whether other deliveries wait for its slot."""

    @property
    def cuts_short(self) -> bool:
        """Whether a test wants the handler to run again after each step and wait."""

    def may_begin(self, entry: Entry) -> bool: ...

    def interrupt(self, setback: Setback, cause: BaseException | None = None) -> None: ...

    def store(self, write: StepWrite) -> asyncio.Future[StepState | None]: ...

    async def fork_guard(self) -> Guard: ...

    @property
    def may_have_left_threads(self) -> bool: ...

    def leave_threads(self, waiters: list[str], threads: list[Thread]) -> None: ...

    async def await_threads(self, waiter: str, step: Entry) -> None:
        """Waits for the threads that the delivery's steps have left behind. Raises Reject."""

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]: ...

    async def answer(self, request_id: str) -> object:
        """Waits until the request has ended."""

    def lending_slot(self) -> AbstractContextManager[None]: ...


class JournalVisit(Protocol):
    """A step, wait or flush that is under way: see visit.py."""

    scope: Scope
    branch: Branch
    task: asyncio.Task[Any] | None
    entry: Entry
    is_live: bool
    has_effect: bool

    def leave_gate(self) -> None: ...


class JournalHalt(Protocol):
    """A task's halt as its handler meets it: see halt.py. A `visit` is a Visit, whose module imports the journal's."""

    @property
    def is_due(self) -> bool: ...

    @property
    def has_cancelled(self) -> bool: ...

    @property
    def has_cut_short(self) -> bool: ...

    async def admit(self, visit: Any, entry: Entry) -> None: ...

    async def admit_undo(self, visit: Any) -> None: ...

    async def skip_flush(self, visit: Any) -> None: ...

    def check_sleep(self, visit: Any, remaining: float) -> None: ...

    def warn_of(self, method: str) -> None: ...

    def is_a_clean_up(self, visit: Any) -> bool: ...

    def note_error(self, visit: Any, error: BaseException) -> None: ...

    def note_cancelled(self, visit: Any, step: str) -> None: ...

    def note_leaving(self, visit: Any) -> None: ...

    async def finish(self) -> None: ...

    def failure(self, result: object, cause: BaseException | None) -> BaseException | None: ...

    def close(self) -> None: ...
