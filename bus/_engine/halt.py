"""A task's halt as its handler meets it: a cancellation, after which only the steps of a clean-up begin.

The cancellation is due once the stored entries are retraced. It spares the tasks that are in the middle of a clean-up,
and reaches each of those when it comes out.
"""

import asyncio
import logging
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any, NoReturn, TypeAlias

from postbus._engine.journal import Journal
from postbus._engine.retrace import blocks, sites
from postbus._engine.retrace.blocks import Block
from postbus._engine.retrace.branches import Branch, Scope
from postbus._engine.retrace.entries import RETRY, Entry
from postbus._engine.retrace.gate import PATIENCE
from postbus._engine.retrace.trail import Trail
from postbus._engine.retrace.whereabouts import Whereabouts, block_at_birth
from postbus._engine.visit import Visit
from postbus._model.errors import Reject
from postbus._model.libraries import is_a_library

log = logging.getLogger("postbus")

Task: TypeAlias = asyncio.Task[Any]

GRACE = 30.0  # for the clean-up, in each run
_PAUSE_IN_EXCEPT = 2.0  # an `except` block may be on its way to a step, or be resting before another try
_THREAD_PATIENCE = 1.0  # for a thread to get from a step's result into the `try` after it
_QUIET_TURNS = 4  # of the event loop, in which an outcome finds its way up through gather and the like
_POLL = 0.05
_INSTEAD = "Pass undo= to the step that it makes up for, or handle TaskCancelled and TaskTimedOut."


class Halt:
    is_due = False
    has_cancelled = False
    has_cleaned = False  # a step of a clean-up has begun, or was under way

    def __init__(self, journal: Journal, root: Branch, subject: str) -> None:
        self._journal = journal
        self._root = root
        self._subject = subject
        self._loop = asyncio.get_running_loop()
        self._trail = Trail(journal.record)
        self._blocks: dict[Visit, Block] = {}
        self._refused: set[Visit] = set()
        self._cancelled: set[Task] = set()
        self._cleaners: set[Task] = set()  # tasks that were started before their clean-up, so nobody may await it
        self._errors: list[BaseException] = []  # of the clean-up's steps and calls
        self._held_threads: set[Task] = set()  # the tasks that wait for a thread that makes blocking calls
        self._in_except: dict[Task, float] = {}  # since when
        self._progress_at = journal.progress_at
        self._ends_at = float("inf")
        self._finished: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._is_ticking = False
        self._turns_left = 0
        self._size = 0
        self._look_soon(_QUIET_TURNS)

    # What steps, waits and the context ask.

    async def admit(self, visit: Visit, entry: Entry) -> None:
        """Returns if the step or wait may go on. If not, it is cancelled once the other branches have caught up."""
        if _cleans_up(self._block(visit), entry):
            self._note_clean_up(visit)
            if entry.kind not in ("step", "sleep"):
                raise self._refusal(f"{entry}, and a stopped task waits for nobody")
            if self.has_cancelled and entry.status is None:
                entry.site = sites.after_a_halt(entry.site)
        elif self.is_due or not self._trail.leads_through(entry):
            await self._cancel_here(visit)

    def check_sleep(self, visit: Visit, remaining: float) -> None:
        if remaining > min(GRACE, self._ends_at - monotonic()):
            raise self._refusal(f"{visit.entry} with {remaining:,.0f} s to go, and has {GRACE:g} s in all")

    async def admit_undo(self, visit: Visit) -> None:
        """For a step whose undo message comes too late to be stored."""
        if self._block(visit) is Block.FINALLY:
            self._note_clean_up(visit)
            raise self._refusal(f"{visit.entry}, whose undo= can no longer be stored", "Drop its undo=.")
        if self._block(visit) or self.is_due or not self._trail.leads_through(visit.entry):
            await self._cancel_here(visit)

    async def skip_flush(self, visit: Visit) -> None:
        """In a clean-up it returns, so that the steps after it run."""
        if not self._block(visit):
            await self._cancel_here(visit)

    def warn_of(self, method: str) -> None:
        """For a call whose effect would commit with the handler. It may come from any thread."""
        is_in_block = blocks.block_of(blocks.spots(sys._getframe()))
        if self.has_cancelled or (is_in_block and self._trail.is_at_last):
            log.warning(
                "%s called ctx.%s after its task was stopped, to no effect. %s", self._subject, method, _INSTEAD
            )

    def is_a_clean_up(self, visit: Visit) -> bool:
        return _cleans_up(self._block(visit), visit.entry)

    def note_error(self, visit: Visit, error: BaseException) -> None:
        if self._block(visit):
            self._note_clean_up(visit)
            self._errors.append(error)

    def note_leaving(self, visit: Any) -> None:
        self._blocks.pop(visit, None)
        self._progress_at = monotonic()
        self._look_soon(_QUIET_TURNS if visit.gate else 0)

    # What the run asks.

    async def finish(self) -> None:
        """After the handler has ended. Its other tasks get to clean up too."""
        self._finished = self._loop.create_future()
        self._look_soon(_QUIET_TURNS)
        await self._finished

    def failure(self, result: object) -> BaseException | None:
        """The error with which the clean-up failed, if it did."""
        # Asking a task for its exception would silence asyncio's warning that nobody did.
        for error in (result, *(getattr(task, "_exception", None) for task in self._cleaners)):
            if isinstance(error, BaseException):
                causes = list(_causes(error))
                if own := next((each for each in causes if each in self._errors), None):
                    return own if isinstance(error, asyncio.CancelledError) else error
                if self.has_cancelled and isinstance(error, Exception) and _has_cancellation(causes):
                    return error
        return None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    # Which block a call is in.

    def _block(self, visit: Visit, where: Whereabouts | None = None) -> Block:
        if (block := self._blocks.get(visit)) is None:
            assert visit.task
            where = where or Whereabouts(visit.task)
            block = where.block_around(visit)
            if visit.task is asyncio.current_task() and not visit.is_live:
                if where.handles_cancellation and self.has_cancelled:
                    block = Block.FINALLY
                elif block is Block.EXCEPT and visit.task in self._cancelled:
                    # One that has swallowed the cancellation and then catches some other error is not cleaning up.
                    block = block if _has_cancellation(list(_causes(sys.exception()))) else Block.NONE
            elif block and where.handles_cancellation:
                block = Block.FINALLY
            outer = self._visit_around(visit.scope)
            block = max(block, block_at_birth(visit.branch), self._block(outer) if outer else Block.NONE)
            self._blocks[visit] = block
        return block

    def _visit_around(self, scope: Scope) -> Visit | None:
        if scope.step is None:
            return None
        steps = (visit for visit in self._visits() if visit.scope is scope.outer and visit.is_live)
        return next((visit for visit in steps if visit.entry.name == scope.step.name), None)

    def _visits(self) -> list[Visit]:
        return [visit for visit in self._journal.visits if isinstance(visit, Visit)]

    def _note_clean_up(self, visit: Visit) -> None:
        self.has_cleaned = True
        if visit.task and visit.task is visit.branch.task and not block_at_birth(visit.branch):
            self._cleaners.add(visit.task)

    def _refusal(self, what: str, remedy: str = _INSTEAD) -> Reject:
        self._errors.append(error := Reject(f"The task was stopped, and its clean-up came to {what}. {remedy}"))
        return error

    # Cancelling.

    async def _cancel_here(self, visit: Visit) -> NoReturn:
        visit.leave_gate()
        self._refused.add(visit)
        self._look_soon(_QUIET_TURNS)
        try:
            await asyncio.Future()
        finally:
            self._refused.discard(visit)
        raise AssertionError

    def _look_soon(self, turns: int) -> None:
        self._turns_left = turns
        if not self._is_ticking:
            self._is_ticking = True
            self.close()
            self._timer = self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        if self._journal.is_over:
            return
        size, self._size = self._size, self._root.scope.forks
        self._turns_left = _QUIET_TURNS if size != self._size else self._turns_left - 1
        if self._turns_left > 0:
            self._timer = self._loop.call_soon(self._tick)
            return
        self._is_ticking = False
        self._timer = self._loop.call_later(_POLL, self._look_soon, _QUIET_TURNS)
        if not self.is_due and self._has_caught_up():
            self.is_due, self._ends_at = True, monotonic() + GRACE
        if self.is_due:
            self._sweep()

    def _has_caught_up(self) -> bool:
        """New code may never come to some of the stored entries."""
        if self._trail.has_ended() or self._journal.has_parked or self._journal.handler_ended:
            return True
        waited = monotonic() - self._progress_at
        if not self._root.scope.forks and (self._trail.is_at_last or any(v.is_alone for v in self._refused)):
            return True
        is_at_work = any(visit.is_live and not self._trail.leads_through(visit.entry) for visit in self._visits())
        return waited > (PATIENCE if self._refused or is_at_work else GRACE)

    def _sweep(self) -> None:
        journal, now, visits = self._journal, monotonic(), self._visits()
        parents = self._parents(visits)
        places = {task: Whereabouts(task) for task in parents}
        cleaning, stuck, is_settling = self._in_blocks(places, now), set[Task](), False
        for visit in visits:
            if visit.task not in places:
                continue
            if visit in self._refused:
                stuck.add(visit.task)
            elif not visit.is_live or (visit.entry.kind, visit.entry.status) == ("step", "done"):
                is_settling = True  # an outcome that is on its way to the handler gets there first
                if self._block(visit, places[visit.task]):
                    cleaning.add(visit.task)
            elif _cleans_up(self._block(visit, places[visit.task]), visit.entry):
                cleaning.add(visit.task)
                self.has_cleaned = True
            elif visit.entry.kind != "step":
                stuck.add(visit.task)
        if now > self._ends_at:
            return self._give_up(bool(cleaning) or any(where.is_guarded for where in places.values()))
        if journal.has_parked:  # as for a pause or a shutdown. The next run retraces to here, and is cancelled there.
            if not any(visit.is_live and visit.task in cleaning - stuck for visit in visits):
                journal.run.interrupt("release")
        elif not is_settling or now - self._progress_at > PATIENCE:
            self._cancel(parents, places, cleaning, stuck)
        return None

    def _cancel(
        self, parents: dict[Task, Task | None], places: dict[Task, Whereabouts], cleaning: set[Task], stuck: set[Task]
    ) -> None:
        """From the top down, as Python would. A task passes it on to those that it awaits, so some must be left out."""
        root, busy = self._root.task, {visit.task for visit in self._visits()}
        threads = self._threads(parents, places, busy)
        spared: set[Task] = set()
        for link in (*cleaning, *threads):
            task: Task | None = link
            while task and task not in spared:
                spared.add(task)
                task = parents.get(task)
        unfinished = {task for task, where in places.items() if task in busy or task in cleaning or where.is_guarded}
        # A framework that sees one of its tasks cancelled would cancel the one that is cleaning up.
        if not spared.isdisjoint(of_libraries := self._tasks_of_libraries()):
            spared, stuck = spared | of_libraries, stuck - of_libraries
        chosen = [
            task
            for task, parent in parents.items()
            if not (task in spared or task in self._cancelled or (task is not root and task.cancelling()))
            if task is root
            or (
                task in unfinished
                if parent is None
                else parent in threads or (parent in spared and parent not in cleaning)
            )
        ]
        # What the cancellation did not reach, or has been through before, still must not wait for ever.
        for task in chosen or stuck:
            if not self.has_cancelled:
                self.has_cancelled = True
                self._trail.leave()
            self._cancelled.add(task)
            task.cancel()
        if chosen or stuck:
            self._look_soon(_QUIET_TURNS)
        elif self._finished and not unfinished:
            if not self._finished.done():
                self._finished.set_result(None)
        elif not (unfinished or threads) and monotonic() > max(self._ends_at - GRACE, self._progress_at) + PATIENCE:
            self._journal.run.interrupt("stop")

    def _tasks_of_libraries(self) -> set[Task]:
        branches = self._root.scope.branches
        return {each.task for each in branches if each.task and each.creator and is_a_library(each.creator)}

    def _parents(self, visits: list[Visit]) -> dict[Task, Task | None]:
        """The handler's tasks, each with the nearest that it descends from. So is one for a blocking call."""
        root = None if self._journal.handler_ended else self._root.task
        scopes = {self._root.scope, *(visit.scope for visit in visits)}
        starts = {branch.task: branch.parent for scope in scopes for branch in scope.branches if branch.task}
        starts |= {visit.task: visit.branch for visit in visits if visit.task and visit.task not in starts}
        parents: dict[Task, Task | None] = {root: None} if root else {}
        for task, link in starts.items():
            if task is self._root.task or task.done():
                continue
            while link and not (link.task and link.task is not task and not link.task.done()):
                link = link.parent
            parents[task] = link.task if link and link.task is not self._root.task else root
        return parents

    def _in_blocks(self, places: dict[Task, Whereabouts], now: float) -> set[Task]:
        """The tasks that are in a clean-up, whether or not in a step of it."""
        found = {task: where.own_block for task, where in places.items()}
        of_libraries = self._tasks_of_libraries()
        for branch in self._root.scope.branches:
            if branch.task in found and branch.task not in of_libraries:
                found[branch.task] = max(found[branch.task], block_at_birth(branch))
        self._in_except = {task: self._in_except.get(task, now) for task in found if found[task] is Block.EXCEPT}
        since = {task: max(at, self._progress_at) for task, at in self._in_except.items()}
        return {
            task for task in found if found[task] is Block.FINALLY or now - since.get(task, -1e9) < _PAUSE_IN_EXCEPT
        }

    def _threads(
        self, parents: dict[Task, Task | None], places: dict[Task, Whereabouts], busy: set[Task | None]
    ) -> set[Task]:
        """The tasks that wait for a thread which may yet clean up. A thread is cancelled in its blocking calls."""
        calling = {parents.get(task) for task in busy if task}
        found = set()
        for task, where in places.items():
            if where.awaits_thread and (task in calling or task not in busy):
                self._held_threads.add(task)
            if where.awaits_thread and task in self._held_threads:
                is_fresh = monotonic() - self._progress_at < _THREAD_PATIENCE and self._journal.root is not None
                if task in calling or is_fresh or where.is_guarded or where.own_block:
                    found.add(task)
        return found

    def _give_up(self, has_clean_up_left: bool) -> None:
        if not has_clean_up_left:
            return self._journal.run.interrupt("stop")
        self.has_cleaned = True
        steps = sorted(str(visit.entry) for visit in self._visits() if visit.is_live)
        return self._journal.stop(
            Reject(
                f"The task was stopped, and the handler did not finish its clean-up within {GRACE:g} s. It was "
                f"{f'in {steps[0]}' if steps else 'at work outside any step'}. Replay to run the rest. What takes "
                "longer belongs in the handler of an undo= message."
            )
        )


def _cleans_up(block: Block, entry: Entry) -> bool:
    """A wait in an `except` block is the job going on in another way, as after a time-out."""
    is_work = entry.kind == "step" or (entry.kind, entry.subject) == ("sleep", RETRY)
    return block is Block.FINALLY or (block is Block.EXCEPT and is_work)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    found = [error] if error else []
    for each in found:
        yield each
        more = (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        found += [other for other in more if other is not None and not any(other is known for known in found)]


def _has_cancellation(causes: list[BaseException]) -> bool:
    return any(isinstance(each, asyncio.CancelledError) for each in causes)
