"""Decides when a handler that does nothing but wait leaves its worker, and when it must stay or stop."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic

from postbus._engine.journal_parties import JournalRun, JournalVisit
from postbus._engine.retrace import stops
from postbus._engine.retrace.activity import activities
from postbus._engine.retrace.entries import RETRY
from postbus._engine.retrace.record import Record
from postbus._engine.retrace.timers import tasks_around, timers_of
from postbus._model.errors import Reject

LINGER = 1.0  # a wait that may end within this stays in memory
QUIET = 0.01  # lets the other branches of a gather reach their next step first
_LONGEST_STAY = 60.0  # of a waiting handler in memory, for a timer of asyncio's or for work outside steps


class Suspender:
    is_yielding = False  # the delivery is to be handed back once the running steps are stored
    _linger_until = 0.0
    _timer: asyncio.TimerHandle | None = None
    _lent_slot: ExitStack | None = None

    def __init__(
        self, run: JournalRun, record: Record, progress_at: Callable[[], float], note_errors: Callable[[], bool]
    ) -> None:
        """`note_errors` stores the errors that the handler has met, or returns False if it is too early for that."""
        self.waits: set[JournalVisit] = set()  # those that are outstanding
        self._run = run
        self._record = record
        self._progress_at = progress_at
        self._note_errors = note_errors

    def linger(self) -> None:
        self._linger_until = monotonic() + LINGER + QUIET * 5

    def suspend_soon(self) -> None:
        hurry = self.is_yielding or self._run.is_crowded or self._run.is_draining
        self._suspend_in(QUIET if hurry else max(QUIET, self._linger_until - monotonic()))

    def call_off(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        if self._lent_slot:
            self._lent_slot.close()

    def _stop(self, error: Exception) -> None:
        self._run.interrupt("dead", error)

    def _suspend_in(self, delay: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay, self._suspend)

    def _suspend(self) -> None:
        if self.is_yielding:
            self._run.interrupt("release")
        elif not (self._awaits_timer() or self._awaits_branch()):
            if not self._note_errors():
                return self._suspend_in(QUIET)
            for entry in self._record.unawaited():  # once due, such a wait would wake the handler again and again
                self._run.store(entry.write(self._run.claim, "abandoned")).cancel()
            self._run.interrupt("wait")
        return None

    def _awaits_branch(self) -> bool:
        """Work outside steps would be cut short, and not go on until a wait has ended."""
        owed = self._record.owed()
        doing = activities(visit.branch for visit in self.waits)
        is_awaited = any(doing) if owed else "working" in doing
        if is_awaited and monotonic() - self._progress_at() < _LONGEST_STAY:
            self._stay(0.1)
        elif owed:
            self._stop(stops.left_out(owed, "began to wait"))
        elif is_awaited:
            self._stop(
                Reject(
                    f"The handler has {self._some_wait()}, and beside that has been at work outside any step for "
                    f"{_LONGEST_STAY:g} s. A suspension would cut that work short. Put it in a step, or wait with "
                    "ctx.sleep."
                )
            )
        return bool(is_awaited or owed)

    def _awaits_timer(self) -> bool:
        tasks = {task for visit in self.waits for task in tasks_around(visit.branch, visit.task)}
        if not (timers := timers_of(tasks)):
            return False
        left = min(timer.when for timer in timers) - asyncio.get_running_loop().time()
        if left <= _LONGEST_STAY or all(visit.entry.subject == RETRY for visit in self.waits):
            self._stay(min(max(left, 0) + QUIET, LINGER))
        else:
            self._stop(
                Reject(
                    f"The handler has {self._some_wait()} under a timer with {left:,.0f} s to go, as of "
                    "asyncio.timeout, wait_for or a step's timeout=. Such a timer lives in memory, and is kept for "
                    f"{_LONGEST_STAY:g} s at most. Pass timeout= to that call of ctx instead, or race the wait "
                    "against ctx.sleep."
                )
            )
        return True

    def _stay(self, seconds: float) -> None:
        if self._run.is_draining:
            self._run.interrupt("release")
            return
        if self._lent_slot is None:  # the handler that it waits for may need one
            self._lent_slot = ExitStack()
            self._lent_slot.enter_context(self._run.lending_slot())
        self._suspend_in(seconds)

    def _some_wait(self) -> str:
        return min(str(visit.entry) for visit in self.waits)
