"""Runs a worker together with its sweeper and schedules, and stops them in good order."""

import asyncio
import json
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol

from postbus._db.listener import ANSWERS
from postbus._db.statements import Statements
from postbus._engine.ticker import Ticker
from postbus._engine.worker import Worker

log = logging.getLogger("postbus")
sql = Statements(__file__)

_HAND_BACK_TIME = 7.0
_FINISH_TIME = 600.0  # a step may itself wait for mail, which a draining worker no longer claims


class Sweeper(Protocol):
    async def run(self) -> None: ...
    async def finish_chores(self) -> bool: ...
    def nudge(self) -> None: ...


class Service:
    def __init__(self, worker: Worker, sweeper: Sweeper, ticker: Ticker, drain_timeout: float) -> None:
        self.worker = worker
        self.sweeper = sweeper
        self._ticker = ticker
        self._drain_timeout = drain_timeout
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = self._loop.create_future()

    def stop(self) -> None:
        """Safe from any thread. The first call drains; a second hands back at once."""
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self._stopping.done():
            self.worker.hand_back()
        else:
            self._stopping.set_result(None)

    async def run(self, until: Callable[[], Coroutine[Any, Any, None]] | None, *, takes_sigterm: bool = True) -> None:
        listener = self.worker.connections.listener
        working = asyncio.create_task(self.worker.work(), name="postbus worker")
        helpers = [self.sweeper.run(), self._ticker.run(), *([until()] if until else [])]
        tasks = [asyncio.create_task(helper) for helper in helpers]
        listener.add(self._hear)
        try:
            with self._draining_on_sigterm() if takes_sigterm else nullcontext():
                await asyncio.wait([working, self._stopping, *tasks], return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    if task.done():
                        task.result()
                self.worker.drain()
                await self._finish_steps(working)
                await asyncio.wait([working], timeout=self._drain_timeout)
        finally:
            listener.remove(self._hear)
            for task in tasks:
                task.cancel()
            try:
                self.worker.hand_back()
                await asyncio.wait([working], timeout=_HAND_BACK_TIME)
            finally:
                working.cancel()
                await asyncio.wait([working, *tasks])
                await self.worker.close()
        if not working.cancelled():
            working.result()

    async def _finish_steps(self, working: asyncio.Task[None]) -> None:
        """A worker that was not told to stop is in no hurry, and a step that it cut short would run again."""
        end = self._loop.time() + _FINISH_TIME
        while not (working.done() or self._stopping.done()) and self._loop.time() < end:
            if not any(run.has_journal and run.journal.is_working for run in self.worker.runs):
                return
            await asyncio.wait([working], timeout=0.05)

    def _hear(self, channel: str, _: str | None) -> None:
        if channel == ANSWERS:
            self.sweeper.nudge()

    async def idle(self) -> None:
        worker, handles = self.worker, json.dumps(self.worker.handles)

        async def has_work() -> bool:
            return not worker.quiet.is_set() or bool(await worker.connections.db.value(sql.has_work, handles))

        async def has_work_or_chores() -> bool:
            # Not read-only, which _due_chores would take for a standby.
            async with worker.connections.db.connection() as c, c.transaction(isolation="repeatable_read"):
                return bool(await c.fetchval(sql.has_work, handles) or await c.fetchval(sql.has_chores))

        while True:
            await worker.quiet.wait()
            await self._ticker.fire_due()
            # Work makes chores and chores make work, so one snapshot must show neither.
            seems_idle = not await has_work() and not await self.sweeper.finish_chores()
            if seems_idle and not await worker.connections.db.retrying(has_work_or_chores) and worker.quiet.is_set():
                return
            await self.sweeper.finish_chores()
            worker.look()
            await asyncio.sleep(0.02)

    @contextmanager
    def _draining_on_sigterm(self) -> Iterator[None]:
        """Only where the program has no plan of its own for the signal, as a web server has."""
        is_ours = threading.current_thread() is threading.main_thread()
        is_ours = is_ours and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_ours:
            with suppress(NotImplementedError):  # Windows
                self._loop.add_signal_handler(signal.SIGTERM, self._stop)
        try:
            yield
        finally:
            if is_ours:
                with suppress(NotImplementedError):
                    self._loop.remove_signal_handler(signal.SIGTERM)
