"""Holds a handler's in-memory timers to the gate's order. Among branches, an expiry is an outcome like any other.

asyncio and anyio ask the event loop to call them back, and get an Alarm in place of its handle. A new expiry waits
until the stored outcomes are handed over, takes its turn, and is stored as a cancellation is. A stored one comes at its
turn, whatever the clock says.
"""

import asyncio
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from postbus._engine.retrace import gate as gates
from postbus._engine.retrace import sites
from postbus._engine.retrace.branches import Branch, current_branch
from postbus._engine.retrace.entries import TIMER, Entry, Place
from postbus._model.libraries import is_a_library, module_of

if TYPE_CHECKING:
    from postbus._engine.journal import Journal

_POLL = 0.01
# The functions that set a timer. __init__ is that of as_completed from Python 3.13 on.
_SETTERS = {
    ("asyncio.timeouts", "reschedule"),
    ("anyio._backends._asyncio", "_timeout"),
    *(("asyncio.tasks", name) for name in ("_wait", "wait_for", "as_completed", "__init__", "sleep")),
}


class Alarm:
    """Stands in for an asyncio.TimerHandle. It is known by its branch's place and the function that set it."""

    def __init__(self, branch: Branch, setter: "_Setter", when: float, callback: partial[object]) -> None:
        self._run = branch.run
        self._branch = branch
        self._setter = setter
        self._when = when
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._set_at = self._loop.time()
        self._marks = [(place, branch.count((TIMER, place, setter.name))) for place in branch.places]
        self._pending: asyncio.TimerHandle | asyncio.Future[None] | None = None
        self._ticket: gates.Ticket | None = None
        self._is_free = self._is_over = self._has_rung = False
        branch.alarms.add(self)
        if stored := self._find_stored():
            self._journal.record.mark(stored)
            self._ticket = self._gate.ticket(stored.seen or 0)
            self._await_stored_turn(stored, self._set_at + gates.PATIENCE)
        else:
            self._pending = self._loop.call_at(when, self._run_out)

    def when(self) -> float:
        return self._when

    def cancelled(self) -> bool:
        return self._is_over and not self._has_rung

    def cancel(self) -> None:
        self._is_over, self._has_rung = True, False
        self._branch.alarms.discard(self)
        self._step_back()

    def free(self) -> None:
        """Leaves it to the clock: the turn has come of a stored cancellation that it may have caused."""
        if not (self._ticket or self._is_free):
            self._is_free = True
            self._step_back()
            self._pending = self._loop.call_at(self._when, self.ring)

    def ring(self) -> None:
        if self._is_over:
            return
        self.cancel()
        self._has_rung = True
        self._branch.scope.stir()
        owner: Any = getattr(self._callback.func, "__self__", None)
        if self._run.has_journal:
            self._journal.fired.add(owner)
        if hasattr(owner, "deadline"):  # anyio's callback would look at the clock again
            owner.deadline = min(owner.deadline, self._loop.time())
        else:
            self._callback()

    @property
    def _journal(self) -> "Journal":
        journal: Journal = self._run.journal
        return journal

    @property
    def _gate(self) -> gates.Gate:
        return self._journal.gate(self._branch.scope)

    def _step_back(self) -> None:
        if self._pending:
            self._pending.cancel()
        if self._ticket:
            self._gate.tear_up(self._ticket)
        self._pending = self._ticket = None

    def _after(self, future: asyncio.Future[None], action: Callable[[], None]) -> None:
        self._pending = future
        future.add_done_callback(lambda _: action() if self._pending is future else None)

    def _name(self, place: Place, number: int) -> str:
        mark = json.dumps([self._branch.scope.name, *place, self._setter.name, number])
        return f"{TIMER}:{hashlib.sha256(mark.encode()).hexdigest()[:20]}"

    # An expiry that an earlier run stored.

    def _find_stored(self) -> Entry | None:
        if not (self._run.has_journal and self._journal.record.unreached[self._branch.scope.name]):
            return None
        found = (self._journal.record.by_name.get(self._name(*mark)) for mark in self._marks)
        return next((stored for stored in found if stored and not stored.is_reached), None)

    def _await_stored_turn(self, stored: Entry, patient_until: float) -> None:
        """The calls that were under way beneath it must be so again, or their clean-ups would be left out."""

        def on_turn() -> None:
            beneath = map(self._journal.record.by_name.get, json.loads(stored.result or "[]"))
            is_early = any(entry and not (entry.is_reached or entry.is_forgone) for entry in beneath)
            if is_early and self._loop.time() < patient_until:
                self._pending = self._loop.call_later(_POLL, self._await_stored_turn, stored, patient_until)
            else:
                self.ring()

        assert self._ticket
        patient_until = max(patient_until, self._gate.retraced_at + gates.PATIENCE)
        self._after(self._gate.turn(self._ticket), on_turn)

    # A new expiry.

    def _run_out(self) -> None:
        scope = self._branch.scope
        if not scope.has_forked or scope.has_ended or self._is_a_librarys_affair() or self._journal.is_over:
            self.ring()
        else:
            self._after(self._gate.caught_up(), self._take_ticket)

    def _is_a_librarys_affair(self) -> bool:
        """As the time-outs of an HTTP client are."""
        return is_a_library(self._setter.names) and not (self._run.has_journal and any(self._beneath()))

    def _take_ticket(self) -> None:
        """The time that retracing took does not count."""
        if (lost := self._gate.retraced_at - self._set_at) > 0:
            self._set_at, self._when = self._gate.retraced_at, self._when + lost
            self._pending = self._loop.call_at(self._when, self._run_out)
        else:
            self._ticket = self._gate.ticket()
            self._after(self._gate.turn(self._ticket), self._hand_over)

    def _hand_over(self) -> None:
        assert self._ticket
        journal, branch, beneath = self._journal, self._branch, list(self._beneath())
        if not journal.is_over:
            # The outcome ahead of it was left for the next run. A step may need the timer in order to end.
            if journal.cuts(branch.scope, now=False) and not any(_is_a_live_step(visit) for visit in beneath):
                self._step_back()
                self._pending = self._loop.call_later(_POLL, self._run_out)
                return
            entry = Entry(self._name(*self._marks[0]), "value", TIMER, within=branch.scope.name)
            entry.result = json.dumps(sorted(visit.entry.name for visit in beneath if hasattr(visit, "entry")))
            if journal.halt and journal.halt.has_cancelled:  # the next run must not wait for it before its cancellation
                entry.site = sites.after_a_halt(entry.site)
            journal.record.place(branch, entry)
            entry.follows, entry.fork = self._marks[0][0]
            branch.meet(entry)
            write = entry.write(journal.claim, "done", result=entry.result, seen=self._ticket.number)
            branch.scope.unsaved += ((entry, write, None),)
        self.ring()

    def _beneath(self) -> Iterator[Any]:
        """The visits of its branch, and of those that descend from that."""
        top = self._branch.parent if self._setter.is_a_rival else self._branch
        for visit in self._journal.visits_in(self._branch.scope):
            if any(link is top for link in visit.branch.lineage()):
                yield visit


def _is_a_live_step(visit: Any) -> bool:
    return bool(visit.is_live and visit.entry.kind == "step")


class _Setter:
    """The code that has asked asyncio or anyio for a timer. If a task does nothing else, that task's creator."""

    def __init__(self, frame: FrameType, top: FrameType | None, branch: Branch) -> None:
        self.is_a_rival = frame.f_code.co_name == "sleep"
        while module_of(frame).partition(".")[0] in ("asyncio", "anyio", "contextlib"):
            if frame is top or frame.f_back is None:
                self.name, self.names = "", branch.creator or {}
                return
            frame = frame.f_back
        self.name, self.names = frame.f_code.co_name, frame.f_globals


def follow_timers(loop: asyncio.AbstractEventLoop) -> None:
    """Wraps the loop's call_at and call_later, once. All but a handler's timers pass through."""
    if getattr(loop.call_at, "__module__", None) == __name__:
        return

    def wrapped(inner: Callable[..., Any], start: Callable[[], float]) -> Callable[..., Any]:
        def call(time: float, callback: Callable[..., object], *args: Any, **options: Any) -> Any:
            branch = current_branch.get()
            if branch and (setter := _handlers_timer(branch, sys._getframe(1))):
                return Alarm(branch, setter, start() + time, partial(callback, *args))
            return inner(time, callback, *args, **options)

        return call

    vars(loop).update(call_at=wrapped(loop.call_at, float), call_later=wrapped(loop.call_later, loop.time))


def _handlers_timer(branch: Branch, frame: FrameType) -> _Setter | None:
    """A sleep counts only as a task of its own, which is there to be raced. Any other is work outside steps."""
    if (module_of(frame), frame.f_code.co_name) not in _SETTERS or branch.scope.has_ended or not branch.places:
        return None
    task = asyncio.current_task()
    if task is None or branch.task not in (task, None):
        return None
    top = getattr(task.get_coro(), "cr_frame", None)
    if frame.f_code.co_name == "sleep" and frame is not top:
        return None
    setter = _Setter(frame, top, branch)
    is_the_engines = str(setter.names.get("__name__")).startswith(("postbus._engine", "postbus._db"))
    return None if is_the_engines or branch.run is None else setter
