"""Which of a halted handler's calls belong to a clean-up, and how that has gone."""

import asyncio
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

from postbus._engine.journal import Journal
from postbus._engine.retrace.blocks import Block, block_of, fallback_of
from postbus._engine.retrace.branches import Scope
from postbus._engine.retrace.entries import RETRY, Entry
from postbus._engine.retrace.whereabouts import Whereabouts, block_at_birth, spots_at_birth
from postbus._engine.visit import Visit
from postbus._model.errors import Reject

Task: TypeAlias = asyncio.Task[Any]

CUT_SHORT = "The task was stopped, which cut short the `except`"  # a replay looks for these words


class CleanUps:
    has_begun = False  # a step of a clean-up has begun, or was under way

    def __init__(self, journal: Journal, finishes_fallbacks: bool) -> None:
        """A fallback may be giving something back, which only a person can tell. A replay says that it is."""
        self.cut_fallbacks: dict[str, str] = {}  # each with the call at which the halt cut it short
        self.cut_rents: list[Entry] = []  # steps that were cancelled just before the `try` of a clean-up
        self.cancelled: set[Task] = set()  # by the halt
        self.errors: list[BaseException] = []  # of the clean-up's steps and calls
        self._journal = journal
        self._finishes_fallbacks = finishes_fallbacks
        self._blocks: dict[Visit, Block] = {}
        self._fallbacks: dict[Visit, str] = {}
        self._cleaners: set[Task] = set()  # tasks that were started before their clean-up, so nobody may await it

    def include(self, visit: Visit, entry: Entry, where: Whereabouts | None = None) -> bool:
        """A wait in an `except` block is the job going on in another way, as after a time-out."""
        block = self.block(visit, where)
        is_work = entry.kind == "step" or (entry.kind, entry.subject) == ("sleep", RETRY)
        return block is Block.FINALLY or (block is Block.EXCEPT and is_work)

    def forget(self, visit: Visit) -> None:
        self._blocks.pop(visit, None)
        self._fallbacks.pop(visit, None)

    def is_in_a_fallback(self, visit: Visit) -> bool:
        return not self.block(visit) and visit in self._fallbacks

    def note_cancelled(self, visit: Visit, call: str) -> None:
        if self.cancelled and (fallback := self._fallbacks.get(visit)):
            self.cut_fallbacks.setdefault(fallback, call)

    def cut_short(self) -> Reject | None:
        """Why a person must look at what the halt has left out, if so."""
        texts = [
            f"The task was stopped, and {step} was cancelled as it did not end in time. It may have had its effect, "
            "and the handler had yet to enter the `try` that cleans up after it. See what it did, and put that right."
            for step in self.cut_rents[:1]
        ]
        if self.cut_fallbacks:
            cuts = ", and ".join(f"{block} at {call}" for block, call in list(self.cut_fallbacks.items())[:5])
            texts.append(
                f"The task was stopped, which cut short {cuts}. If that block gives something back, replay to run "
                "the rest of its steps. If it goes on with the job in another way, discard this. A block that ends "
                "with `raise` is a clean-up, and is not cut short."
            )
        return Reject("\n".join(texts)) if texts else None

    def failure(self, result: object) -> BaseException | None:
        """The error with which the clean-up failed, if it did."""
        # Asking a task for its exception would silence asyncio's warning that nobody did.
        for error in (result, *(getattr(task, "_exception", None) for task in self._cleaners)):
            if isinstance(error, BaseException):
                causes = list(_causes(error))
                if own := next((each for each in causes if each in self.errors), None):
                    return own if isinstance(error, asyncio.CancelledError) else error
                if self.cancelled and isinstance(error, Exception) and _has_cancellation(causes):
                    return error
        return None

    def block(self, visit: Visit, where: Whereabouts | None = None) -> Block:
        if (block := self._blocks.get(visit)) is None:
            assert visit.task
            where = where or Whereabouts(visit.task)
            spots = where.spots_around(visit)
            block, fallback = block_of(spots), fallback_of([*spots_at_birth(visit.branch), *spots])
            if visit.task is asyncio.current_task() and not visit.is_live:
                if where.handles_cancellation and self.cancelled:
                    block = Block.FINALLY
                elif block is not Block.FINALLY and visit.task in self.cancelled:
                    # One that has swallowed the cancellation and then catches some other error is not cleaning up.
                    follows_it = _has_cancellation(list(_causes(sys.exception())))
                    block, fallback = (block, fallback) if follows_it else (Block.NONE, None)
            elif block and where.handles_cancellation:
                block = Block.FINALLY
            outer = self._visit_around(visit.scope)
            block = max(block, block_at_birth(visit.branch), self.block(outer) if outer else Block.NONE)
            if fallback and not block:
                if self._finishes_fallbacks:
                    block = Block.EXCEPT
                else:
                    self._fallbacks[visit] = fallback
            self._blocks[visit] = block
        return block

    def _visit_around(self, scope: Scope) -> Visit | None:
        if scope.step is None:
            return None
        steps = (visit for visit in self.visits() if visit.scope is scope.outer and visit.is_live)
        return next((visit for visit in steps if visit.entry.name == scope.step.name), None)

    def visits(self) -> list[Visit]:
        return [visit for visit in self._journal.visits if isinstance(visit, Visit)]

    def note(self, visit: Visit) -> None:
        self.has_begun = True
        if visit.task and visit.task is visit.branch.task and not block_at_birth(visit.branch):
            self._cleaners.add(visit.task)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    found = [error] if error else []
    for each in found:
        yield each
        more = (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        found += [other for other in more if other is not None and not any(other is known for known in found)]


def _has_cancellation(causes: list[BaseException]) -> bool:
    return any(isinstance(each, asyncio.CancelledError) for each in causes)
