"""Deletes all that a tenant has, in short transactions beside live traffic.

Nothing of the tenant is claimed from the first transaction to the last. Each row goes before, or with, the row by which
it is found. So an erase may stop anywhere, and any number may run at once.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, TypeVar
from uuid import UUID

import asyncpg

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus.recovery._results import Erased
from postbus.recovery.erase import stopping
from postbus.recovery.erase.batches import TABLES, Batch, InUse

sql = Statements(__file__)

_FOUND = 100_000  # rows that one look finds. It steps over those that are deleted, so looks must be few.
_BATCH = 1000
_TASKS_A_BATCH = 200  # each takes two locks

T = TypeVar("T")
Delete: TypeAlias = Callable[[Batch, list[Any]], Awaitable[list[Any]]]
OnBatch: TypeAlias = Callable[[], Awaitable[None]]


class _FinishedElsewhere(Exception):
    """Another call has finished this erase, and the name may have new work."""


async def erase(db: Database, tenant: str, *, dry_run: bool = False, on_batch: OnBatch | None = None) -> Erased:
    """`on_batch` is called after each transaction but the last."""
    if not checks.tenant(tenant):
        raise InvalidInput("tenant is None; pass the name of the tenant to erase. Work of no tenant is only pruned.")
    if not await db.value(sql.is_known, tenant, list(TABLES), deadline=LONG_DEADLINE):
        return Erased(tenant=tenant, found=False, dry_run=dry_run)
    if dry_run:
        return Erased(tenant=tenant, found=True, dry_run=True, **await db.in_snapshot(partial(_count, tenant)))
    id, counts = await db.transact(partial(stopping.bar, tenant))
    erasure = _Erasure(db, tenant, id, counts, on_batch)
    await erasure.run()
    return Erased(tenant=tenant, found=True, dry_run=False, **erasure.counts)


async def _count(tenant: str, connection: Connection) -> dict[str, int]:
    await stopping.revocable_tokens(connection, tenant)
    (counts,) = await connection.fetch(sql.count, tenant)
    return dict(counts)


async def _call(delete: Delete, keys: list[Any], batch: Batch) -> list[Any]:
    return await delete(batch, keys)


class _Erasure:
    def __init__(self, db: Database, tenant: str, id: UUID, counts: Counter[str], on_batch: OnBatch | None) -> None:
        self.counts = counts
        self._db = db
        self._tenant = tenant
        self._id = id
        self._on_batch = on_batch
        self._advanced_at = monotonic()

    async def run(self) -> None:
        await self._report()
        await stopping.stop_runs(self._db, self._tenant, self._id)
        self._advanced_at = monotonic()
        # Handlers of no tenant may go on publishing for it, so the last transaction takes more with each try.
        most = _TASKS_A_BATCH
        try:
            while True:
                if await self._round():
                    with suppress(InUse):
                        if await self._transact(partial(Batch.finish, most=most)):
                            return
                        most = min(most * 2, _FOUND)
                if monotonic() - self._advanced_at > stopping.PATIENCE:
                    raise stopping.held_up(self._tenant)
                await asyncio.sleep(stopping.PAUSE)
        except _FinishedElsewhere:
            return

    async def _round(self) -> bool:
        """Returns whether all that it found is gone. Tasks go last, when little is left of them."""
        db, tenant = self._db, self._tenant
        ((deliveries, messages, tasks),) = await db.fetch(sql.find_work, tenant, _FOUND, deadline=LONG_DEADLINE)
        if not (await self._take(Batch.deliveries, deliveries) and await self._take(Batch.messages, messages)):
            return False
        for table in TABLES:
            places = await db.value(sql.find_rows, table, tenant, _FOUND, deadline=LONG_DEADLINE)
            if not await self._take(partial(Batch.rows, table=table), places):
                return False
        if not await self._take(Batch.tasks, tasks, _TASKS_A_BATCH):
            return False
        await db.fetch(sql.drop_void_chores, deadline=LONG_DEADLINE)
        return True

    async def _take(self, delete: Delete, keys: list[Any], size: int = _BATCH) -> bool:
        """Passes over what is in use. Returns whether the tenant has no more such rows."""
        is_all = len(keys) < _FOUND
        for start in range(0, len(keys), size):
            left = keys[start : start + size]
            try:
                while left:
                    left = await self._transact(partial(_call, delete, left))
                    self._advanced_at = monotonic()
                    await self._report()
            except InUse:
                is_all = False
        return is_all

    async def _transact(self, work: Callable[[Batch], Awaitable[T]]) -> T:
        async def counted(connection: Connection) -> tuple[T, Counter[str]]:
            if (stored := await connection.fetchval(sql.lock_erasure, self._tenant, self._id)) is None:
                raise _FinishedElsewhere
            batch = Batch(connection, self._tenant, Counter(json.loads(stored)))
            await connection.execute(sql.yield_locks_and_use_indexes)
            try:
                result = await work(batch)
            except asyncpg.LockNotAvailableError:
                raise InUse from None
            await connection.execute(sql.store_counts, self._tenant, json.dumps(batch.counts))
            return result, batch.counts

        result, self.counts = await self._db.transact(counted)
        return result

    async def _report(self) -> None:
        if self._on_batch:
            await self._on_batch()
