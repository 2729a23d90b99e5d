"""One call of a step, wait or flush, from finding its entry to handing its outcome to the handler."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import NoReturn, Self

from postbus._engine.journal import Journal
from postbus._engine.retrace import shelters, sites, stops
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import OPEN, Cancellation, Entry
from postbus._engine.retrace.gate import PATIENCE, Ticket
from postbus._engine.retrace.timers import Timer, tasks_around, timers_of
from postbus._engine.retrace.whereabouts import is_near_a_try
from postbus._model.errors import Diverged
from postbus._model.rows import StepWrite


class Visit:
    """While it is open the handler is not suspended, unless the journal is told that it merely waits.

    Use it with `async with`, or call `open`, `fail` and `close`, which cost a step less.
    """

    entry: Entry
    # Of a step, for a halt: see cancelling.py.
    has_effect = False  # as its undo= or once=True says
    has_undo = False
    is_calling = False
    is_storing = False
    awaits_threads = False  # see left_threads.py

    def __init__(self, journal: Journal, branch: Branch) -> None:
        self.journal = journal
        self.scope = scope = branch.scope
        self.branch = branch = scope.unplaced if branch.is_busy else branch
        self.gate = journal.gate(scope) if scope.forks or not branch.places else None
        self.is_alone = self.gate is None and (scope.outer is None or scope.outer.is_alone)
        self.task = asyncio.current_task()
        self.is_live = False  # its entry has no outcome yet, and this run is after one
        self.last_write: StepWrite | None = None  # what must reach the database even if the visit is cancelled
        self._ticket: Ticket | None = None
        self._promised: asyncio.Future[Ticket] | None = None

    def open(self) -> Self:
        self.branch.is_busy = bool(self.branch.places)
        self.journal.enter(self)
        if self.journal.overdue and self.task and not self.task.cancelling():  # the timer's block has ended
            self.journal.overdue.discard(self.task)
        if self.gate:
            self.branch.errors_before_cancel()  # counts now, as asyncio.timeout takes its cancellation back
        if self.gate and self.branch.parent and self.task and self.task.cancelling() and not self._is_overdue:
            self.branch.let_go()  # as in a `finally`
        return self

    async def fail(self, error: BaseException) -> None:
        if isinstance(error, Diverged):
            await self.stop(error)
        if isinstance(error, asyncio.CancelledError) and self.is_live and self.journal.keeps_cancellation(self):
            await self._note_cancellation()

    def close(self) -> None:
        if self.gate:
            self.leave_gate()
        elif self.scope.gate:  # a timer may be waiting there for this entry
            self.scope.gate.stir()
        self.branch.is_busy = False
        self.journal.leave(self)

    async def __aenter__(self) -> Self:
        return self.open()

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            if error:
                await self.fail(error)
        finally:
            self.close()

    async def stop(self, error: Exception) -> NoReturn:
        """Makes a dead letter. The handler is cancelled, so it cannot catch this and go on."""
        self.journal.stop(error)
        await self.journal.park(self)

    async def _park(self) -> None:
        await self._despite_timer(lambda: self.journal.park(self))

    # An entry that an earlier run stored.

    async def retrace(self, stored: Entry) -> bool:
        """Returns whether it has an outcome, once that outcome's turn has come. If not, this run is to get one."""
        self.entry = stored
        self.journal.record.reach(self.branch, stored)
        if stored.has_outcome:
            cancellation = stored.cancellation
            if self.gate:
                self._ticket = self.gate.ticket(stored.seen or 0)
                await (self._despite_timer(self._turn) if cancellation else self._stored_turn())
            if cancellation is None:
                return True
            if self._is_overdue:
                self.journal.overdue.discard(self.task)
                raise asyncio.CancelledError
            await self._await_cancellation(cancellation)
            if self.journal.record.is_strict(stored) and (after := self.journal.record.effect_after(stored)):
                raise stops.not_cancelled(stored, after)
            if stored.status not in OPEN:
                return True
            self.leave_gate()
        await self._catch_up()
        self._heed_clean_ups(stored)
        if stored.kind != "step":
            self._resume_timer()
        return False

    async def _stored_turn(self) -> None:
        try:
            await self._turn()
        except asyncio.CancelledError:
            if not (self.journal.is_over or self._is_overdue):
                refuse = partial(self.journal.refuse_past_deadline, self.entry, self.branch)
                refuse()  # at once, as a task that has cancelled this one may go on to set a timer
                if self.task:  # which shows its own timers only while it is suspended
                    asyncio.get_running_loop().call_soon(refuse, self.task)
                self.scope.stir()
                await asyncio.sleep(0)
                self.scope.stir()
            raise

    async def _await_cancellation(self, cancellation: Cancellation) -> None:
        """Had it lost a race, it would be cancelled by now. So a timer did it, or else new code lets it run."""
        if cancellation.timer is not None:
            for timer in (await self._timers())[cancellation.timer :][:1]:
                if timer.fire:
                    self.journal.fired.add(timer.manager)
                    timer.fire()
        for branch in self.branch.lineage():
            for alarm in branch.alarms:
                alarm.free()
        with self.journal.holding():
            await asyncio.sleep(cancellation.after + (PATIENCE if self.entry.version == self.journal.version else 1))

    # An entry that is new.

    def may_begin_at_once(self, new: Entry) -> bool:
        """Whether `prepare` would have nothing to do, as in most first runs."""
        journal, scope = self.journal, self.scope
        has_work = journal.record.by_name or scope.unsaved or journal.pending or shelters.current_shelter.get()
        if scope.outer and any(self.branch.cancelled_around()):
            return False
        return not has_work and journal.may_begin(scope, new)

    async def prepare(self, new: Entry, *, checks: bool = True) -> None:
        """Returns once nothing speaks against beginning it."""
        record = self.journal.record
        if record.by_name:
            await self._catch_up()
            self._heed_clean_ups(new)
            if checks and record.unreached[new.within]:
                record.check(self.branch, new)
                # No other branch is left that could come to it.
                if not (self.gate or self.scope.step) and (owed := record.owed()):
                    raise stops.left_out(owed, f"came to {new}")
        await self.admit(new)

    def _heed_clean_ups(self, entry: Entry) -> None:
        """A handler that is halted only cleans up, and so builds on nothing."""
        if (given_back := self.journal.record.given_back) and not self.journal.halt:
            given_back.check(self.branch, entry, is_alone=self.gate is None)

    async def admit(self, entry: Entry) -> None:
        """What the handler has seen so far is stored before anything can depend on it."""
        journal = self.journal
        if not journal.may_begin(self.scope, entry):
            await self._park()
        if shelters.current_shelter.get():
            shelters.expose(self.scope)
        for outer in self.branch.cancelled_around():
            await self._despite_timer(partial(journal.save, outer.scope, outer))
        if self.scope.unsaved or journal.pending:
            saved = self.scope.saved
            await self._despite_timer(lambda: journal.save(self.scope, self.branch))
            if (self.scope.saved > saved and journal.cuts(self.scope)) or not journal.may_begin(self.scope, entry):
                await self._park()
        self._resume_timer()

    def begin(self, new: Entry) -> None:
        self.entry = new
        if self.journal.claim.task_id and is_near_a_try(self.branch):
            new.site, self.journal.record.may_clean_up = sites.near_a_try(new.site), True
        self.journal.record.begin(self.branch, new)

    async def settled(self) -> None:
        """Lets the other branches come to their own entries first."""
        if self.gate:
            await self._despite_timer(self.gate.settled)

    async def pause(self, seconds: float) -> None:
        await self._despite_timer(lambda: asyncio.sleep(seconds))

    async def _catch_up(self) -> None:
        if self.gate and self.journal.record.within(self.scope.name):
            await self._despite_timer(self.gate.caught_up)

    # A new outcome.

    def number(self) -> int:
        """Takes the outcome's place in the order."""
        if self.gate is None:
            return next(self.journal.record.numbers)
        self._ticket = self.gate.ticket()
        return self._ticket.number

    async def number_when_due(self, due_at: datetime | None) -> int:
        assert self.gate
        self._promised = self.gate.ticket_when_due(self.entry.kind, due_at)
        self._ticket = await self._promised
        if self.entry.kind == "signal":  # taking one cannot be taken back, so what is ahead must not cancel the wait
            await self.gate.turn(self._ticket)
        return self._ticket.number

    async def hand_over(self, *, is_stored: bool = True) -> None:
        """Returns when the handler may have the outcome."""
        if self.journal.cuts(self.scope, now=is_stored):
            await self._park()
        if self._ticket:
            await self._new_turn()
        self.is_live = False

    async def _new_turn(self) -> None:
        await self._turn()
        if self.journal.cuts(self.scope, now=False):  # the outcome ahead of it was left for the next run
            await self._park()

    def _turn(self) -> asyncio.Future[None]:
        assert self.gate and self._ticket
        return self.gate.turn(self._ticket)

    def leave_gate(self) -> None:
        promised, self._promised = self._promised, None
        if promised and promised.done() and not promised.cancelled():
            self._ticket = promised.result()
        if self.gate and self._ticket:
            self.gate.tear_up(self._ticket)
        self._ticket = None

    async def _note_cancellation(self) -> None:
        journal, entry = self.journal, self.entry
        if self.last_write:
            journal.note(self.last_write)
        seen, timer = next(journal.record.numbers), None
        try:
            now = asyncio.get_running_loop().time() + 0.002  # a loop may run a timer a little early
            timers = await self._timers()
            timer = next((index for index, each in enumerate(timers) if each.is_sole_cause or each.when <= now), None)
            if self.gate and any(each.is_sole_cause for each in timers):
                self.leave_gate()
                seen = self.number()
                await self._new_turn()
        finally:
            raised = json.dumps({"cancelled": Cancellation(round(journal.age, 3), timer)})
            status = "started" if entry.status == "started" else "abandoned"
            self.branch.meet(entry)
            self.scope.unsaved += ((entry, entry.write(journal.claim, status, seen=seen, raised=raised), None),)

    # A timer of asyncio's runs out at any moment. Like any outcome, that must be stored and wait for its turn.

    @property
    def _is_overdue(self) -> bool:
        return self.task in self.journal.overdue

    async def _despite_timer(self, hold: Callable[[], Awaitable[None]]) -> None:
        """For the engine's own delays, during which there is no entry to store the cancellation with."""
        try:
            return await hold()
        except asyncio.CancelledError:
            if self._is_overdue or self.journal.is_over or not any(t.is_sole_cause for t in await self._timers()):
                raise
        self.journal.overdue.add(self.task)
        return await hold()

    def _resume_timer(self) -> None:
        """The cancellation comes again at the next await, by when the entry has begun."""
        if self._is_overdue and self.task:
            self.journal.overdue.discard(self.task)
            self.task.uncancel()
            self.task.cancel()

    async def _timers(self) -> list[Timer]:
        self.scope.stir()
        found: list[Timer] = []
        tasks = tasks_around(self.branch, self.task)

        def look() -> None:
            for task in tasks:
                found.extend(timers := timers_of([task]))
                if any(timer.is_sole_cause for timer in timers):
                    self.branch.blame_timer(task)

        asyncio.get_running_loop().call_soon(look)
        await asyncio.sleep(0)
        self.scope.stir()
        return found
