"""A task's halt as its handler meets it: only the steps of a clean-up begin. cancelling.py ends all else."""

import asyncio
import logging
import sys
from typing import Any

from postbus._engine import cancelling
from postbus._engine.clean_ups import CleanUps
from postbus._engine.journal import Journal
from postbus._engine.retrace import blocks, sites
from postbus._engine.retrace.blocks import Block
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.trail import Trail, strayed_from
from postbus._engine.visit import Visit
from postbus._model.errors import Reject

log = logging.getLogger("postbus")

_INSTEAD = "Pass undo= to the step that it makes up for, or handle TaskCancelled and TaskTimedOut."


class Halt:
    def __init__(self, journal: Journal, root: Branch, subject: str, finishes_fallbacks: bool) -> None:
        self._subject = subject
        self._journal = journal
        self._trail = Trail(journal.record)
        self._clean_ups = CleanUps(journal, finishes_fallbacks)
        self._canceller = cancelling.Canceller(journal, root, self._trail, self._clean_ups)

    @property
    def is_due(self) -> bool:
        return self._canceller.is_due

    @property
    def has_cancelled(self) -> bool:
        return bool(self._clean_ups.cancelled)

    @property
    def has_cut_short(self) -> bool:
        return self._clean_ups.cut_short() is not None

    # What steps, waits and the context ask.

    async def admit(self, visit: Visit, entry: Entry) -> None:
        """Returns if the step or wait may go on. If not, it is cancelled once the other branches have caught up."""
        if self._clean_ups.include(visit, entry):
            self._clean_ups.note(visit)
            if entry.kind == "flush":  # of a framework's handler
                raise self._refusal("a message to publish, and a stopped task publishes none", "Call a tool instead.")
            if entry.kind not in ("step", "sleep"):
                raise self._refusal(f"{entry}, and a stopped task waits for nobody")
            if self.has_cancelled and entry.status is None:
                entry.site = sites.after_a_halt(entry.site)
        elif self.is_due or not self._trail.leads_through(entry):
            await self._cancel_here(visit)

    async def _cancel_here(self, visit: Visit) -> None:
        if self._clean_ups.is_in_a_fallback(visit):  # a replay gets there only by the error that led to it
            await self._journal.save(visit.scope, visit.branch)
        await self._canceller.cancel_here(visit)

    def check_sleep(self, visit: Visit, remaining: float) -> None:
        if remaining > self._canceller.time_left:
            raise self._refusal(f"{visit.entry} with {remaining:,.0f} s to go, and has {cancelling.GRACE:g} s in all")

    async def admit_undo(self, visit: Visit) -> None:
        """For a step whose undo message comes too late to be stored."""
        if self._clean_ups.block(visit) is Block.FINALLY:
            self._clean_ups.note(visit)
            raise self._refusal(f"{visit.entry}, whose undo= can no longer be stored", "Drop its undo=.")
        if self._clean_ups.block(visit) or self.is_due or not self._trail.leads_through(visit.entry):
            await self._canceller.cancel_here(visit)

    async def skip_flush(self, visit: Visit) -> None:
        """In a clean-up it returns, so that the steps after it run."""
        if not self._clean_ups.block(visit):
            try:
                await self._cancel_here(visit)
            except asyncio.CancelledError:
                self._clean_ups.note_cancelled(visit, "a flush")
                raise

    def warn_of(self, method: str) -> None:
        """For a call whose effect would commit with the handler. It may come from any thread."""
        is_in_block = blocks.block_of(blocks.spots(sys._getframe()))
        if self.has_cancelled or (is_in_block and self._trail.is_at_last):
            log.warning(
                "%s called ctx.%s after its task was stopped, to no effect. %s", self._subject, method, _INSTEAD
            )

    def is_a_clean_up(self, visit: Visit) -> bool:
        return self._clean_ups.include(visit, visit.entry)

    def note_error(self, visit: Visit, error: BaseException) -> None:
        if self._clean_ups.block(visit):
            self._clean_ups.note(visit)
        if self._clean_ups.block(visit) or self._clean_ups.is_in_a_fallback(visit):
            self._clean_ups.errors.append(error)

    def note_cancelled(self, visit: Visit, step: str) -> None:
        self._clean_ups.note_cancelled(visit, step)

    def note_leaving(self, visit: Any) -> None:
        self._clean_ups.forget(visit)
        self._canceller.note_leaving(visit)

    # What the run asks.

    async def finish(self) -> None:
        await self._canceller.finish()

    def failure(self, result: object, cause: BaseException | None) -> BaseException | None:
        """Why a clean-up failed or was left out, if so. `cause` is the error for which the run was interrupted."""
        has_begun, may_clean_up = self._clean_ups.has_begun, self._journal.record.may_clean_up
        if cause:
            return cause if self.has_cancelled or has_begun or may_clean_up else None
        if error := self._clean_ups.failure(result) or self._clean_ups.cut_short():
            return error
        missed = self._canceller.missed if self.has_cancelled else self._canceller.missed_now()
        if missed and not has_begun and may_clean_up:
            return result if isinstance(result, Exception) else strayed_from(missed[0])
        return None

    def close(self) -> None:
        self._canceller.close()

    def _refusal(self, what: str, remedy: str = _INSTEAD) -> Reject:
        error = Reject(f"The task was stopped, and its clean-up came to {what}. {remedy}")
        self._clean_ups.errors.append(error)
        return error
