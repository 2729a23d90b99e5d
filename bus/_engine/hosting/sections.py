"""A section is a part of a hosted run that retraces on its own: one agent's handling of one message.

A later run either comes to a section from its top, or leaves it out whole. Its calls have no names of their own, and
are found by their places and their content.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from postbus._engine.context import Context
from postbus._engine.retrace import sites, stops
from postbus._engine.retrace.branches import Branch, Scope, current_branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.gate import PATIENCE
from postbus._engine.steps import Step
from postbus._engine.visit import Visit
from postbus._model.errors import AskFailed, Diverged
from postbus._model.plain_data import fingerprint
from postbus._model.rows import StepWrite

T = TypeVar("T")

_ANSWERED, _FAILED = '"answered"', '"failed"'
_ACTED_ON = '{"acted_on": true}'


class Call(NamedTuple):
    stem: str  # begins the name of its entry
    subject: str  # what is called
    digest: str  # of what it is called with
    site: str
    by_place: bool = False  # content with its gist in its place is the same call, even under the same code version


class Sections:
    """Those of one run."""

    def __init__(self, ctx: Context, replays: int) -> None:
        self._replays = replays
        self._ctx = ctx
        self._journal = ctx._run.journal
        self._record = self._journal.record
        self._counts: Counter[str] = Counter()
        self._by_content: dict[str | None, dict[tuple[object, ...], list[Entry]]] = {}

    @contextmanager
    def entered(self, name: str) -> Iterator[None]:
        """`name` is the same in every run, and that of no other section."""
        outer = self._ctx._branch()
        scope = Scope(outer.scope.owner, outer.scope.step, outer.scope.outer, section=name)
        branch = Branch(scope, name, ((name, ">"),))
        branch.parent, branch.task = outer, asyncio.current_task()
        token = current_branch.set(branch)
        try:
            yield
        finally:
            current_branch.reset(token)
            scope.has_ended = True
            self._by_content.pop(name, None)

    async def finish(self) -> None:
        """For a section whose handler has returned. Stops the run if it has left out a call that this code made."""
        branch = self._ctx._branch()
        deadline = monotonic() + PATIENCE
        while (owed := self._owed(branch.scope)) and branch.scope.forks and monotonic() < deadline:
            await asyncio.sleep(0.01)  # a task that nobody awaits may be on its way there
        if owed:
            async with Visit(self._journal, branch):
                raise stops.left_out(owed, "ended")
        await self.keep_errors()

    async def keep_errors(self) -> None:
        """Stores the errors that the section has met, as something is about to rest on them."""
        if (scope := self._ctx._branch().scope).unsaved:
            await self._journal.save(scope)

    def site(self, wording: str = "") -> str:
        """Of the call that the running code makes, with that prompt."""
        return sites.detailed(sites.call_site(), self._ctx._branch(), wording)

    def in_callers_place(self, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """A task that the caller waits for. Its calls count as the caller's own."""
        return asyncio.create_task(as_the_caller(asyncio.current_task(), current_branch.get(), work))

    async def step(self, call: Call, function: Callable[[str], Awaitable[Any]]) -> Any:
        """`function` gets the step's name, and returns plain JSON."""
        branch = await self._ctx._enter("step", in_step=True)
        new = self._new(branch, "step", call._replace(digest=fingerprint((call.digest,))))
        async with Visit(self._journal, branch) as visit:
            stored = await self._find(visit, new, call.by_place)
        if stored:
            stored.digest = new.digest  # or the step would refuse what was found by its place
        name = stored.name if stored else self._unused(call.stem)

        async def run(_: str):  # type: ignore[no-untyped-def]  # an annotation would choose the step's decoder
            return await function(name)

        run.__qualname__ = call.subject  # which the step stores as its subject
        await self._ctx._enter("step", in_step=True)  # the run may have ended during the search
        return await self._ctx._steps.run(branch, Step(name, run, (call.digest,), site=call.site))

    async def ask(
        self, call: Call, exchange: Callable[[str, str | None], Coroutine[Any, Any, T]], is_error: Callable[[T], bool]
    ) -> T:
        """`exchange` sends a request once for each text that it is given, and returns the reply. Every run awaits it.

        A replay makes a new request where the handler got an error, and began nothing durable after it. `exchange`
        then also gets the text of the request that failed.
        """
        journal, branch = self._journal, await self._ctx._enter("ask", in_step=True)
        entry = self._new(branch, "ask", call)
        async with Visit(journal, branch) as visit:
            has_outcome = False
            if stored := await self._find(visit, entry, call.by_place):
                has_outcome = await visit.retrace(entry := stored)
            else:
                await visit.prepare(entry)
                entry.name = self._unused(call.stem, f".{self._replays + 1}" if self._replays else "")
                visit.begin(entry)
            if not has_outcome:
                await self._heed_halt(visit)
                entry.status, entry.raised, visit.is_live = "waiting", None, True
                journal.send(entry.write(journal.claim, "waiting")).cancel()  # the request's own write follows it
            try:
                with journal.holding():
                    reply = await exchange(_identity(entry), self._failed_before(entry))
            except AskFailed:
                if visit.is_live:  # a halt withdraws the request
                    await self._heed_halt(visit)
                await self._hand_over(visit, has_failed=True)
                raise
            await self._hand_over(visit, has_failed=is_error(reply))
            return reply

    async def publish(self, call: Call) -> tuple[str, StepWrite | None]:
        """Gives a text that stands for the message in every run, and what to store if it goes out before the end."""
        journal, branch = self._journal, await self._ctx._enter("flush", in_step=True)
        new = self._new(branch, "flush", call)
        if self._record.unreached[new.within]:
            async with Visit(journal, branch) as visit:
                if stored := await self._find(visit, new, call.by_place):
                    self._record.mark(stored)
                    return _identity(stored), None
                for stored in self._record.any_of_kind_here(branch, "flush"):
                    if self._record.is_strict(stored):
                        raise stops.other_path(stored, new)
        if journal.halt:  # nothing that it publishes commits, so in a clean-up that is refused
            async with Visit(journal, branch) as visit:
                visit.entry = new
                if journal.halt.is_a_clean_up(visit):
                    await journal.halt.admit(visit, new)
        new.name, new.status = self._unused(call.stem), "done"
        self._record.place(branch, new)
        await self.keep_errors()
        return _identity(new), new.write(journal.claim, "done")

    async def _heed_halt(self, visit: Visit) -> None:
        if halt := self._journal.halt:
            await halt.admit(visit, visit.entry)

    async def _hand_over(self, visit: Visit, *, has_failed: bool) -> None:
        entry, claim = visit.entry, self._journal.claim
        if visit.is_live:
            entry.status, entry.result, entry.seen = "done", _FAILED if has_failed else _ANSWERED, visit.number()
            self._journal.note(entry.write(claim, "done", result=entry.result, seen=entry.seen))
            await visit.hand_over()
        if has_failed and entry.raised is None:
            visit.scope.unsaved += ((entry, entry.write(claim, "done", seen=entry.seen, raised=_ACTED_ON), None),)

    def _new(self, branch: Branch, kind: str, call: Call) -> Entry:
        if (step := branch.scope.step) and step.status is None:
            # What is stored within a step is found again only if the step is, so it needs its entry before it ends.
            step.status = "abandoned"
            self._journal.note(step.write(self._journal.claim, "abandoned"))
        return Entry("", kind, call.subject, call.digest, call.site, within=branch.scope.name)

    async def _find(self, visit: Visit, new: Entry, by_place: bool) -> Entry | None:
        """The stored call with that content, or else the one in its place. Raises Diverged."""
        if not self._record.unreached[new.within]:
            return None
        same = self._stored(new.within).get((new.kind, new.subject, new.digest), [])
        if stored := next((each for each in self._here(visit.branch, new) if each in same), None):
            return stored
        await visit.settled()
        if stored := next((each for each in same if not each.is_reached), None):
            return stored
        self._record.same_anywhere(new)  # raises if its outcome has gone to another call
        stored = next(self._here(visit.branch, new), None)
        if stored and self._record.is_strict(stored):
            if not (by_place and sites.have_same_gist(stored.site, new.site)):
                raise _other_content(stored)
        elif not (stored and stored.excused):
            stored = self._edited(visit.branch, new)
        return stored if by_place or stored is None else self._record.lend(stored)

    def _edited(self, branch: Branch, new: Entry) -> Entry | None:
        """The call of earlier code that this one is an edit of."""
        nearest = next((each for each in self._here(branch, new) if not sites.are_apart(each.site, new.site)), None)
        others = (
            each
            for each in (() if any(branch.widths()) else self._record.within(new.within))
            if (each.kind, each.subject) == (new.kind, new.subject) and each.version != self._record.version
            if not (each.is_reached or branch.has_passed(each))
        )
        stored, is_sure = sites.closest(new.site, nearest, others)
        if stored and not is_sure:
            raise stops.unsure(stored)
        return stored

    def _here(self, branch: Branch, new: Entry) -> Iterator[Entry]:
        return (each for each in self._record.any_of_kind_here(branch, new.kind) if each.subject == new.subject)

    def _stored(self, within: str | None) -> dict[tuple[object, ...], list[Entry]]:
        if within not in self._by_content:
            index = self._by_content[within] = defaultdict(list)
            for entry in self._record.within(within):
                if not entry.is_reached and self._is_asked_anew(entry):
                    self._record.mark(entry)
                index[entry.kind, entry.subject, entry.digest].append(entry)
        return self._by_content[within]

    def _is_asked_anew(self, entry: Entry) -> bool:
        return self._replays > 0 and entry.kind == "ask" and entry.result == _FAILED and entry.raised is None

    def _failed_before(self, entry: Entry) -> str | None:
        alike = (
            each
            for each in (reversed(self._record.within(entry.within)) if self._replays else ())
            if each is not entry and self._is_asked_anew(each)
            if (each.subject, each.digest, each.place) == (entry.subject, entry.digest, entry.place)
        )
        return next(map(_identity, alike), None)

    def _owed(self, scope: Scope) -> Entry | None:
        for entry in self._record.within(scope.name):
            is_due = not entry.is_reached and self._record.is_strict(entry) and not self._is_asked_anew(entry)
            if is_due and (entry.is_binding or (entry.kind == "flush" and not entry.is_forgone)):
                return entry
        return None

    def _unused(self, stem: str, suffix: str = "") -> str:
        while True:
            self._counts[stem] += 1
            if (name := f"{stem}#{self._counts[stem]}{suffix}") not in self._record.by_name:
                return name


async def as_the_caller(caller: asyncio.Task[Any] | None, branch: Branch | None, work: Callable[[], Awaitable[T]]) -> T:
    """retrace/whereabouts.py reads `caller` from its frame."""
    current_branch.set(branch)
    return await work()


def _identity(entry: Entry) -> str:
    """A replay from a step frees names. A message with other content must not pass for the old one of its name."""
    return f"{entry.name} {entry.subject} {entry.digest}"


def _other_content(stored: Entry) -> Diverged:
    return Diverged(
        f"The last run stored {stored}, and this run has a call with other content in its place. Whatever varies "
        "between runs, such as a new id or the time, belongs in a call that is stored, such as a tool's. "
        "To go on with the stored call, replay with --keep-steps. "
        f"To make the new one, replay with --from-step {stored.name!r}."
    )
