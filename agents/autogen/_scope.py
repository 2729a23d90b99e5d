"""The handling of one message by one agent. It names what the agent does, in the same way in every run."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import UUID

from autogen_core import AgentId

from postbus._engine.hosting import HostedRun
from postbus.agents.autogen._values import Codec

_current: ContextVar["Scope | None"] = ContextVar("postbus_autogen_scope", default=None)


def derived_id(*parts: str) -> str:
    return str(UUID(bytes=hashlib.sha256("\x1f".join(parts).encode()).digest()[:16]))


def current_scope() -> "Scope | None":
    """Returns None outside handlers, and in a task that has outlived its handler."""
    scope = _current.get()
    if scope and scope.run.is_interrupted:
        raise asyncio.CancelledError  # another run has taken over the handler's work
    return scope if scope and not scope.has_ended else None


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
    has_ended: bool = False
    _counts: Counter[str] = field(default_factory=Counter)
    _task: asyncio.Task[Any] | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._task = asyncio.current_task()
        outer = _current.set(self)
        try:
            yield
        finally:
            self.has_ended = True
            _current.reset(outer)

    def name(self, kind: str, content: Any, *, by_content: bool = False) -> str:
        """The handler's own calls are known by their order. Branches keep no order, so theirs go by content."""
        if by_content or asyncio.current_task() is not self._task:
            kind = f"{kind}:{self.codec.fingerprint(content)}"
        self._counts[kind] += 1
        return f"{self.prefix}{kind}#{self._counts[kind]}"

    async def step(self, name: str, function: Callable[[], Awaitable[Any]]) -> Any:
        """`function` returns plain JSON. It gets a scope of its own, as a later run skips all that it does."""

        async def call():  # type: ignore[no-untyped-def]  # an annotation would choose the step's decoder
            prefix = f"{derived_id(name)[:8]}/"
            with replace(self, prefix=prefix, has_ended=False, _counts=Counter()).entered():
                return await function()

        return await self.run.ctx.step(name, call)
