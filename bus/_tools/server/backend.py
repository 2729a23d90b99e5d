"""What the routes run on: pools, a listener and a sweeper."""

import asyncio
import logging
import signal
from contextvars import Context

from postbus._db import schema
from postbus._db.dsn import Dsn
from postbus._db.listener import Listener
from postbus._model.errors import PostbusError
from postbus._tools.server.resources import ServingDatabase
from postbus.recovery.sweep.sweeper import Sweeper

log = logging.getLogger("postbus")

_LOOK_FOR_SHUTDOWN = 0.25  # seconds


class Backend:
    """Streams and waiting claims end once `stopping` is set."""

    def __init__(self, dsn: Dsn) -> None:
        # Separate pools, so that neither many streams nor slow requests hold up the rest.
        self.db = ServingDatabase(dsn, 8)
        self.streams_db = ServingDatabase(dsn, 2)
        self.probe_db = ServingDatabase(dsn, 3)
        self.listener = Listener(dsn)
        self.stopping = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """The caller may be a request, whose trace and actor the tasks must not inherit."""
        self._tasks = [
            asyncio.create_task(self._sweep(), name="postbus sweeper", context=Context()),
            asyncio.create_task(self._stop_with_uvicorn(), name="postbus shutdown", context=Context()),
        ]

    async def aclose(self) -> None:
        self.stopping.set()
        try:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.listener.close()
        finally:
            for pool in (self.db, self.streams_db, self.probe_db):
                pool.close()

    async def _sweep(self) -> None:
        """Agents over HTTP may be the only ones, and then no worker times out tasks or frees expired leases."""
        last_warning = None
        while True:
            try:
                await schema.require(self.probe_db)
                last_warning = None
                await Sweeper(self.probe_db).run()
            except Exception as error:
                if str(error) != last_warning:
                    last_warning = str(error)
                    log.warning("Not ready. %s", error, exc_info=not isinstance(error, PostbusError))
            await asyncio.sleep(1)

    async def _stop_with_uvicorn(self) -> None:
        """Uvicorn ends the lifespan, and so the bus, only after every response, and ASGI has no earlier notice.

        Its signal handlers are methods of the server, which knows.
        """
        while not self.stopping.is_set():
            await asyncio.sleep(_LOOK_FOR_SHUTDOWN)
            servers = (getattr(signal.getsignal(each), "__self__", None) for each in (signal.SIGTERM, signal.SIGINT))
            if any(getattr(server, "should_exit", False) for server in servers):
                self.stopping.set()
