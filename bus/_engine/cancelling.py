"""Cancels the tasks of a halted handler.

The cancellation is due once the stored entries are retraced, and waits for the steps that a clean-up could overtake.
It spares the tasks that are in the middle of a clean-up, and reaches each of those when it comes out.
"""

import asyncio
import logging
from time import monotonic
from typing import NoReturn

from postbus._engine.clean_ups import CleanUps, Task
from postbus._engine.journal import Journal
from postbus._engine.left_threads import STILL_RUNNING
from postbus._engine.retrace.blocks import Block, fallback_of, leads_into_clean_up
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.gate import PATIENCE
from postbus._engine.retrace.trail import Trail, strayed_from
from postbus._engine.retrace.whereabouts import Whereabouts, block_at_birth
from postbus._engine.visit import Visit
from postbus._model.errors import Reject
from postbus._model.libraries import is_a_library

log = logging.getLogger("postbus")

GRACE = 30.0  # for a step in a thread or just before a `try`, and then for the clean-up, in each run
LEEWAY = 5.0  # for an async step with an effect, or in a fallback. Cancelling a request does not stop its server.
_PAUSE_IN_EXCEPT = 2.0  # an `except` block may be on its way to a step, or be resting before another try
_THREAD_PATIENCE = 1.0  # for a thread to get from a step's result into the `try` after it
_QUIET_TURNS = 4  # of the event loop, in which an outcome finds its way up through gather and the like
_POLL = 0.05


class Canceller:
    is_due = False

    def __init__(self, journal: Journal, root: Branch, trail: Trail, clean_ups: CleanUps) -> None:
        self.missed: list[Entry] = []  # the stored entries that the handler had not come to when it was cancelled
        self._journal = journal
        self._root = root
        self._trail = trail
        self._clean_ups = clean_ups
        self._loop = asyncio.get_running_loop()
        self._refused: set[Visit] = set()
        self._held_threads: set[Task] = set()  # the tasks that wait for a thread that makes blocking calls
        self._in_except: dict[Task, float] = {}  # since when
        self._progress_at = journal.progress_at
        self._due_at = self._ends_at = float("inf")
        self._finished: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._is_ticking = False
        self._turns_left = 0
        self._size = 0
        self._look_soon(_QUIET_TURNS)

    @property
    def time_left(self) -> float:
        return min(GRACE, self._ends_at - monotonic())

    def note_leaving(self, visit: Visit) -> None:
        self._progress_at = monotonic()
        self._look_soon(_QUIET_TURNS if visit.gate else 0)

    async def finish(self) -> None:
        """After the handler has ended. Its other tasks get to clean up too."""
        self._finished = self._loop.create_future()
        self._look_soon(_QUIET_TURNS)
        await self._finished

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def cancel_here(self, visit: Visit) -> NoReturn:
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
            self.is_due, self._due_at = True, monotonic()
            self._ends_at = self._due_at + GRACE
        if self.is_due:
            self._sweep()

    def _has_caught_up(self) -> bool:
        """New code may never come to some of the stored entries."""
        if self._trail.has_ended() or self._journal.has_parked or self._journal.handler_ended:
            return True
        waited = monotonic() - self._progress_at
        if not self._root.scope.forks and (self._trail.is_at_last or any(v.is_alone for v in self._refused)):
            return True
        visits = self._clean_ups.visits()
        is_at_work = any(visit.is_live and not self._trail.leads_through(visit.entry) for visit in visits)
        return waited > (PATIENCE if self._refused or is_at_work else GRACE)

    def _sweep(self) -> None:
        journal, clean_ups, now, visits = self._journal, self._clean_ups, monotonic(), self._clean_ups.visits()
        parents = self._parents(visits)
        places = {task: Whereabouts(task) for task in parents}
        cleaning, stuck, is_settling = self._in_blocks(places, now), set[Task](), False
        in_flight: list[Visit] = []
        for visit in visits:
            if visit.task not in places:
                continue
            if visit in self._refused:
                stuck.add(visit.task)
            elif not visit.is_live or (visit.entry.kind, visit.entry.status) == ("step", "done"):
                is_settling = True  # an outcome that is on its way to the handler gets there first
                if clean_ups.block(visit, places[visit.task]):
                    cleaning.add(visit.task)
                elif visit.is_storing:
                    in_flight.append(visit)
            elif clean_ups.include(visit, visit.entry, places[visit.task]):
                cleaning.add(visit.task)
                clean_ups.has_begun = True
            elif visit.entry.kind != "step":
                stuck.add(visit.task)
            elif visit.is_calling:
                in_flight.append(visit)
        if self._waits_for(in_flight, places, parents) or any(visit.awaits_threads for visit in visits):
            self._progress_at, self._ends_at = now, now + GRACE
        elif now > self._ends_at:
            self._give_up(bool(cleaning) or any(where.is_guarded for where in places.values()))
        elif journal.has_parked:  # as for a pause or a shutdown. The next run retraces to here, and is cancelled there.
            if not any(visit.is_live and visit.task in cleaning - stuck for visit in visits):
                journal.run.interrupt("release")
        elif not is_settling or now - max(self._ends_at - GRACE, self._progress_at) > PATIENCE:
            self._cancel(parents, places, cleaning, stuck)

    def _waits_for(self, steps: list[Visit], places: dict[Task, Whereabouts], parents: dict[Task, Task | None]) -> bool:
        """Whether a clean-up could overtake one of those steps. Any task that is cancelled may set one going."""
        waited, visits = monotonic() - self._due_at, self._clean_ups.visits()
        for step in steps:
            assert step.task
            # One that is in a step or wait of its own is cancelled there.
            if any(each.scope.step is step.entry and each.scope.outer is step.scope for each in visits):
                continue
            if step.is_storing or (waited < LEEWAY and (step.has_effect or self._clean_ups.is_in_a_fallback(step))):
                return True
            if places[step.task].cannot_be_stopped:
                if waited > GRACE:
                    self._leave_thread(step, step.has_effect or any(where.is_guarded for where in places.values()))
                return True
            if not step.has_undo and _is_a_rent(step, places, parents):
                if waited <= GRACE:
                    return True
                if step.entry not in self._clean_ups.cut_rents:
                    self._clean_ups.cut_rents.append(step.entry)
        return False

    def _leave_thread(self, step: Visit, is_owed_more: bool) -> None:
        text = f"The task was stopped, and {step.entry} {STILL_RUNNING} {GRACE:g} s later."
        if is_owed_more:
            self._clean_ups.has_begun = True
            remedy = "Once it has ended, see what it did, and replay to run any clean-up."
            self._journal.stop(Reject(f"{text} {remedy}"))
        else:
            log.warning("%s It runs on, and its result is not stored.", text)
            self._journal.run.interrupt("stop")

    def _leave_trail(self) -> bool:
        """Returns False for a handler that has strayed, and so may not be in the `try` that it was in."""
        self.missed = self.missed_now()
        effect = next((each for each in self.missed if each.has_had_effect), None)
        if effect and self._journal.record.may_clean_up:
            self._journal.stop(strayed_from(effect))
            return False
        self._trail.leave()
        return True

    def missed_now(self) -> list[Entry]:
        return [] if self._trail.is_at_last and not self._root.scope.forks else self._trail.missed()

    def _cancel(
        self, parents: dict[Task, Task | None], places: dict[Task, Whereabouts], cleaning: set[Task], stuck: set[Task]
    ) -> None:
        """From the top down, as Python would. A task passes it on to those that it awaits, so some must be left out."""
        root, busy = self._root.task, {visit.task for visit in self._clean_ups.visits()}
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
            if not (task in spared or task in self._clean_ups.cancelled or (task is not root and task.cancelling()))
            if task is root
            or (
                task in unfinished
                if parent is None
                else parent in threads or (parent in spared and parent not in cleaning)
            )
        ]
        # What the cancellation did not reach, or has been through before, still must not wait for ever.
        for task in chosen or stuck:
            if not self._clean_ups.cancelled and not self._leave_trail():
                return
            self._clean_ups.cancelled.add(task)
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
        for task in places.keys() - {visit.task for visit in self._clean_ups.visits()}:
            if not found[task] and fallback_of(places[task].spots):
                found[task] = Block.EXCEPT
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
        self._clean_ups.has_begun = True
        steps = sorted(str(visit.entry) for visit in self._clean_ups.visits() if visit.is_live)
        return self._journal.stop(
            Reject(
                f"The task was stopped, and the handler did not finish its clean-up within {GRACE:g} s. It was "
                f"{f'in {steps[0]}' if steps else 'at work outside any step'}. Replay to run the rest. What takes "
                "longer belongs in the handler of an undo= message."
            )
        )


def _is_a_rent(step: Visit, places: dict[Task, Whereabouts], parents: dict[Task, Task | None]) -> bool:
    """Whether it comes just before the `try` of a clean-up, which a cancellation in it would miss."""
    task, found = step.task, None
    while task and found is None:
        found = leads_into_clean_up(places[task].spots_around(step) if task is step.task else places[task].spots)
        task = parents.get(task)
    return bool(found)
