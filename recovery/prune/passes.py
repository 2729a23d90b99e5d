"""Removes old, finished work in short transactions beside live traffic. Any number of prunes may run at once.

A tree of tasks goes or stays as one. One that is too large for a transaction is judged whole first, and then goes in
parts, children before their parents.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import asyncpg

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements

sql = Statements(__file__)

_MESSAGES_A_BATCH = 2000
_TASKS_A_BATCH = 200  # each takes a lock
_PAUSES = (0.05, 0.15, 0.5)  # before each further try at what was locked
# Where tasks keep their tree for several reasons, the first of these is that of the others.
_REASONS = ("unfinished", "spared", "recent", "timed_out", "dead_letters", "unrouted", "in_use", "busy")

Unit: TypeAlias = list[str]  # the ids of what goes in one transaction or not at all
Verdicts: TypeAlias = dict[str, str | None]  # why each id stays, or None


@dataclass
class Pruned:
    """What went, or would go. The counters say, by reason, why old tasks and messages with no task stayed."""

    cutoff: datetime
    tasks: int = 0
    messages: int = 0  # the tasks' messages too
    kept_tasks: Counter[str] = field(default_factory=Counter)
    kept_messages: Counter[str] = field(default_factory=Counter)


class _Statements(NamedTuple):
    """The statements that differ between a batch of tasks and a batch of messages with no task."""

    judge: str
    lock_dead_letters: str
    lock: str
    delete: str


_TASKS = _Statements(sql.judge_tasks, sql.lock_dead_letters_of_tasks, sql.lock_tasks, sql.delete_tasks)
_MESSAGES = _Statements(sql.judge_messages, sql.lock_dead_letters_of_messages, sql.lock_messages, sql.delete_messages)


class _Lot(NamedTuple):
    """The units of one transaction or, with a `root`, the parts of its tree, each of which takes one."""

    units: list[Unit]
    root: str | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.units))


async def cutoff_for(db: Database, older_than: timedelta | datetime) -> datetime:
    now: datetime = await db.value(sql.now)
    return now - older_than if isinstance(older_than, timedelta) else min(older_than, now)


async def to_look_at(db: Database, cutoff: datetime) -> int:
    """The total that `on_batch` counts up to. Counting costs a scan, so it is for a progress bar only."""
    return int(await db.value(sql.count_old, cutoff, deadline=LONG_DEADLINE))


async def prune(
    db: Database,
    older_than: timedelta | datetime,
    *,
    dead_letters: bool = False,
    timed_out: bool = False,
    unrouted: bool = False,
    spared: Sequence[str] = (),
    dry_run: bool = False,
    on_batch: Callable[[int], Awaitable[None]] | None = None,
) -> Pruned:
    """Removes the trees of tasks, and the messages with no task, to which nothing has happened since `older_than`.

    Whatever one of the agents in `spared` had a part in stays. So does, if there are any, what belongs to no agent.
    """
    pruned = Pruned(await cutoff_for(db, older_than))
    batches = _Batches(pruned.cutoff, dead_letters, timed_out, unrouted, dry_run, spared)

    async def take(kind: _Statements, lot: _Lot, kept: Counter[str]) -> _Lot:
        """Returns what was busy."""
        if lot.root:
            return await take_tree(lot)
        if not lot.units:
            return lot
        verdicts = await remove(kind, lot.units)
        busy = [unit for unit in lot.units if "busy" in map(verdicts.get, unit)]
        again = set(chain(*busy))
        kept.update(reason for id, reason in verdicts.items() if reason and id not in again)
        return _Lot(busy)

    async def take_tree(tree: _Lot) -> _Lot:
        verdicts: Verdicts = {}
        for part in tree.units:
            verdicts |= await db.transact(partial(batches.judge, _TASKS, part))
            await advance(0)
        reason, left = _reason(verdicts.values()), list(tree.units)
        while left and not reason:
            reason = _reason((await remove(_TASKS, left[:1], tree.root)).values())
            left = left if reason else left[1:]
            await advance(0)
        if reason == "busy":
            return _Lot(left, tree.root)
        if reason:
            pruned.kept_tasks.update(verdicts.get(id) or reason for id in chain(*left))
        return _Lot([])

    async def remove(kind: _Statements, units: list[Unit], root: str | None = None) -> Verdicts:
        verdicts, messages = await db.transact(partial(batches.take, kind, units, root=root))
        pruned.messages += messages
        pruned.tasks += list(verdicts.values()).count(None) if kind is _TASKS else 0
        return verdicts

    async def advance(count: int) -> None:
        if on_batch:
            await on_batch(count)

    for kind, lots, kept in (
        (_TASKS, _old_trees(db, pruned.cutoff), pruned.kept_tasks),
        (_MESSAGES, _old_messages(db, pruned.cutoff), pruned.kept_messages),
    ):
        busy = []
        async for lot in lots:
            busy.append(await take(kind, lot, kept))
            await advance(lot.size)
        for pause in _PAUSES:
            if any(lot.units for lot in busy):
                await asyncio.sleep(pause)
                busy = [await take(kind, lot, kept) for lot in busy]
        kept.update("busy" for lot in busy for _ in range(lot.size))
    while not dry_run and await _by_index(db, sql.delete_loose_rows, pruned.cutoff, spared):
        pass
    return pruned


async def _by_index(db: Database, statement: str, *args: object) -> list[asyncpg.Record]:
    async def work(connection: Connection) -> list[asyncpg.Record]:
        await connection.execute(sql.yield_locks_and_use_indexes)
        return await connection.fetch(statement, *args)

    return await db.transact(work)


async def _old_trees(db: Database, cutoff: datetime) -> AsyncIterator[_Lot]:
    after = (datetime.min.replace(tzinfo=UTC), "")
    while page := await _by_index(db, sql.old_tasks, cutoff, *after, _MESSAGES_A_BATCH):
        after = page[-1]["created_at"], page[-1]["task_id"]
        small = []
        for root in (task for task in page if task["is_root"]):
            tree = await _by_index(db, sql.tree, root["task_id"], _MESSAGES_A_BATCH) if root["has_children"] else [root]
            parts = [list(chain(*units)) for units in _batched([task] for task in tree)]
            if len(parts) > 1:
                yield _Lot(parts, root["task_id"])
            else:
                small.append(tree)
        for units in _batched(small):
            yield _Lot(units)


def _batched(groups: Iterable[list[asyncpg.Record]]) -> Iterator[list[Unit]]:
    """Fills transactions with these groups of tasks, and splits none."""
    batch: list[Unit] = []
    tasks = messages = 0
    for group in groups:
        batch.append([task["task_id"] for task in group])
        tasks += len(group)
        messages += sum(task["size"] for task in group)
        if tasks >= _TASKS_A_BATCH or messages >= _MESSAGES_A_BATCH:
            yield batch
            batch, tasks, messages = [], 0, 0
    if batch:
        yield batch


def _reason(verdicts: Iterable[str | None]) -> str | None:
    return min(filter(None, verdicts), key=_REASONS.index, default=None)


def _shared(verdicts: Verdicts, units: list[Unit]) -> Verdicts:
    """Keeps all of a unit if any of it stays. An id with no verdict is gone already."""
    shared: Verdicts = {}
    for unit in units:
        reason = _reason(map(verdicts.get, unit))
        shared |= {id: verdicts[id] or reason for id in unit if id in verdicts}
    return shared


async def _old_messages(db: Database, cutoff: datetime) -> AsyncIterator[_Lot]:
    """Positions follow time only roughly, so the reading goes on until a whole page is young."""
    position = 0
    while True:
        ((position, has_old, ids),) = await _by_index(db, sql.old_messages, cutoff, position, _MESSAGES_A_BATCH)
        if not has_old:
            return
        yield _Lot([[id] for id in ids or ()])


@dataclass(frozen=True)
class _Batches:
    cutoff: datetime
    dead_letters: bool
    timed_out: bool
    unrouted: bool
    dry_run: bool
    spared: Sequence[str] = ()

    async def take(
        self, kind: _Statements, units: list[Unit], connection: Connection, root: str | None = None
    ) -> tuple[Verdicts, int]:
        """Returns the verdicts, and how many messages went. A part of a tree stays if its `root` has new work."""
        verdicts = _shared(await self.judge(kind, list(chain(*units)), connection), units)
        if root and await connection.fetchval(sql.is_unfinished, root):
            return dict.fromkeys(verdicts, "unfinished"), 0
        free = [id for id, kept in verdicts.items() if kept is None]
        if not free:
            return verdicts, 0
        if self.dry_run:
            count = await connection.fetchval(sql.count_messages_of_tasks, free) if kind is _TASKS else len(free)
            return verdicts, count
        await connection.execute(sql.hold_off_routing)
        dead = await connection.fetch(kind.lock_dead_letters, free) if self.dead_letters else []
        locked = [id for (id,) in await connection.fetch(kind.lock, free)]
        # The locked ids are judged again, in a snapshot taken with the locks held.
        final = await self.judge(kind, locked, connection)
        if kind is _TASKS:
            final |= {id: final.get(id) or "busy" for (id,) in await connection.fetch(sql.parents_of_others, free)}
        verdicts = _shared(verdicts | {id: final.get(id, "busy") for id in free}, units)
        if holders := [row["id"] for row in dead if row["held"] and verdicts[row["owner"]] is None]:
            await connection.execute(sql.free_mailboxes, holders)
        return verdicts, await connection.fetchval(kind.delete, [id for id in free if verdicts[id] is None])

    async def judge(self, kind: _Statements, ids: list[str], connection: Connection) -> Verdicts:
        await connection.execute(sql.yield_locks_and_use_indexes)
        also = self.dead_letters, self.timed_out, self.unrouted
        rows = await connection.fetch(kind.judge, ids, self.cutoff, *also, self.spared)
        return {row["id"]: row["kept"] for row in rows}
