"""The handling of one message by one agent. It retraces on its own, as a section of the run."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import UUID

from autogen_core import AgentId

from postbus._engine.hosting import Call, HostedRun, checks
from postbus.agents.autogen._identity import digest, is_in_a_loop
from postbus.agents.autogen._keeper import Keeper
from postbus.agents.autogen._values import Codec

_current: ContextVar["Scope | None"] = ContextVar("postbus_autogen_scope", default=None)


def derived_id(*parts: str) -> str:
    return str(UUID(bytes=hashlib.sha256("\x1f".join(parts).encode()).digest()[:16]))


def is_in_handler() -> bool:
    """Whether the code runs in a handler, or in a task or thread that one began."""
    return _current.get() is not None


def current_scope() -> "Scope | None":
    """Returns None outside handlers, and in a task that has outlived its handler."""
    scope = _current.get()
    if scope and scope.run.is_interrupted:
        raise asyncio.CancelledError  # another run has taken over the handler's work
    return scope if scope and not scope.has_ended else None


async def cleans_up_unstored() -> bool:
    scope = _current.get()
    return scope is not None and await scope.run.cleans_up_unstored()


class Caller(NamedTuple):
    """An agent that waits for the answer to a request."""

    request_id: str
    delivery_id: int


@dataclass(kw_only=True)
class Scope:
    run: HostedRun
    codec: Codec
    origin: str  # the ids of the scope's messages derive from this
    prefix: str = ""  # begins its steps' names, where a delivery has several scopes
    agent: AgentId | None = None  # the core agent whose mailbox the delivery holds
    callers: dict[str, Caller] = field(default_factory=dict)  # the agents that wait for this one, by AgentId
    keeper: Keeper | None = None
    # Set if version 0.1.0 began the job: the steps that it stored. Such a job's messages keep their ids of then.
    old_steps: Collection[str] | None = None
    allow_truncated: bool = False
    step_kind: str | None = None  # of the step that the scope is the inside of
    has_ended: bool = False
    _counts: Counter[str] = field(default_factory=Counter)
    _task: asyncio.Task[Any] | None = None

    @property
    def has_old_steps(self) -> bool:
        """Whether version 0.1.0 began this very handling."""
        return any(name.startswith(self.prefix) for name in self.old_steps or ())

    @property
    def is_on_this_loop(self) -> bool:
        return self._task is not None and self._task.get_loop() is asyncio.get_running_loop()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self.run.sections.entered(self.prefix or "handler/"), self._as_current():
            yield

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        self._task = asyncio.current_task()
        outer = _current.set(self)
        try:
            yield
        finally:
            self.has_ended = True
            _current.reset(outer)

    def call(self, kind: str, content: Any, *, prompt: str | None = None) -> Call:
        """A call that the handler's own task makes, in no loop, cannot be one of a list.

        Such a call with a `prompt` is known by its place and that prompt's gist.
        """
        is_single = asyncio.current_task() is self._task and not is_in_a_loop()
        content = digest(self.codec, content, is_single=is_single)
        stem, site = self.prefix + checks.storable(kind, 200), self.run.sections.site(prompt or "")
        return Call(stem, checks.storable(kind, 2000), content, site, is_single and prompt is not None)

    def label(self, kind: str, content: Any, *, by_content: bool = False) -> str:
        """Numbers the handler's own calls by their order, and those of its branches by their content.

        It gives the ids of a team's own messages. Version 0.1.0 named steps and all messages so.
        """
        if by_content or asyncio.current_task() is not self._task:
            kind = f"{kind}:{self.codec.fingerprint(content)}"
        self._counts[kind] += 1
        return f"{self.prefix}{kind}#{self._counts[kind]}"

    def for_call_back(self, id: str, callers: dict[str, Caller]) -> "Scope":
        return replace(self._inner(id), origin=id, callers=callers)

    @contextmanager
    def in_step(self, name: str, kind: str) -> Iterator[None]:
        """A step's function gets a scope of its own, as a later run skips all that it does."""
        with self._inner(name, kind)._as_current():
            yield

    def _inner(self, name: str, kind: str | None = None) -> "Scope":
        return replace(self, prefix=f"{derived_id(name)[:8]}/", step_kind=kind, has_ended=False, _counts=Counter())
