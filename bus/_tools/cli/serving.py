"""One worker process, alone or under the supervisor, and the signals that stop it."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from postbus._bus import Bus
from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._tools.cli.logs import LogSettings
from postbus._tools.cli.options import load_bus
from postbus._tools.cli.output import reporting_errors

log = logging.getLogger("postbus")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_EXIT_GRACE = 2.0
_ORPHAN_GRACE = 5.0  # seconds to hand back; a handler that blocks the loop must not keep an orphan alive


@dataclass(frozen=True)
class Settings:
    target: str
    dsn: str | None = field(repr=False)
    concurrency: int | None
    agents: list[str] | None
    drain_timeout: float | None
    logs: LogSettings = field(default_factory=LogSettings)

    def load(self) -> Bus:
        bus = load_bus(self.target, self.dsn)
        self.logs.apply()  # after the program's import, so that its own logging setup wins
        if self.concurrency is not None:
            bus._concurrency = checks.whole("--concurrency", self.concurrency)
        if self.drain_timeout is not None:
            bus._drain_timeout = checks.seconds("--drain-timeout", self.drain_timeout)
        for name in self.agents or ():
            if name not in bus._declared:
                raise InvalidInput(f"{self.target} has no agent {name!r}. It has: {', '.join(bus._declared)}.")
        return bus


class _WorkerProcess:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._draining = False
        self._running: asyncio.Task[None] | None = None

    async def run(self, agents: list[str] | None, on_start: Callable[[], None] = lambda: None) -> None:
        async def work() -> None:
            async with self._bus:
                await self._bus._ready()
                on_start()
                await self._bus.run(agents=agents)

        self._running = asyncio.create_task(work())
        with suppress(asyncio.CancelledError):
            await self._running

    def drain(self) -> None:
        if self._draining:
            return
        self._draining = True
        log.info("Stopping. Running handlers have %g s to finish.", self._bus._drain_timeout)
        if self._running and not self._bus._services:  # still connecting, with nothing to drain
            self._running.cancel()
        self._bus.stop()

    def hand_back(self) -> None:
        self.drain()
        self._bus.stop()

    def escalate(self) -> None:
        if self._draining:
            log.info("Handing running deliveries back.")
            self.hand_back()
        else:
            self.drain()


def on_stop_signals(callback: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, callback)


def serve_alone(settings: Settings) -> None:
    process = _WorkerProcess(settings.load())

    async def serve() -> None:
        on_stop_signals(process.escalate)
        await process.run(settings.agents)

    _run_to_its_end(serve())


def serve_supervised(settings: Settings, pipe: Connection) -> None:
    """Reports its start on `pipe`, and hands back at once when the supervisor closes it or dies.

    Signals only ever drain: a terminal or systemd sends one to every process, and the supervisor another.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    hand_back: Callable[[], object] = lambda: os._exit(0)  # noqa: E731 - nothing is held before the bus runs

    def watch_supervisor() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        with suppress(RuntimeError):  # the loop has closed
            hand_back()
        time.sleep(_ORPHAN_GRACE)
        os._exit(1)

    def report_start() -> None:
        with suppress(OSError):
            pipe.send_bytes(b"started")

    async def serve(process: _WorkerProcess) -> None:
        nonlocal hand_back
        loop = asyncio.get_running_loop()
        hand_back = lambda: loop.call_soon_threadsafe(process.hand_back)  # noqa: E731
        on_stop_signals(process.drain)
        await process.run(settings.agents, report_start)

    threading.Thread(target=watch_supervisor, name="postbus supervisor watch", daemon=True).start()
    with reporting_errors():
        process = _WorkerProcess(settings.load())
    _run_to_its_end(serve(process))


def _run_to_its_end(main: Coroutine[None, None, None]) -> None:
    """Like asyncio.run, which would wait for ever for a handler that ignores cancellation or hangs in a thread."""
    runner, status = asyncio.Runner(), 1

    def leave() -> None:
        log.warning("Exiting without the handlers that would not stop. They can commit nothing.")
        logging.shutdown()
        sys.stdout.flush()
        os._exit(status)

    try:
        loop = runner.get_loop()
        task = loop.create_task(main)
        while not task.done():
            # asyncio lets sys.exit() in a handler's child task out of the loop. It should fail that handler alone.
            with suppress(SystemExit):
                loop.run_until_complete(asyncio.wait([task]))
        with reporting_errors():
            task.result()
        status = 0
    finally:
        timer = threading.Timer(_EXIT_GRACE, leave)
        timer.start()
        runner.close()
        timer.cancel()
