"""One run's journal: it stores the entries, knows what is under way, and decides when to suspend the handler."""

import asyncio
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Protocol

from postbus._engine.forked import Guard
from postbus._engine.retrace import stops
from postbus._engine.retrace.activity import activities
from postbus._engine.retrace.branches import Branch, Scope
from postbus._engine.retrace.entries import OPEN, RETRY, Entry
from postbus._engine.retrace.gate import PATIENCE, Gate
from postbus._engine.retrace.record import Record
from postbus._engine.retrace.timers import tasks_around, timers_of
from postbus._model.errors import Reject
from postbus._model.outcomes import Effects
from postbus._model.rows import Claimed, MessageRow, Setback, StepState, StepWrite

_LINGER = 1.0  # a wait that may end within this stays in memory
_QUIET = 0.01  # lets the other branches of a gather reach their next step first
_LONGEST_STAY = 60.0  # of a waiting handler in memory, for a timer of asyncio's or for work outside steps


class JournalRun(Protocol):
    """What a journal needs of its run: a worker's, or one on stored entries alone."""

    claim: Claimed
    effects: Effects
    interrupted: Setback | None
    began: float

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

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]: ...

    async def answer(self, request_id: str) -> object:
        """Waits until the request has ended."""

    def lending_slot(self) -> AbstractContextManager[None]: ...


class _Visit(Protocol):
    """A step, wait or flush that is under way: see visit.py."""

    scope: Scope
    branch: Branch
    task: asyncio.Task[Any] | None
    entry: Entry
    is_live: bool

    def leave_gate(self) -> None: ...


class _Halt(Protocol):
    """A task's halt as its handler meets it: see halt.py. A `visit` is a Visit, whose module imports this one."""

    @property
    def is_due(self) -> bool: ...

    @property
    def has_cancelled(self) -> bool: ...

    async def admit(self, visit: Any, entry: Entry) -> None: ...

    async def admit_undo(self, visit: Any) -> None: ...

    async def skip_flush(self, visit: Any) -> None: ...

    def check_sleep(self, visit: Any, remaining: float) -> None: ...

    def warn_of(self, method: str) -> None: ...

    def is_a_clean_up(self, visit: Any) -> bool: ...

    def note_error(self, visit: Any, error: BaseException) -> None: ...

    def note_leaving(self, visit: Any) -> None: ...

    async def finish(self) -> None: ...

    def failure(self, result: object, cause: BaseException | None) -> BaseException | None: ...

    def close(self) -> None: ...


class Journal:
    halt: _Halt | None = None  # once its task is halted
    has_parked = False  # a visit was left for a later run

    def __init__(self, run: JournalRun, record: Record) -> None:
        self.run = run
        self.claim = run.claim
        self.record = record
        self.version = record.version
        self.send = run.store
        self.root: Scope | None = None  # the handler's own scope, once it has had a visit
        self.pending: deque[asyncio.Future[StepState | None]] = deque()  # writes that must precede any effect
        self.overdue: set[asyncio.Task[Any] | None] = set()  # cancelled by a timer of asyncio's, and yet to hear of it
        self.fired: set[object] = set()  # the managers of the timers that ran out at their turn
        self.cuts_short = run.cuts_short
        self._stored_errors: list[tuple[BaseException, Entry]] = []
        self._visits: set[_Visit] = set()
        self._waits: set[_Visit] = set()  # those whose wait is outstanding
        self._working = 0
        self._holding = 0
        self._at_rest: asyncio.Future[None] | None = None  # awaited once the handler has ended
        self._linger_until = 0.0
        self._progress_at = monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._lent_slot: ExitStack | None = None
        self._waiting_since: float | None = None
        self._waited = 0.0
        self._yielding = False
        self._handler_ended = False
        self._closed = False

    @property
    def age(self) -> float:
        return monotonic() - self.run.began

    @property
    def waited(self) -> float:
        """Seconds in which the handler did nothing but wait, which do not count towards its timeout."""
        return self._waited + (0 if self._waiting_since is None else monotonic() - self._waiting_since)

    @property
    def is_working(self) -> bool:
        return self._working > 0

    @property
    def visits(self) -> Iterable[_Visit]:
        return self._visits

    @property
    def progress_at(self) -> float:
        return self._progress_at

    @property
    def handler_ended(self) -> bool:
        return self._handler_ended

    @property
    def is_over(self) -> bool:
        return self._closed or self.run.interrupted is not None

    def is_retracing(self, scope: Scope) -> bool:
        """Whether an earlier run got further in the scope than this one has. Any thread may ask."""
        record = self.record
        if not record.by_name or scope.name in record.extended:
            return False
        return record.has_unreached(scope.name) or bool(scope.gate and scope.gate.has_stored_outcomes)

    def gate(self, scope: Scope) -> Gate:
        if scope.gate is None:
            scope.gate = Gate(
                self.record.within(scope.name), self.version, self.record.numbers, partial(self._is_at_work, scope)
            )
        return scope.gate

    def _is_at_work(self, scope: Scope) -> bool:
        return "working" in activities(visit.branch for visit in self.visits_in(scope))

    # Storing.

    def charged(self, write: StepWrite) -> StepWrite:
        """Only a step's result is sure to be written, and so to be charged."""
        effects = self.run.effects
        return write._replace(charges=effects.spending(takes=True)) if effects.spent else write

    def note(self, write: StepWrite) -> None:
        """Stores it without waiting. Nothing durable begins until it is stored."""
        self.pending.append(self.run.store(write))

    async def save(self, scope: Scope | None = None, branch: Branch | None = None) -> None:
        """Waits for the notes. Stores the errors and cancellations that the scope has met, or that branch of it."""
        await self._noted()
        if scope:
            self._note_unsaved(scope, branch)
            await self._noted()

    async def _noted(self) -> None:
        """Waits for those so far. They commit in order, but for a batch that fails."""
        if not self.pending:
            return
        last = self.pending[-1]
        await asyncio.shield(last)
        while self.pending:
            first = self.pending[0]
            if first.done():
                self.pending.popleft().result()
            elif last in self.pending:
                await asyncio.shield(first)
            else:
                return

    def _note_unsaved(self, scope: Scope, branch: Branch | None = None) -> None:
        unsaved: list[tuple[Entry, StepWrite, BaseException | None]] = []
        left: list[tuple[Entry, StepWrite, BaseException | None]] = []
        for item in scope.unsaved:
            is_known = branch is None or branch.may_know_of(item[0]) or (item[2] and _was_caught_here(item[2]))
            (unsaved if is_known else left).append(item)
        scope.unsaved = tuple(left)
        scope.saved += len(unsaved)
        for entry, write, error in unsaved:
            self.note(write)
            entry.raised, entry.seen = write.raised, write.seen
            if entry.status is None or entry.status in OPEN:
                entry.status = write.status
            if error:
                self.met(error, entry)

    def keeps_cancellation(self, visit: Any) -> bool:
        """Not that of a suspension or a halt: a later run, as of a reopened task, goes on from there."""
        return not self.is_over and (self.halt is None or self.halt.is_a_clean_up(visit))

    def met(self, error: BaseException, entry: Entry) -> None:
        self._stored_errors.append((error, entry))

    def step_that_stored(self, error: BaseException, scope: Scope | None) -> Entry | None:
        """The step whose stored error this is, or was caused by, if the scope can only meet it again."""
        if scope and any(failure for _, _, failure in scope.unsaved if failure is not error):
            return None
        causes = [error]
        for cause in causes:
            if cause.__cause__ and cause.__cause__ not in causes:
                causes.append(cause.__cause__)
        return next((entry for stored, entry in self._stored_errors if any(stored is each for each in causes)), None)

    # What is under way.

    def enter(self, visit: _Visit) -> None:
        if visit.scope.name is None:
            self.root = visit.scope
        self._visits.add(visit)
        self._progress_at = monotonic()
        self._work(1)

    def leave(self, visit: _Visit) -> None:
        self._visits.discard(visit)
        if self.halt:
            self.halt.note_leaving(visit)
        if self._waits:
            self._waits.discard(visit)
        self._work(-1)

    def visits_in(self, scope: Scope) -> Iterator[_Visit]:
        return (visit for visit in self._visits if visit.scope is scope)

    def may_begin(self, scope: Scope, entry: Entry) -> bool:
        if not self.run.may_begin(entry):
            return False
        if scope.step is not None:
            return True
        if self.halt:  # which admits only a clean-up, and waits for that even after the handler's end
            return not (self.has_parked or (entry.once and self.run.is_draining))
        if entry.kind not in ("step", "flush"):
            return not self._handler_ended
        # A step that cannot be repeated must not begin when a shutdown may cut it short.
        return not (self._yielding or self._handler_ended or (entry.once and self.run.is_draining))

    def cuts(self, scope: Scope, *, now: bool = True) -> bool:
        return self.cuts_short and scope.step is None and (now or self._yielding)

    async def park(self, visit: _Visit) -> NoReturn:
        """Leaves the visit for a later run."""
        visit.is_live = False
        visit.leave_gate()
        if self._closed:
            raise asyncio.CancelledError
        self._yielding = self.has_parked = True
        with self._idle(visit.scope):
            await asyncio.Future()
        raise AssertionError

    @contextmanager
    def waiting(self, visit: _Visit, state: StepState) -> Iterator[None]:
        """Surrounds the time between two looks at a wait."""
        if visit not in self._waits:
            self._waits.add(visit)
            if visit.entry.kind == "ask" or (state.remaining is not None and state.remaining <= _LINGER):
                self.linger()
        with self._idle(visit.scope):
            yield

    def linger(self) -> None:
        self._linger_until = monotonic() + _LINGER + _QUIET * 5

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Surrounds a wait that keeps the handler in memory."""
        self._holding += 1
        self._work(-1)
        try:
            yield
        finally:
            self._holding -= 1
            self._work(1)

    @contextmanager
    def _idle(self, scope: Scope) -> Iterator[None]:
        """The steps around a wait are not working either."""
        self._count_parked(scope, 1)
        try:
            yield
        finally:
            self._count_parked(scope, -1)

    def _count_parked(self, scope: Scope, change: int) -> None:
        idled = change
        while scope.outer:
            if not scope.has_ended:
                idled += bool(scope.parked + change) - bool(scope.parked)
                scope.parked += change
            scope = scope.outer
        self._work(-idled)

    def end_scope(self, scope: Scope) -> None:
        """A step's function has ended, maybe with a task of its own still waiting."""
        scope.has_ended = True
        if scope.parked:
            self._work(1)

    async def supersede(self, scope: Scope) -> None:
        """Ends what a step's failed attempt has left running, as under gather. Its steps are paid for, and finish."""
        scope.is_superseded = True
        cancelled: set[_Visit] = set()
        while left := {visit for visit in self._visits if visit.scope.is_within(scope)}:
            for visit in left - cancelled:
                if visit.task and not (visit.is_live and visit.entry.kind == "step"):
                    cancelled.add(visit)
                    visit.task.cancel()
            await asyncio.sleep(_QUIET)
        await self._noted()  # by then, the outcomes that its cancelled waits took are known

    def _work(self, change: int) -> None:
        self._working += change
        if self._waits or self._holding or self._yielding or self._handler_ended or self._waiting_since:
            self._review()

    # Endings.

    def stop(self, error: Exception) -> None:
        self.run.interrupt("dead", error)

    def refuse_past_deadline(self, lost: Entry, branch: Branch, task: asyncio.Task[Any] | None = None) -> None:
        """The branch was cancelled short of that stored outcome. Looks at that task's timers, or at all around.

        A timer that is set in the past asks the loop for no alarm, and so cannot be held: see alarms.py.
        """
        if self.record.is_strict(lost) and not self.is_over:
            tasks = [task] if task else [each for each in tasks_around(branch, None) if each is not branch.task]
            if any(timer.has_run_out and timer.manager not in self.fired for timer in timers_of(tasks)):
                self.stop(stops.past_deadline(lost))

    def yield_at_rest(self) -> None:
        """Starts no more steps, and hands the delivery back once the running ones are stored."""
        if not self.halt:
            self._yielding = True
            self._review()

    def begin_halt(self, halt: _Halt) -> None:
        """From now on the handler is not suspended."""
        self.halt, self._yielding = halt, self.has_parked
        self._review()

    async def finish_steps(self) -> None:
        """A step that fails under gather leaves other steps running. Those steps are paid for, so they may finish."""
        self._handler_ended = True
        self._review()
        while self._working and not self.halt:
            self._at_rest = asyncio.get_running_loop().create_future()
            await self._at_rest
        if self.halt:
            await self.halt.finish()
        if self.pending:
            await self.save()

    async def finish(self) -> None:
        """For a handler that returned. Raises Diverged. A rebuild will need the errors that the handler caught."""
        patient_until = monotonic() + PATIENCE
        while self.record.owed() and self.root and self.root.forks and monotonic() < patient_until:
            await asyncio.sleep(_QUIET)  # a branch that it left running may have got further in the last run
        self.record.check_end()
        await self.save(self.root)

    def close(self) -> None:
        self._closed = True
        if self.halt:
            self.halt.close()
        self._review()
        if self._lent_slot:
            self._lent_slot.close()
        for task in {visit.task for visit in self._visits} - {asyncio.current_task()}:
            if task:
                task.cancel()

    def _review(self) -> None:
        now = monotonic()
        if self._waiting_since is not None:
            self._waited += now - self._waiting_since
        self._waiting_since = now if (self._waits or self._holding) and not self._working else None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._working and not self.halt:
            return
        if self._at_rest and not self._at_rest.done():
            self._at_rest.set_result(None)
        if self.halt:
            return
        if (self._yielding or (self._waits and not self._holding)) and not (self._closed or self._handler_ended):
            hurry = self._yielding or self.run.is_crowded or self.run.is_draining
            self._suspend_in(_QUIET if hurry else max(_QUIET, self._linger_until - now))

    def _suspend_in(self, delay: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay, self._suspend)

    def _suspend(self) -> None:
        if self._yielding:
            self.run.interrupt("release")
        elif not (self._awaits_timer() or self._awaits_branch()):
            if self.root and self.root.unsaved and not all(write.done() for write in self.pending):
                return self._suspend_in(_QUIET)
            if self.root:
                self._note_unsaved(self.root)
            for entry in self.record.unawaited():  # once due, such a wait would wake the handler again and again
                self.send(entry.write(self.claim, "abandoned")).cancel()
            self.run.interrupt("wait")
        return None

    def _awaits_branch(self) -> bool:
        """Work outside steps would be cut short, and not go on until a wait has ended."""
        owed = self.record.owed()
        doing = activities(visit.branch for visit in self._waits)
        is_awaited = any(doing) if owed else "working" in doing
        if is_awaited and monotonic() - self._progress_at < _LONGEST_STAY:
            self._stay(0.1)
        elif owed:
            self.stop(stops.left_out(owed, "began to wait"))
        elif is_awaited:
            self.stop(
                Reject(
                    f"The handler has {self._some_wait()}, and beside that has been at work outside any step for "
                    f"{_LONGEST_STAY:g} s. A suspension would cut that work short. Put it in a step, or wait with "
                    "ctx.sleep."
                )
            )
        return bool(is_awaited or owed)

    def _awaits_timer(self) -> bool:
        tasks = {task for visit in self._waits for task in tasks_around(visit.branch, visit.task)}
        if not (timers := timers_of(tasks)):
            return False
        left = min(timer.when for timer in timers) - asyncio.get_running_loop().time()
        if left <= _LONGEST_STAY or all(visit.entry.subject == RETRY for visit in self._waits):
            self._stay(min(max(left, 0) + _QUIET, _LINGER))
        else:
            self.stop(
                Reject(
                    f"The handler has {self._some_wait()} under a timer with {left:,.0f} s to go, as of "
                    "asyncio.timeout, wait_for or a step's timeout=. Such a timer lives in memory, and is kept for "
                    f"{_LONGEST_STAY:g} s at most. Pass timeout= to that call of ctx instead, or race the wait "
                    "against ctx.sleep."
                )
            )
        return True

    def _stay(self, seconds: float) -> None:
        if self.run.is_draining:
            self.run.interrupt("release")
            return
        if self._lent_slot is None:  # the handler that it waits for may need one
            self._lent_slot = ExitStack()
            self._lent_slot.enter_context(self.run.lending_slot())
        self._suspend_in(seconds)

    def _some_wait(self) -> str:
        return min(str(visit.entry) for visit in self._waits)


def _was_caught_here(error: BaseException) -> bool:
    """Whether the running task has it from another, as by awaiting that one."""
    catcher, frame = error.__traceback__, sys._getframe().f_back
    while catcher and frame and frame is not catcher.tb_frame:
        frame = frame.f_back
    return bool(catcher and frame)
