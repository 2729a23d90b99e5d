"""Lets any number of callers wait for rows to appear, with one query for all of them."""

import asyncio
from contextlib import suppress
from time import monotonic

import asyncpg

from postbus._db.database import Database
from postbus._model.errors import PostbusError

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.2


class Watcher:
    """`sql` takes an array of ids, and returns a row, id first, for each that is no longer worth waiting for."""

    def __init__(self, db: Database, sql: str) -> None:
        self._db = db
        self._sql = sql
        self._waiters: dict[asyncio.Future[asyncpg.Record], str] = {}
        self._nudged = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def wait(self, id: str) -> asyncpg.Record:
        future: asyncio.Future[asyncpg.Record] = asyncio.get_running_loop().create_future()
        self._waiters[future] = id
        self.nudge()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(), name="postbus watcher")
        try:
            return await future
        finally:
            del self._waiters[future]

    def nudge(self) -> None:
        self._nudged.set()

    async def close(self) -> None:
        self._fail(PostbusError("The bus was closed during this wait. Wait inside `async with bus:`."))
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _fail(self, error: Exception) -> None:
        for future in self._waiters:
            if not future.done():
                future.set_exception(error)

    async def _poll(self) -> None:
        pause = _FIRST_PAUSE
        while self._waiters:
            pause = _FIRST_PAUSE if self._nudged.is_set() else min(pause * 1.5, _LONGEST_PAUSE)
            self._nudged.clear()
            began = monotonic()
            try:
                found = {row[0]: row for row in await self._db.fetch(self._sql, list(set(self._waiters.values())))}
            except Exception as error:
                self._fail(error)
                found = {}
            for future, id in self._waiters.items():
                if id in found and not future.done():
                    future.set_result(found[id])
            if len(self._waiters) > 100:  # a costly query must not take all of a connection's time
                await asyncio.sleep(min(monotonic() - began, 1))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._nudged.wait()
