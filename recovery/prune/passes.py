"""Removes old, finished work in short transactions beside live traffic. Any number may run at once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

import asyncpg

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus.recovery.prune import prunable

_TASKS_A_PAGE = 200
_MESSAGES_A_BATCH = 2000
_PAUSES = (0.05, 0.15, 0.5)  # before each further try at what was locked

# Where prune and a worker want one lock, prune gives way, and tries its batch again.
# Like the engine's functions, it goes by index whatever the statistics say.
_SETTINGS = """
SET LOCAL lock_timeout = '100ms'; SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off; SET LOCAL plan_cache_mode = force_custom_plan
"""
_OLD_TASKS = f"""
SELECT created_at, task_id, (SELECT count(*) FROM (
    SELECT FROM postbus.outbox m WHERE m.task_id = t.task_id LIMIT {_MESSAGES_A_BATCH}) own) AS size
FROM (
    SELECT created_at, task_id FROM postbus._tasks
    WHERE created_at < $1 AND (created_at, task_id) > ($2, $3) ORDER BY created_at, task_id LIMIT {_TASKS_A_PAGE}
) t ORDER BY created_at, task_id
"""
_OLDEST_MESSAGES = f"""
SELECT max(position), bool_or(published_at < $1),
    array_agg(message_id) FILTER (WHERE task_id IS NULL AND published_at < $1)
FROM (SELECT * FROM postbus.outbox WHERE position > $2 ORDER BY position LIMIT {_MESSAGES_A_BATCH}) page
"""
_TO_LOOK_AT = """
SELECT (SELECT count(*) FROM postbus._tasks WHERE created_at < $1)
    + (SELECT count(*) FROM postbus.outbox WHERE published_at < $1 AND task_id IS NULL)
"""
# A backfill or a new subscription could deliver a message that is being removed.
_HOLD_OFF_ROUTING = "SELECT pg_advisory_xact_lock_shared(hashtext('postbus.routing'), 0)"
# What is locked is skipped: a publisher, a replay, a stream of its events or another prune has it.
_LOCK_TASKS = """
SELECT task_id FROM (SELECT task_id FROM postbus._tasks WHERE task_id = ANY ($1) FOR UPDATE SKIP LOCKED) locked
WHERE pg_try_advisory_xact_lock(hashtext('postbus.prune'), postbus._prune_bucket(task_id))
    AND pg_try_advisory_xact_lock(hashtext('postbus.events'), hashtext(task_id))
"""
_LOCK_MESSAGES = "SELECT message_id FROM postbus.outbox WHERE message_id = ANY ($1) FOR UPDATE SKIP LOCKED"
_DEAD = "FROM postbus._deliveries WHERE {} = ANY ($1) AND state = 'dead'"
_LOCK_DEAD = f"SELECT {_DEAD} ORDER BY id FOR UPDATE"
_FREE_MAILBOXES = f"SELECT postbus._withdraw_deliveries(array(SELECT id {_DEAD} AND held), 'pruned')"


@dataclass
class Pruned:
    """What went, or would go. The counters say, by reason, why old tasks and messages with no task stayed."""

    cutoff: datetime
    tasks: int = 0
    messages: int = 0  # those of the tasks too
    kept_tasks: Counter[str] = field(default_factory=Counter)
    kept_messages: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Kind:
    column: str
    verdicts: str
    lock: str
    forget: str


_TASKS = _Kind("task_id", prunable.TASK_VERDICTS, _LOCK_TASKS, prunable.FORGET_TASKS)
_MESSAGES = _Kind("message_id", prunable.MESSAGE_VERDICTS, _LOCK_MESSAGES, prunable.FORGET_MESSAGES)


async def cutoff_for(db: Database, older_than: timedelta | datetime) -> datetime:
    now: datetime = await db.value("SELECT postbus._now()")
    return now - older_than if isinstance(older_than, timedelta) else min(older_than, now)


async def to_look_at(db: Database, cutoff: datetime) -> int:
    """The total that `on_batch` counts up to. It costs a scan, so it is for a progress bar only."""
    return int(await db.value(_TO_LOOK_AT, cutoff, deadline=LONG_DEADLINE))


async def prune(
    db: Database,
    older_than: timedelta | datetime,
    *,
    dead_letters: bool = False,
    timed_out: bool = False,
    unrouted: bool = False,
    dry_run: bool = False,
    on_batch: Callable[[int], Awaitable[None]] | None = None,
) -> Pruned:
    """Removes the tasks, and the messages with no task, to which nothing has happened since `older_than`."""
    pruned = Pruned(await cutoff_for(db, older_than))
    batches = _Batches(pruned.cutoff, dead_letters, timed_out, unrouted, dry_run)

    async def take(kind: _Kind, ids: list[str], kept: Counter[str]) -> list[str]:
        """Returns those that were busy."""
        if not ids:
            return []
        verdicts, messages = await db.transact(partial(batches.take, kind, ids))
        pruned.messages += messages
        pruned.tasks += list(verdicts.values()).count(None) if kind is _TASKS else 0
        kept.update(reason for reason in verdicts.values() if reason and reason != "busy")
        return [id for id, reason in verdicts.items() if reason == "busy"]

    for kind, pages, kept in (
        (_TASKS, _old_tasks(db, pruned.cutoff), pruned.kept_tasks),
        (_MESSAGES, _old_messages(db, pruned.cutoff), pruned.kept_messages),
    ):
        busy = []
        async for ids in pages:
            busy.append(await take(kind, ids, kept))
            if on_batch:
                await on_batch(len(ids))
        for pause in _PAUSES:
            if any(busy):
                await asyncio.sleep(pause)
                busy = [await take(kind, ids, kept) for ids in busy]
        kept.update("busy" for ids in busy for _ in ids)
    while not dry_run and await _by_index(db, prunable.FORGET_LOOSE_ROWS, pruned.cutoff):
        pass
    return pruned


async def _by_index(db: Database, sql: str, *args: object) -> list[asyncpg.Record]:
    async def work(connection: Connection) -> list[asyncpg.Record]:
        await connection.execute(_SETTINGS)
        return await connection.fetch(sql, *args)

    return await db.transact(work)


async def _old_tasks(db: Database, cutoff: datetime) -> AsyncIterator[list[str]]:
    after = (datetime.min.replace(tzinfo=UTC), "")
    while page := await _by_index(db, _OLD_TASKS, cutoff, *after):
        after = page[-1]["created_at"], page[-1]["task_id"]
        batch, size = [], 0
        for task in page:
            batch.append(task["task_id"])
            size += task["size"]
            if size >= _MESSAGES_A_BATCH or task is page[-1]:
                yield batch
                batch, size = [], 0


async def _old_messages(db: Database, cutoff: datetime) -> AsyncIterator[list[str]]:
    """Positions follow time only roughly, so it reads on until a whole page is young."""
    position = 0
    while True:
        ((position, has_old, ids),) = await _by_index(db, _OLDEST_MESSAGES, cutoff, position)
        if not has_old:
            return
        yield ids or []


@dataclass(frozen=True)
class _Batches:
    cutoff: datetime
    dead_letters: bool
    timed_out: bool
    unrouted: bool
    dry_run: bool

    async def take(self, kind: _Kind, ids: list[str], connection: Connection) -> tuple[dict[str, str | None], int]:
        """Returns the verdicts, and how many messages went."""
        await connection.execute(_SETTINGS)
        verdicts = await self._judge(connection, kind, ids)
        free = [id for id, kept in verdicts.items() if kept is None]
        if self.dry_run or not free:
            count = f"SELECT count(*) FROM postbus.outbox WHERE {kind.column} = ANY ($1)"
            return verdicts, await connection.fetchval(count, free)

        await connection.execute(_HOLD_OFF_ROUTING)
        if self.dead_letters:
            await connection.execute(_LOCK_DEAD.format(kind.column), free)
        locked = [id for (id,) in await connection.fetch(kind.lock, free)]
        # Judged again, in a snapshot taken with the locks held.
        final = await self._judge(connection, kind, locked)
        for id in free:
            verdicts[id] = final.get(id, "busy")
        free = [id for id, kept in final.items() if kept is None]
        if self.dead_letters:
            await connection.execute(_FREE_MAILBOXES.format(kind.column), free)
        return verdicts, await connection.fetchval(kind.forget, free)

    async def _judge(self, connection: Connection, kind: _Kind, ids: list[str]) -> dict[str, str | None]:
        rows = await connection.fetch(kind.verdicts, ids, self.cutoff, self.dead_letters, self.timed_out, self.unrouted)
        return {row["id"]: row["kept"] for row in rows}
