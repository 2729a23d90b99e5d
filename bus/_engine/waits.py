"""Waits: an ask, a join, a sleep or a signal, from finding its entry to handing over its outcome."""

from collections.abc import Callable
from time import monotonic

from postbus._engine.journal import Journal
from postbus._engine.names import Names
from postbus._engine.resolving import Misfit, Resolver
from postbus._engine.retrace import stops
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.gate import PATIENCE
from postbus._engine.retrace.questions import stored_question
from postbus._engine.visit import Visit
from postbus._model.errors import Reject
from postbus._model.rows import MessageRow, Question

_BRANCH_POLL = 0.01


class WaitTimedOut(TimeoutError):
    """The stored time-out of `ask`, `result` or `wait_for`."""


class Waits:
    def __init__(self, journal: Journal, names: Names) -> None:
        self._journal = journal
        self._names = names

    async def wait(
        self,
        branch: Branch,
        new: Entry,
        *,
        old_stem: Callable[[], str] | None = None,
        refusal: str | None = None,
        awaits: str | None = None,
        timeout: float | None = None,
        request: MessageRow | None = None,
        is_old_request: Callable[[Entry], bool] | None = None,
        error: str | None = None,
        question: Question | None = None,
        misfit: Misfit | None = None,
        members: str | None = None,
    ) -> Entry:
        """Returns the entry with its outcome, unless the handler is suspended first.

        A wait with no name has an `old_stem`. `refusal` is why it may not begin, which does not bind a stored one.
        A signal for which `misfit` gives a reason is set aside.
        """
        journal = self._journal
        new.within = branch.scope.name
        async with Visit(journal, branch) as visit:
            if step := branch.scope.once_step:
                await visit.stop(
                    Reject(
                        f"Step {step!r} is unsafe to repeat, and a step that waits runs again from its top. Wait "
                        "before the step, or drop its once=True and put the effect in a once step inside it."
                    )
                )
            may_be_stored = journal.record.by_name or not old_stem
            stored = await self._find(visit, new, old_stem, is_old_request) if may_be_stored else None
            messages = None
            if stored is None:
                if journal.halt:
                    await journal.halt.admit(visit, new)
                elif refusal:
                    raise Reject(refusal)
                await visit.prepare(new)
                messages = await journal.run.intercepted([request]) if request else None
                new.name = new.name or self._names.unused(f"{new.kind}:{new.subject}" if new.subject else new.kind)
                visit.begin(new)
            elif await visit.retrace(stored):
                return stored
            entry = visit.entry
            write = entry.write(
                journal.claim,
                "waiting",
                awaits=awaits,
                timeout=timeout,
                messages=messages,
                error=error,
                question=question,
            )._replace(members=members)
            entry.status, entry.raised, visit.is_live = "waiting", None, True
            if question and not entry.digest:  # new code has given it a prompt
                write = write._replace(digest=new.digest)
            state = await Resolver(visit, misfit).until_resolved(write)
            await visit.hand_over()
            entry.end_with(state)
            return entry

    async def _find(
        self,
        visit: Visit,
        new: Entry,
        old_stem: Callable[[], str] | None,
        is_old_request: Callable[[Entry], bool] | None,
    ) -> Entry | None:
        record, branch = self._journal.record, visit.branch
        if old_stem is None:
            self._names.take(new.name, new.within)
            stored = record.named(new)
            if stored and stored.subject != new.subject and record.is_strict(stored):
                raise stops.other_request(stored)
            return stored or record.same_unnamed(branch, new)
        if record.has_old_entries and (stored := record.old(self._names.by_order(old_stem()))):
            return stored
        if not (record.unreached[new.within] or record.unreached[None]) and new.kind != "ask":
            return None
        if new.kind == "join":  # known by its tasks, and so never given the results of others
            return record.same_here(branch, new) or record.same_anywhere(new) or record.same_outside(new)
        if new.kind == "signal" and new.digest:
            if stored := record.same_here(branch, new):
                return stored
            await visit.settled()
            return stored_question(record, branch, new)
        if new.kind != "ask":
            if stored := record.any_here(branch, new):
                return stored
            await visit.settled()
            return record.same_moved(branch, new) or record.same_outside(new)
        if stored := record.same_here(branch, new) or record.same_anywhere(new) or record.same_outside(new):
            return stored
        if record.has_old_entries and is_old_request and (stored := record.old_alike(new, is_old_request)):
            return stored
        if record.unreached[new.within]:
            await visit.settled()
            stored = record.stand_in(branch, new)
            # The places of revision 0002's entries say nothing of branches.
            if stored and record.may_stand_in(stored, new) and not (stored.version is None and visit.gate):
                return record.lend(stored)
        patient_until = monotonic() + PATIENCE
        while visit.gate and record.old_rival(branch, new) and monotonic() < patient_until:
            await visit.pause(_BRANCH_POLL)
        return None
