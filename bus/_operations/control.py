"""Cancelling, pausing, resuming and funding a task, each with what came of it."""

from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, get_args

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, PostbusError, no_such_task
from postbus._model.policies import Budget, money
from postbus._operations import audit, prices
from postbus._operations.reading.statuses import CancellableStatus

sql = Statements(__file__)

BUDGET_PARTS = ("messages", "tokens", "cost")
LOOP_REMEDY = (
    "If that is a fault, cancel the task. If it is meant, give it a budget of messages, or resume it with no bound."
)
_BATCH = 200  # tasks that one transaction cancels. Workers wait for their rows meanwhile.


class Change(NamedTuple):
    task_id: str
    status: str | None  # None if there is no such task
    changed: bool


async def status(db: Database, task_id: str) -> str:
    found: str | None = await db.value(sql.task_status, checks.text("The task id", task_id))
    if found is None:
        raise no_such_task(task_id)
    return found


async def cancel(db: Database, task_id: str, *, if_status: str | None = None, may_have_ended: bool = False) -> Change:
    (change,) = await cancel_many(db, [task_id], if_status=if_status)
    return _checked(change, may_have_ended or change.changed or change.status == "cancelled")


async def cancel_many(db: Database, task_ids: Iterable[str], *, if_status: str | None = None) -> list[Change]:
    """Of a task that has ended, stops what is outstanding. With `if_status`, leaves those that have another by now."""
    if if_status not in (None, *get_args(CancellableStatus)):
        statuses = ", ".join(get_args(CancellableStatus))
        raise InvalidInput(f"No {if_status!r} task can be cancelled by its status; pass one of: {statuses}.")
    ids = list(dict.fromkeys(checks.text("The task id", task_id) for task_id in task_ids))

    async def end(batch: list[str], connection: Connection) -> list[str]:
        # The statuses are read after the wait for these locks, and so are not out of date by its length.
        await connection.execute(sql.lock_tasks, batch)
        ended: list[str] = await connection.fetchval(sql.cancel_tasks, batch, if_status)
        if ended:
            await audit.record(connection, "cancelled", {task_id: {"status": if_status} for task_id in ended})
        return ended

    changes = []
    for start in range(0, len(ids), _BATCH):
        batch = ids[start : start + _BATCH]
        ended = await db.transact(partial(end, batch))
        while await db.value(sql.halt_batch, batch, deadline=60):  # should this process die, the sweeper goes on
            pass
        found = await db.fetch(sql.statuses_of_tasks, batch)
        changes += [Change(task_id, status, task_id in ended) for task_id, status in found]
    return changes


async def pause(db: Database, task_id: str) -> Change:
    change, is_paused = await try_to_pause(db, task_id)
    return _checked(change, is_paused)


async def try_to_pause(db: Database, task_id: str) -> tuple[Change, bool]:
    """Of a task that has ended, pauses what is outstanding. Also returns whether the task is paused now."""
    is_set = await _set_pause(db, checks.text("The task id", task_id), True)
    funds = await _funds(db, task_id)
    had_a_cause = any(funds[each] for each in ("over_budget", "lacks_price", "loop_found", "paused_ancestor"))
    return Change(task_id, funds["status"], is_set and not had_a_cause), funds["is_paused"]


async def resume(db: Database, task_id: str) -> Change:
    await status(db, task_id)
    changed = await _set_pause(db, task_id, False)
    funds = await _funds(db, task_id)
    if funds["is_paused"] and funds["over_budget"]:
        raise PostbusError(
            f"Task {task_id!r} stays paused because its budget is spent: {spent_text(funds)}. "
            "Raise it with `postbus budget` or task.set_budget."
        )
    if funds["is_paused"] and funds["lacks_price"]:
        raise PostbusError(f"Task {task_id!r} stays paused. {_price_needed(funds)}")
    if funds["is_paused"] and funds["paused_ancestor"]:
        raise PostbusError(f"Task {task_id!r} stays paused. {_held_by_ancestor(funds)}")
    return Change(task_id, funds["status"], changed)


async def set_budget(db: Database, task_id: str, limits: Budget) -> dict[str, Any]:
    """Sets the limits that are named, and returns the whole `budget`."""
    checks.text("The task id", task_id)
    if not isinstance(limits, Budget) or limits == Budget():
        raise InvalidInput("The budget names no limit; pass a Budget with messages, tokens or cost.")
    cost = None if limits.cost is None else money("cost", limits.cost)

    async def change(connection: Connection) -> None:
        if not await connection.fetchval(sql.set_budget, task_id, limits.messages, limits.tokens, cost):
            raise no_such_task(task_id)
        await connection.execute(sql.apply_pause, task_id)
        await audit.record(connection, "budget set", {task_id: vars(limits)})

    await db.transact(change)
    return await budget(db, task_id)


async def budget(db: Database, task_id: str) -> dict[str, Any]:
    """Each limit with what is spent. If the task is paused, `paused_because` has each cause with its remedy."""
    funds = await _funds(db, checks.text("The task id", task_id))
    causes = [
        funds["over_budget"] and f"Its budget is spent: {spent_text(funds)}. Set a limit above what is spent.",
        funds["lacks_price"] and _price_needed(funds),
        funds["loop_found"] and f"{funds['loop_found']} {LOOP_REMEDY}",
        funds["paused_by_hand"] and "Someone paused it. It needs to be resumed.",
        funds["paused_ancestor"] and _held_by_ancestor(funds),
    ]
    because = " ".join(filter(None, causes)) if funds["is_paused"] else None
    parts = {part: {"spent": funds[f"spent_{part}"], "limit": funds[f"max_{part}"]} for part in BUDGET_PARTS}
    for part, figures in parts.items():
        if figures["limit"] is not None and funds[f"forgiven_{part}"]:
            figures["forgiven"] = funds[f"forgiven_{part}"]
    return {"task_id": task_id, "status": funds["status"], "paused_because": because, **parts}


def _price_needed(funds: asyncpg.Record) -> str:
    return f"{prices.missing_text(funds['unpriced_model'])} State it with `postbus price` or bus.set_price."


def _held_by_ancestor(funds: asyncpg.Record) -> str:
    remedy = "Resume that task, or raise its budget."
    if funds["paused_ancestor"] == funds["root_id"] and funds["loop_of_root"]:
        remedy = f"{funds['loop_of_root']} {LOOP_REMEDY}"
    return f"Its ancestor {funds['paused_ancestor']!r} is paused. {remedy}"


async def _funds(db: Database, task_id: str) -> asyncpg.Record:
    if not (rows := await db.fetch(sql.budget, task_id)):
        raise no_such_task(task_id)
    return rows[0]


def spent_parts(task: asyncpg.Record) -> dict[str, tuple[Any, Any]]:
    """What is used and the limit, for each part that pauses the task. The rule is that of _tasks.over_budget."""
    amounts = {
        part: ((task[f"spent_{part}"] or 0) - task[f"forgiven_{part}"], task[f"max_{part}"]) for part in BUDGET_PARTS
    }
    return {
        part: (used, limit)
        for part, (used, limit) in amounts.items()
        if limit is not None and (used > limit if part == "messages" else used >= limit)
    }


def spent_text(task: asyncpg.Record) -> str:
    return "; ".join(
        f"{part} {figure(used)} of {figure(limit)}" + (" since it was stopped" if task[f"forgiven_{part}"] else "")
        for part, (used, limit) in spent_parts(task).items()
    )


def figure(amount: Decimal | int) -> str:
    """With all its digits, and never an exponent."""
    return f"{Decimal(amount):,f}"


async def _set_pause(db: Database, task_id: str, paused: bool) -> bool:
    async def change(connection: Connection) -> bool:
        if not await connection.fetchval(sql.set_pause, task_id, paused):
            return False
        await connection.execute(sql.apply_pause, task_id)
        await audit.record(connection, "paused" if paused else "resumed", {task_id: {}})
        return True

    return await db.transact(change)


def _checked(change: Change, is_well: bool) -> Change:
    if change.status is None:
        raise no_such_task(change.task_id)
    if not is_well:
        raise PostbusError(f"Task {change.task_id!r} has already ended, and stays {change.status}.")
    return change
