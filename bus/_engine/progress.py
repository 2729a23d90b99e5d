"""Writes what handlers pass to ctx.progress: one statement for all of them, at most ten times a second."""

import asyncio
import logging
import threading
from contextlib import suppress

import asyncpg

from postbus._db.statements import Statements
from postbus._engine.background import Background
from postbus._engine.connections import Connections
from postbus._model.errors import PostbusError
from postbus._model.rows import Claimed

log = logging.getLogger("postbus")
sql = Statements(__file__)

_PAUSE = 0.1


class ProgressWriter:
    """A failure to write is logged, and fails no handler."""

    def __init__(self, connections: Connections, background: Background) -> None:
        self._connections = connections
        self._background = background
        self._values: dict[tuple[int, int], str] = {}  # by claim, the latest last
        self._is_running = False
        self._lock = threading.Lock()
        self._writing = asyncio.Lock()

    def add(self, claim: Claimed, value: str, loop: asyncio.AbstractEventLoop) -> None:
        """From any thread."""
        with self._lock:
            self._values.pop((claim.id, claim.token), None)
            self._values[claim.id, claim.token] = value
            if not self._is_running:
                self._is_running = True
                loop.call_soon_threadsafe(lambda: self._background.spawn(self._run()))

    async def flush(self) -> None:
        """For a run that is about to give its claim up. A cancellation meant for its handler must not stop that."""
        with suppress(asyncio.CancelledError):
            await asyncio.shield(self._background.spawn(self._write()))

    async def _run(self) -> None:
        while True:
            await self._write()
            await asyncio.sleep(_PAUSE)
            with self._lock:
                if not self._values:
                    self._is_running = False
                    return

    async def _write(self) -> None:
        async with self._writing:
            with self._lock:
                values, self._values = self._values, {}
            if not values:
                return
            try:
                await self._connections.db.fetch(sql.write_progress, *zip(*values, strict=True), list(values.values()))
            except (PostbusError, asyncpg.PostgresError) as error:
                log.warning("Progress was not written: %s.", type(error).__name__)
