"""Stops a tenant's work, so that nothing more is written for it. It deletes none of that work."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from uuid import UUID

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import PostbusError
from postbus.recovery._wording import command, listed

sql = Statements(__file__)

PATIENCE = 60.0  # seconds, for others' open transactions
PAUSE = 0.05
_TIME_TO_HEAR = 2.0  # for a worker, which may be dead


def held_up(tenant: str) -> PostbusError:
    return PostbusError(
        f"The erase of tenant {tenant!r} has waited {PATIENCE:g} s for an open transaction, and is unfinished. None of "
        "the tenant's work starts. End that transaction, which pg_stat_activity shows, and then run: "
        + command("erase", tenant=tenant)
    )


async def revocable_tokens(connection: Connection, tenant: str) -> list[str]:
    ((names, may_revoke),) = await connection.fetch(sql.tokens, tenant)
    if names and not may_revoke:
        raise PostbusError(
            f"The tenant {tenant!r} has tokens, which only the schema's owner may revoke: {listed(names, 10)}. "
            "Nothing was erased. Erase as the role that ran `postbus migrate`, or have it `postbus token revoke` them."
        )
    return list(names)


async def bar(tenant: str, connection: Connection) -> tuple[UUID, Counter[str]]:
    """Bars the tenant's claims, publishes and tokens. Returns the erase's id, and what it has deleted so far."""
    has_tokens = await revocable_tokens(connection, tenant)
    ((id, stored),) = await connection.fetch(sql.begin, tenant)
    counts = Counter[str](json.loads(stored))
    if has_tokens:
        counts["tokens"] += len(await connection.fetch(sql.revoke_tokens, tenant))
        await connection.execute(sql.store_counts, tenant, json.dumps(counts))
    return id, counts


async def stop_runs(db: Database, tenant: str, id: UUID) -> None:
    """For a tenant that is barred. Afterwards no handler of it has a claim, and no write of one is on its way."""
    tokens = workers = None

    async def take_claims_away(connection: Connection) -> None:
        nonlocal tokens, workers
        await connection.execute(sql.yield_locks_and_use_indexes)
        if await connection.fetch(sql.lock_erasure, tenant, id):
            ((tokens, workers, _),) = await connection.fetch(sql.take_claims_away, tenant)

    await _outwait_writers(db, tenant)
    await db.transact(take_claims_away)  # whoever holds a running delivery's row gives it up soon, or is ended
    await _outwait_writers(db, tenant)
    if workers:
        await _let_workers_hear(db, workers)
        await db.fetch(sql.end_sessions, tokens)


async def _outwait_writers(db: Database, tenant: str) -> None:
    writers = None

    async def have_ended() -> bool:
        nonlocal writers
        writers = await db.value(sql.writers, writers)
        return not writers

    if not await _within(PATIENCE, have_ended):
        raise held_up(tenant)


async def _let_workers_hear(db: Database, workers: list[str]) -> None:
    """No claim fences what a handler does through a bus of its own, so it should be cancelled before the name is free.

    A worker hears at its next beat, and has acted by the one after.
    """
    before = {row["name"]: row["beats"] for row in await db.fetch(sql.beats, workers)}

    async def have_heard() -> bool:
        return all(beats >= before[name] + 2 for name, beats in await db.fetch(sql.beats, list(before)))

    await _within(_TIME_TO_HEAR, have_heard)


async def _within(seconds: float, condition: Callable[[], Awaitable[bool]]) -> bool:
    deadline = monotonic() + seconds
    while not await condition():
        if monotonic() > deadline:
            return False
        await asyncio.sleep(PAUSE)
    return True
