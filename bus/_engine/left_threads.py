"""Threads that steps have left running, after a time-out or a shutdown. A clean-up or an undo must not overtake one.

Those may run in any process. So the thread's process holds advisory locks for as long as the thread runs, one for each
kind of waiter. If the process exits, the thread and its locks end together.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from traceback import walk_tb
from types import FrameType
from typing import TypeAlias

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._db.statements import Statements
from postbus._engine.retrace import sites
from postbus._engine.retrace.entries import Entry
from postbus._model.threads import in_thread

log = logging.getLogger("postbus")
sql = Statements(__file__)

Thread: TypeAlias = Callable[[], bool]  # tells whether it is running

STILL_RUNNING = "was still running in its thread"  # a replay looks for these words, and then does not wait again
CLEAN_UP, FALLBACK = "clean-up", "fallback"
PATIENCE = 30.0
_POLL = 0.25
_DEADLINE = 3.0


def threads_left_by(error: BaseException | None) -> list[Thread]:
    """Those whose wait was cancelled, on the way to that error."""
    seen: list[BaseException] = []
    while error and not any(error is each for each in seen):
        seen.append(error)
        error = error.__context__
    cancellations = (each for each in seen if isinstance(each, asyncio.CancelledError))
    return threads_in(frame for each in cancellations for frame, _ in walk_tb(each.__traceback__))


def threads_in(frames: Iterable[FrameType]) -> list[Thread]:
    """The running threads that those frames wait for, or did."""
    found: list[Thread] = []
    for frame in frames:
        if frame.f_code is in_thread.__code__ and (future := frame.f_locals.get("future")):
            found.append(future.running)
        elif frame.f_code is asyncio.to_thread.__code__ and (context := frame.f_locals.get("ctx")) is not None:
            found.append(partial(_is_entered, context))
    return [is_running for is_running in found if is_running()]


def _is_entered(context: Context) -> bool:
    """asyncio.to_thread gives its thread a context of its own, and shows nothing else of it."""
    try:
        return context.run(bool)
    except RuntimeError:
        return True


def lock(delivery_id: int, waiter: str) -> str:
    """The name of the lock that the delivery's clean-ups or fallbacks wait for, or the undo of one step."""
    return f"postbus.thread:{delivery_id}:{waiter}"


def undo_of(step: str) -> str:
    return f"undo of {step}"


def waiters_for(step: Entry, has_effect: bool) -> list[str]:
    """Who must not overtake the step. What follows a clean-up's time-out is that clean-up trying another way.

    A fallback may be giving something back, or be the very reason for the time limit. It waits for a declared effect.
    """
    in_handler = [] if sites.is_in_a_block(step.site) else [CLEAN_UP, FALLBACK] if has_effect else [CLEAN_UP]
    return [undo_of(step.name), *in_handler]


def announce(dsn: Dsn, locks: list[str], thread: Thread) -> asyncio.Future[None]:
    """The future is done once other processes can see it."""
    left = _Left(locks, thread)
    with _mutex:
        keeper = _keepers.get(dsn.url)
        if keeper is None:
            keeper = _keepers[dsn.url] = _Keeper(dsn)
            threading.Thread(target=asyncio.run, args=[keeper.keep()], daemon=True, name="postbus locks").start()
        keeper.threads.append(left)
        keeper.wake.set()
    return asyncio.wrap_future(left.announced)


async def announced(futures: Collection[asyncio.Future[None]]) -> None:
    if not all(each.done() for each in futures):
        await asyncio.wait(futures, timeout=_DEADLINE)


async def have_ended(db: Database, name: str) -> bool:
    """Waits a while for the threads that hold that lock."""
    patient_until = monotonic() + PATIENCE
    while not await db.value(sql.has_no_thread, name):
        if monotonic() > patient_until:
            return False
        await asyncio.sleep(_POLL)
    return True


def overtaking(thread: str, waiter: str) -> str:
    return (
        f"{thread} {STILL_RUNNING} after {waiter} had waited for it for {PATIENCE:g} s. It was left there by a "
        "time-out, a cancel or a shutdown, and may yet have its effect. Once it has ended, or its process has been "
        "stopped, replay. A replay does not wait for it."
    )


class _Left:
    def __init__(self, locks: list[str], thread: Thread) -> None:
        self.locks = locks
        self.is_running = thread
        self.announced: Future[None] = Future()
        self.announced.set_running_or_notify_cancel()

    def release_run(self) -> None:
        if not self.announced.done():
            self.announced.set_result(None)


class _Keeper:
    """Holds the locks for one database, from a thread of its own, as the threads may outlive the bus and its loop."""

    def __init__(self, dsn: Dsn) -> None:
        self.threads: list[_Left] = []
        self.wake = threading.Event()
        self._dsn = dsn

    async def keep(self) -> None:
        while threads := self._running():
            try:
                await self._hold_locks(threads)
                return
            except Exception as error:
                log.debug("The locks of threads that steps left running are not held: %s", error)
                await asyncio.sleep(1)

    async def _hold_locks(self, threads: list[_Left]) -> None:
        connection, held = await self._dsn.connect(), set[str]()
        try:
            if self._dsn.pooled:  # a pooler lends one server connection for as long as a transaction lasts
                await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED", timeout=_DEADLINE)
            while threads:
                wanted = {name for each in threads for name in each.locks}
                await connection.execute(sql.hold_threads, [*wanted - held], [*held - wanted], timeout=_DEADLINE)
                held = wanted
                for each in threads:
                    each.release_run()
                self.wake.wait(_POLL)
                threads = self._running()
            with suppress(Exception):  # which also lets go of them
                await connection.execute(sql.hold_threads, [], [*held], timeout=_DEADLINE)
        finally:
            connection.terminate()

    def _running(self) -> list[_Left]:
        """Once there are none, this keeper is given no more."""
        with _mutex:
            self.wake.clear()
            for each in [each for each in self.threads if not each.is_running()]:
                self.threads.remove(each)
                each.release_run()
            if not self.threads:
                del _keepers[self._dsn.url]
            return list(self.threads)


_mutex = threading.Lock()
_keepers: dict[str, _Keeper] = {}
