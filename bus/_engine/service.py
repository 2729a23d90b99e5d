"""Runs a worker together with its sweeper and schedules, and stops them in good order."""

import asyncio
import json
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from postbus._db.listener import ANSWERS
from postbus._engine.ticker import Ticker
from postbus._engine.worker import Worker

log = logging.getLogger("postbus")

_HAND_BACK_TIME = 7.0
# What the status `running` stands for, among the deliveries that this worker may claim. Each ORDER BY is
# that of an index: without it the planner bets on an early hit, and reads every other agent's backlog.
_HAS_WORK = """
SELECT EXISTS (SELECT FROM jsonb_each($1) h (name, types), LATERAL (
    (SELECT FROM postbus._deliveries WHERE agent = h.name AND h.types ?| ARRAY[type, '*']
        AND state = 'running'
     ORDER BY worker LIMIT 1)
    UNION ALL
    (SELECT FROM postbus._deliveries WHERE agent = h.name AND h.types ?| ARRAY[type, '*']
        AND state IN ('ready', 'waiting') AND run_at < 'infinity'
        AND (run_at <= statement_timestamp() + postbus._skipped() OR state = 'ready' AND runs > 0)
     ORDER BY priority, run_at, id LIMIT 1)) found)
"""


class Sweeper(Protocol):
    async def run(self) -> None: ...
    async def finish_chores(self) -> bool: ...
    def nudge(self) -> None: ...


class Service:
    def __init__(self, worker: Worker, sweeper: Sweeper, ticker: Ticker, drain_timeout: float) -> None:
        self._worker = worker
        self._sweeper = sweeper
        self._ticker = ticker
        self._drain_timeout = drain_timeout
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = self._loop.create_future()

    def stop(self) -> None:
        """Safe from any thread. The first call drains; a second hands back at once."""
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self._stopping.done():
            self._worker.hand_back()
        else:
            self._stopping.set_result(None)

    async def run(self, until: Callable[[], Coroutine[Any, Any, None]] | None) -> None:
        listener = self._worker.connections.listener
        turns = asyncio.create_task(self._worker.take_turns(), name="postbus worker")
        helpers = [self._sweeper.run(), self._ticker.run(), *([until()] if until else [])]
        tasks = [asyncio.create_task(helper) for helper in helpers]
        listener.add(self._hear)
        try:
            with self._draining_on_sigterm():
                await asyncio.wait([turns, self._stopping, *tasks], return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    if task.done():
                        task.result()
                self._worker.drain()
                await asyncio.wait([turns], timeout=self._drain_timeout)
        finally:
            listener.remove(self._hear)
            for task in tasks:
                task.cancel()
            try:
                self._worker.hand_back()
                await asyncio.wait([turns], timeout=_HAND_BACK_TIME)
            finally:
                turns.cancel()
                await asyncio.wait([turns, *tasks])
                await self._worker.close()
        if not turns.cancelled():
            turns.result()

    def _hear(self, channel: str, _: str | None) -> None:
        if channel == ANSWERS:
            self._sweeper.nudge()

    async def idle(self) -> None:
        worker, handles = self._worker, json.dumps(self._worker.handles)

        async def has_work() -> bool:
            return not worker.quiet.is_set() or bool(await worker.connections.db.value(_HAS_WORK, handles))

        while True:
            await worker.quiet.wait()
            await self._ticker.fire_due()
            # Work makes chores and chores make work, so both must be seen empty on either side.
            if not await has_work() and not await self._sweeper.finish_chores() and not await has_work():
                return
            await self._sweeper.finish_chores()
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
