"""The asyncio tasks of a handler, each with a path and a place that are the same in every run."""

import asyncio
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from postbus._engine.retrace import blocks
from postbus._engine.retrace.entries import Entry, Place
from postbus._engine.retrace.labels import Labels

if TYPE_CHECKING:
    from postbus._engine.retrace.gate import Gate
    from postbus._model.rows import StepWrite

Unsaved: TypeAlias = "tuple[tuple[Entry, StepWrite, BaseException | None], ...]"


class Scope:
    """The code of one handler, or of one step's function. Every handler and step makes one, so it starts out bare."""

    gate: "Gate | None" = None
    run: Any = None  # in the handler's own scope, what has its journal
    forks = 0  # its tasks that are alive, beside the first
    has_forked = False
    parked = 0  # the waits that are outstanding in it, or in the steps inside it
    errors = saved = 0  # how many errors and cancellations it has met, and stored
    has_ended = False
    is_superseded = False  # by another attempt of its step
    # The errors and cancellations that it has met since it last began something durable.
    unsaved: Unsaved = ()

    def __init__(
        self, owner: object, step: Entry | None = None, outer: "Scope | None" = None, *, section: str | None = None
    ) -> None:
        self.owner = owner  # what the scopes of one run share
        self.step = step
        self.outer = outer
        self.name = step.name if step and not section else section  # for a section, see hosting/sections.py

    @property
    def once_step(self) -> str | None:
        """The step around it that is unsafe to repeat, if there is one."""
        if self.step is None or self.outer is None:
            return None
        return self.step.name if self.step.once else self.outer.once_step

    def stir(self) -> None:
        """Keeps its gate shut, and those around it, while a cancellation finds its way out."""
        if self.gate:
            self.gate.stir()
        if self.outer:
            self.outer.stir()

    def is_within(self, other: "Scope") -> bool:
        return self is other or (self.outer is not None and self.outer.is_within(other))

    @cached_property
    def branches(self) -> "set[Branch]":
        """Those that `forks` counts."""
        return set()

    @property
    def is_alone(self) -> bool:
        """Whether no other code of the handler can run meanwhile."""
        return not self.forks and (self.outer is None or self.outer.is_alone)

    @cached_property
    def unplaced(self) -> "Branch":
        """For calls that cannot be traced to a task of this scope, as from a pool of threads."""
        return Branch(self, "?", ())


class Branch:
    """One task of a scope. `places` has where it stands now, then where it stood before entries that new code added."""

    parent: "Branch | None" = None
    task: "asyncio.Task[Any] | None" = None
    creator: dict[str, Any] | None = None  # the globals of the code that created its task
    born_at: "Sequence[blocks.Spot]" = ()  # the calls that led to that
    born_cancelled = False  # they were handling a cancellation
    knows = 0  # how many errors its scope had met by then
    _cancels = 0  # of its task, when last counted
    _cancelled_after = 0  # how many errors its scope had met when that count last rose
    has_returned = False
    is_busy = False  # with a step or a wait
    generator: random.Random | None = None  # once the handler has seeded one
    _brood: "list[Branch] | None" = None  # it and its like, which were started while the one before still ran
    # By code version, the position of the latest stored entry that it has come to.
    progress: tuple[tuple[str | None, int], ...] = ()

    def __init__(self, scope: Scope, path: str, places: tuple[Place, ...]) -> None:
        self.scope = scope
        self.path = path
        self.places = places

    @cached_property
    def counts(self) -> Counter[object]:
        return Counter()

    @cached_property
    def labels(self) -> Labels:
        return Labels()

    @cached_property
    def generators(self) -> dict[str, random.Random]:
        """By the site that draws from each."""
        return {}

    @cached_property
    def _broods(self) -> "dict[str, list[Branch]]":
        """The latest of its children, by their label."""
        return {}

    @cached_property
    def alarms(self) -> set[Any]:
        """Its in-memory timers that have yet to fire: see alarms.py."""
        return set()

    def lineage(self) -> "Iterator[Branch]":
        """It, then those that it descends from."""
        link: Branch | None = self
        while link:
            yield link
            link = link.parent

    @property
    def run(self) -> Any:
        *_, root = self.lineage()
        return root.scope.run

    def widths(self) -> Iterator[int]:
        """The size of each fan-out that it is in, from the inside out."""
        if self._brood and self.parent:
            if len(self._brood) > 1:
                yield len(self._brood)
            yield from self.parent.widths()

    def count(self, what: object) -> int:
        self.counts[what] += 1
        return self.counts[what]

    def has_passed(self, entry: Entry) -> bool:
        if entry.is_passed:
            return True
        if self.places and entry.place == self.places[0]:  # a caught error is stored after a ctx.now() that follows it
            return False
        return any(version == entry.version and position > entry.position for version, position in self.progress)

    def fork(self, label: str) -> "Branch":
        places = tuple((after, f"{way}/{label}#{self.count((after, way, label))}") for after, way in self.places)
        child = Branch(self.scope, f"{self.path}/{label}#{self.count(label)}", places)
        child.parent, child.progress, child.knows = self, self.progress, self.scope.errors
        brood = self._broods.get(label)
        child._brood = self._broods[label] = brood if brood and brood[-1].task else []
        child._brood.append(child)
        self.scope.forks += 1
        self.scope.has_forked = True
        self.scope.branches.add(child)
        return child

    def meet(self, entry: Entry) -> None:
        """Notes that it gets the entry's error or cancellation."""
        self.scope.errors += 1
        entry.met_by = self, self.scope.errors

    def may_know_of(self, entry: Entry) -> bool:
        """A branch that merely runs beside an error does not depend on it. The error may yet end the handler."""
        if entry.met_by is None or not self.places:
            return True
        (other, number), ours = entry.met_by, self
        while ours.errors_before_cancel() < number <= ours.knows and ours.parent:
            ours = ours.parent
        if ours.errors_before_cancel() >= number:
            return True
        while other and other.scope is self.scope:
            if other is ours or other.has_returned or not other.places:
                return True
            other = other.parent
        return False

    def errors_before_cancel(self) -> int:
        """How many errors may have led to its cancellation, as in a TaskGroup. Its clean-up depends on those."""
        cancels = self.task.cancelling() if self.task else 0
        if cancels > self._cancels:
            self._cancelled_after = self.scope.errors
        self._cancels = cancels
        return self._cancelled_after

    def blame_timer(self, task: "asyncio.Task[Any]") -> None:
        """A timer alone has cancelled that task, and so the tasks that it awaits. No error led to that."""
        if self.task and task in (self.task, self.parent and self.parent.task):
            self._cancels = self.task.cancelling()
        if self.parent:
            self.parent.blame_timer(task)

    def cancelled_around(self) -> "Iterator[Branch]":
        """The callers of the steps around it that an unstored error may have cancelled."""
        inner = self
        while outer := inner.parent:
            if outer.scope is not inner.scope:
                numbers = (entry.met_by[1] for entry, _, error in outer.scope.unsaved if error and entry.met_by)
                if any(number <= outer.errors_before_cancel() for number in numbers):
                    yield outer
            inner = outer

    def let_go(self) -> None:
        """Its task was cancelled, so it owes the entries ahead of it no more."""
        if self.scope.gate and self.places and (lost := self.scope.gate.let_go(self.places[0])) and self.run:
            self.run.journal.refuse_past_deadline(lost, self)

    def _end(self, task: "asyncio.Task[Any] | None") -> None:
        if task and task.cancelled():
            self.let_go()
        # Asking for its exception would silence asyncio's warning that nobody did.
        self.has_returned = bool(task and not task.cancelled() and getattr(task, "_exception", None) is None)
        self.task = None
        self.scope.forks -= 1
        self.scope.branches.discard(self)
        if self.scope.gate:
            self.scope.gate.stir()


current_branch: ContextVar[Branch | None] = ContextVar("postbus_branch", default=None)


class _TaskFactory:
    """Gives each task that a handler creates a branch of its own. Other tasks pass through."""

    def __init__(self, inner: Callable[..., Any] | None) -> None:
        self.inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        context = options.get("context")
        parent = current_branch.get() if context is None else context.get(current_branch)
        if parent is None:
            return self._create(loop, coroutine, options)
        child = None
        if not (parent.scope.has_ended or _is_the_engines(coroutine)):
            child = parent.fork(parent.labels.of(coroutine, sys._getframe(1)))
            child.creator = _creator(sys._getframe(1))
            child.born_at = blocks.spots(sys._getframe(1))
            child.born_cancelled = isinstance(sys.exception(), asyncio.CancelledError)
        elif not parent.scope.has_ended:
            parent = None
        if context is not None:
            with suppress(RuntimeError):  # it is the running context
                context.run(current_branch.set, child or parent)
        token = current_branch.set(child or parent)
        try:
            task = self._create(loop, coroutine, options)
        except BaseException:
            if child:
                child._end(None)
            raise
        finally:
            current_branch.reset(token)
        if child:
            child.task = task
            task.add_done_callback(child._end)
            if child.scope.gate:
                child.scope.gate.stir()
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        return self.inner(loop, coroutine, **options) if self.inner else asyncio.Task(coroutine, loop=loop, **options)


def follow_tasks(loop: asyncio.AbstractEventLoop) -> bool:
    """Installs the factory, around the program's own if it has one. Returns whether it has."""
    factory: Any = loop.get_task_factory()
    if type(factory) is not _TaskFactory:
        loop.set_task_factory(factory := _TaskFactory(factory))
    return factory.inner is not None


def _creator(frame: FrameType | None) -> dict[str, Any] | None:
    while frame and frame.f_globals.get("__name__", "").startswith("asyncio."):
        frame = frame.f_back
    return frame.f_globals if frame else None


def _is_the_engines(coroutine: Any) -> bool:
    """A handler may be the first to need a connection or a watcher, whose task then outlives it."""
    frame = getattr(coroutine, "cr_frame", None)
    module = frame.f_globals.get("__name__", "") if frame else ""
    return module.startswith(("postbus._db", "postbus._engine.chunks", "postbus._engine.publish", "asyncpg"))
