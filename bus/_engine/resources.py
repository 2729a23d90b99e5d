"""What a worker lends to its runs."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from postbus._db.database import Database
from postbus._engine.background import Background
from postbus._engine.chunks import ChunkWriter
from postbus._engine.clock import Clock
from postbus._engine.connections import Connections
from postbus._engine.late_checks import LateChecks
from postbus._engine.progress import ProgressWriter
from postbus._model.declaration import Declaration
from postbus._model.rows import StepState, StepWrite

if TYPE_CHECKING:
    from postbus._engine.session import Session, Sessions

# Runs a dead letter again, given its message id, agent and key.
Replayer = Callable[[Database, str, tuple[str, str, str], bool], Awaitable[bool]]


@dataclass(kw_only=True)
class Resources:
    connections: Connections
    declared: dict[str, Declaration]
    background: Background
    max_sessions: int
    retention: float  # in seconds
    replay: Replayer
    store: Callable[[StepWrite], asyncio.Future[StepState | None]]
    is_full: Callable[[], bool]
    lending_slot: Callable[[], AbstractContextManager[None]]
    version: str  # of the application's code
    cuts_short: bool = False  # for tests: each handler runs again after each step and wait
    clock: Clock = field(default_factory=Clock)
    draining: bool = False
    outages: int = 0  # how many the worker has met
    history_readers: set[str] = field(default_factory=set)  # the agents that prune is known to have been told of
    kept: dict[type, Any] = field(default_factory=dict)  # see hosting/kept.py
    _sessions: "Sessions | None" = None

    def __post_init__(self) -> None:
        self.progress = ProgressWriter(self.connections, self.background)

    @cached_property
    def late_checks(self) -> LateChecks:
        return LateChecks(self.connections.db)

    @cached_property
    def chunks(self) -> ChunkWriter:
        writer = ChunkWriter(self.connections.db)
        self.background.spawn(writer.run())
        return writer

    def new_session(self, token: int) -> "Session":
        from postbus._engine.session import Session, Sessions  # SQLAlchemy is slow to import

        if self._sessions is None:
            self._sessions = Sessions(self.connections.dsn, self.max_sessions)
        return Session(self._sessions, token, lambda: self.outages)

    async def close_kept(self) -> None:
        for each in self.kept.values():
            await each.aclose()

    async def close_sessions(self) -> None:
        if self._sessions:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sessions.engine.dispose(), 2)
