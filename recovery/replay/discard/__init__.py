"""Gives deliveries up. They move to the `withdrawn` view, and their messages stay."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.addressing import UNDO
from postbus._model.errors import InvalidInput
from postbus.recovery._results import Selected
from postbus.recovery._wording import command, counted
from postbus.recovery.replay import advice
from postbus.recovery.replay.selection import Selection, by_task, listing, record

sql = Statements(__file__)

_BATCH = 1000  # each mailbox costs a lock
_NAMED = 10


@dataclass(frozen=True)
class Discarded:
    deliveries: list[Selected]
    notes: list[str]
    dry_run: bool


async def discard(db: Database, *, pending: bool = False, dry_run: bool = False, **selectors: Any) -> Discarded:
    """Discards dead letters or, with `pending`, unfinished deliveries that are not running.

    `selectors` are the fields of a Selection. An undo is taken only if its message, its ref or its own task is named.
    """
    selection = Selection(**selectors)
    if selection.is_bulk and not (selection.is_by_ref or (selection.agent if pending else selection.failed)):
        raise InvalidInput("Name what to discard: tasks, one message, all that failed, or an agent's pending mail.")
    await db.transact(selection.named_tasks)  # raises for an unknown task or message
    matching = await db.transact(partial(selection.find, pending=pending))
    spared = [row for row in matching if _is_an_unnamed_undo(row, selection)]
    found = [row for row in matching if not _is_an_unnamed_undo(row, selection)]

    async def withdraw(batch: list[asyncpg.Record], connection: Connection) -> list[asyncpg.Record]:
        await connection.execute(sql.lock_mailboxes, [row["id"] for row in batch])
        rows = await selection.lock(connection, [row["ref"] for row in batch], pending=pending)
        await record(connection, "discarded", by_task(rows))
        await connection.execute(sql.withdraw, [row["id"] for row in rows], "discarded")
        return rows

    gone = found if dry_run else []
    for start in () if dry_run else range(0, len(found), _BATCH):
        gone += await db.transact(partial(withdraw, found[start : start + _BATCH]))
    notes = await db.transact(partial(advice.left_out, selection=selection, covered=[*gone, *spared]))
    notes += await db.transact(partial(_undos_given_up, rows=gone))
    if pending:
        notes += await db.transact(partial(_clean_ups_skipped, rows=gone))
    if spared:
        one = command("discard", message=spared[0]["message_id"], pending=pending)
        notes.append(f"Left out: {counted(len(spared), 'undo')}. To give one up, name its task or its message: {one}")
    return Discarded([Selected(**listing(row)) for row in gone], notes, dry_run)


def _is_an_unnamed_undo(row: asyncpg.Record, selection: Selection) -> bool:
    is_named = selection.message_id is not None or selection.is_by_ref or row["task_id"] in selection.task_ids
    return row["message_id"].startswith(UNDO) and not is_named


async def _clean_ups_skipped(connection: Connection, rows: list[asyncpg.Record]) -> list[str]:
    begun = await connection.fetch(sql.with_stored_steps, [row["id"] for row in rows])
    notes = [
        f"{agent} has stored steps, and a discard runs no clean-up and no undo for them."
        + (f" Cancelling its task in place of the discard would: {command('cancel', task_id)}" if task_id else "")
        for agent, task_id in begun[:_NAMED]
    ]
    return notes + [f"And {len(begun) - _NAMED:,} more like these."] * (len(begun) > _NAMED)


async def _undos_given_up(connection: Connection, rows: list[asyncpg.Record]) -> list[str]:
    ids = list(dict.fromkeys(row["message_id"] for row in rows if row["message_id"].startswith(UNDO)))
    notes = [
        f"This gives up an undo of task {task_id!r}, so what its step did stays done: {type} {payload}"
        for task_id, type, payload in await connection.fetch(sql.describe_messages, ids[:_NAMED])
    ]
    return notes + [f"And {len(ids) - _NAMED:,} more like these."] * (len(ids) > _NAMED)
