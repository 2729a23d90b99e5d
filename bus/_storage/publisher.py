"""Group commit: publishes that arrive while a commit is in flight share the next one."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import NamedTuple

import asyncpg

from postbus._storage.database import Database
from postbus._storage.rows import MessageRow, deadline_for, weight

_PUBLISH = "SELECT postbus._publish($1)"
_BATCH_WEIGHT = 4_000_000


class _Publish(NamedTuple):
    rows: list[MessageRow]
    weight: int
    committed: asyncio.Future[None]


class Publisher:
    """Every message has its id before it is sent, so a call whose answer was lost is safe to repeat."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._queue: deque[_Publish] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._draining = False

    def publish(self, rows: list[MessageRow]) -> asyncio.Future[None]:
        """Commits the rows together."""
        item = _Publish(rows, weight(rows), asyncio.get_running_loop().create_future())
        if item.weight > _BATCH_WEIGHT:
            self._commit_alone(item)
        else:
            self._queue.append(item)
            if not self._draining:
                self._draining = True
                self._spawn(self._drain())
        return item.committed

    async def close(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name="postbus publisher")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain(self) -> None:
        try:
            while self._queue:
                batch, total = [], 0
                while self._queue and total < _BATCH_WEIGHT:
                    item = self._queue.popleft()
                    if not item.committed.cancelled():
                        batch.append(item)
                        total += item.weight
                await self._commit(batch, total)
        finally:
            self._draining = False

    async def _commit(self, batch: list[_Publish], total: int) -> None:
        rows = [row for item in batch for row in item.rows]

        async def attempt() -> bool:
            if all(item.committed.cancelled() for item in batch):
                return True
            try:
                await self._db.fetch_once(_PUBLISH, rows, deadline=deadline_for(total))
            except asyncpg.PostgresError:  # not an outage: one of them is bad or blocked
                return False
            return True

        try:
            committed = await self._db.retrying(attempt)
        except Exception as error:
            for item in batch:
                _settle(item, error)
            return
        for item in batch:
            if committed:
                _settle(item, None)
            else:
                self._commit_alone(item)

    def _commit_alone(self, item: _Publish) -> None:
        async def commit() -> None:
            try:
                await self._db.fetch(_PUBLISH, item.rows, deadline=deadline_for(item.weight))
            except Exception as error:
                _settle(item, error)
            else:
                _settle(item, None)

        task = self._spawn(commit())
        item.committed.add_done_callback(lambda _: task.cancel())


def _settle(item: _Publish, error: Exception | None) -> None:
    if item.committed.done():
        return
    if error:
        item.committed.set_exception(error)
    else:
        item.committed.set_result(None)
