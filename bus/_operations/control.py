"""Cancelling, pausing, resuming, funding and signalling a task, each with what came of it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.addressing import new_id
from postbus._model.errors import PostbusError
from postbus._model.json_text import json_value
from postbus._model.policies import Budget
from postbus._operations import task_control

sql = Statements(__file__)

BUDGET_PARTS = ("messages", "tokens", "cost")

# Messages are counted only under a limit.
_BUDGET = """
SELECT max_messages, CASE WHEN max_messages IS NOT NULL THEN spent_messages END AS spent_messages,
    max_tokens, spent_tokens, max_cost, spent_cost
FROM postbus._tasks WHERE task_id = $1
"""
_AWAITED = """
SELECT array_agg(DISTINCT s.awaits) FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id
WHERE s.task_id = $1 AND s.kind = 'signal' AND s.status = 'waiting'
"""


class Change(NamedTuple):
    task_id: str
    status: str
    changed: bool


class Signalled(NamedTuple):
    id: str
    awaited: list[str]  # the names that the task was waiting for


async def cancel(db: Database, task_id: str) -> Change:
    return _unless_ended(await _change(db, task_id, task_control.cancel), "cancelled")


async def pause(db: Database, task_id: str) -> Change:
    before = await task_control.status(db, checks.text("The task id", task_id))
    return _unless_ended(await _change(db, task_id, task_control.pause), "paused")._replace(changed=before != "paused")


async def resume(db: Database, task_id: str) -> Change:
    return await _change(db, task_id, task_control.resume)


async def budget(db: Database, task_id: str, limits: Budget) -> dict[str, Any]:
    """Sets the limits that are named, and returns them all with what is spent."""
    checks.text("The task id", task_id)
    if limits != Budget():
        await task_control.set_budget(db, task_id, limits)
    status = await task_control.status(db, task_id)
    (row,) = await db.fetch(_BUDGET, task_id)
    parts = {part: {"spent": row[f"spent_{part}"], "limit": row[f"max_{part}"]} for part in BUDGET_PARTS}
    return {"task_id": task_id, "status": status, **parts}


async def signal(db: Database, task_id: str, name: str, value: str, id: str | None = None) -> Signalled:
    """`value` is JSON text."""
    checks.text("The task id", task_id)
    checks.text("The signal's name", name, checks.MAX_NAME_BYTES)
    signal_id = new_id() if id is None else checks.text("id", id)
    text = json_value("The value", value)
    awaited = await db.value(_AWAITED, task_id)  # first, since a worker may take the signal at once
    if not await db.value("SELECT postbus._send_signal($1, $2, $3, $4)", task_id, name, text, signal_id):
        raise task_control.no_such_task(task_id)
    return Signalled(signal_id, awaited or [])


async def _change(db: Database, task_id: str, action: Callable[[Database, str], Awaitable[bool]]) -> Change:
    changed = await action(db, checks.text("The task id", task_id))
    return Change(task_id, await task_control.status(db, task_id), changed)


def _unless_ended(change: Change, wanted: str) -> Change:
    if change.status != wanted:
        raise PostbusError(f"Task {change.task_id!r} has already ended, and stays {change.status}.")
    return change
