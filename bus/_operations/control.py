"""Cancelling, pausing, resuming, funding and signalling a task, each with what came of it."""

from typing import Any, NamedTuple

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.addressing import new_id
from postbus._model.errors import InvalidInput, PostbusError, no_such_task
from postbus._model.json_text import json_value
from postbus._model.policies import Budget, money

sql = Statements(__file__)

BUDGET_PARTS = ("messages", "tokens", "cost")


class Change(NamedTuple):
    task_id: str
    status: str
    changed: bool


class Signal(NamedTuple):
    """The arguments of the statement `send_signal`."""

    task_id: str
    name: str
    value: str  # JSON
    id: str

    @classmethod
    def checked(cls, task_id: str, name: str, value: str, id: str | None) -> "Signal":
        name = checks.text("A signal's name", name, checks.MAX_NAME_BYTES)
        return cls(checks.text("The task id", task_id), name, value, new_id() if id is None else checks.text("id", id))


class Signalled(NamedTuple):
    id: str
    awaited: list[str]  # the names that the task was waiting for


async def status(db: Database, task_id: str) -> str:
    found: str | None = await db.value(sql.task_status, checks.text("The task id", task_id))
    if found is None:
        raise no_such_task(task_id)
    return found


async def cancel(db: Database, task_id: str, *, may_have_ended: bool = False) -> Change:
    await status(db, task_id)
    changed = await db.value(sql.cancel_task, task_id)
    # Should this process die here, the sweeper withdraws the rest.
    while await db.value(sql.withdraw_task_batch, task_id, deadline=60):
        pass
    return Change(task_id, await _status_after(db, task_id, None if may_have_ended else "cancelled"), changed)


async def pause(db: Database, task_id: str, *, may_have_ended: bool = False) -> Change:
    before = await status(db, task_id)
    await _set_pause(db, task_id, True)
    return Change(task_id, await _status_after(db, task_id, None if may_have_ended else "paused"), before != "paused")


async def resume(db: Database, task_id: str) -> Change:
    await status(db, task_id)
    changed = await _set_pause(db, task_id, False)
    if await db.value(sql.is_over_budget, task_id):
        raise PostbusError(
            f"Task {task_id!r} stays paused because its budget is spent. "
            "Raise it with `postbus budget` or task.set_budget."
        )
    return Change(task_id, await status(db, task_id), changed)


async def set_budget(db: Database, task_id: str, limits: Budget) -> None:
    if not isinstance(limits, Budget) or limits == Budget():
        raise InvalidInput("The budget names no limit; pass a Budget with messages, tokens or cost.")
    named = ", ".join(f"{name} {value}" for name, value in vars(limits).items() if value is not None)
    cost = None if limits.cost is None else money("cost", limits.cost)

    async def change(connection: Connection) -> None:
        if not await connection.fetchval(sql.set_budget, task_id, limits.messages, limits.tokens, cost):
            raise no_such_task(task_id)
        await connection.execute(sql.log_and_apply_pause, task_id, "budget set", named)

    await db.transact(change)


async def budget(db: Database, task_id: str, limits: Budget) -> dict[str, Any]:
    """Sets the limits that are named, if any, and returns them all with what is spent."""
    checks.text("The task id", task_id)
    if limits != Budget():
        await set_budget(db, task_id, limits)
    now = await status(db, task_id)
    (row,) = await db.fetch(sql.budget, task_id)
    parts = {part: {"spent": row[f"spent_{part}"], "limit": row[f"max_{part}"]} for part in BUDGET_PARTS}
    return {"task_id": task_id, "status": now, **parts}


async def send_signal(db: Database, signal: Signal) -> None:
    """Needs no more than a publisher's rights."""
    if not await db.value(sql.send_signal, *signal):
        raise no_such_task(signal.task_id)


async def signal(db: Database, task_id: str, name: str, value: str, id: str | None = None) -> Signalled:
    """Sends JSON that a person wrote, and says what the task was waiting for."""
    checked = Signal.checked(task_id, name, json_value("The value", value), id)
    awaited = await db.value(sql.awaited_signals, task_id)  # first, since a worker may take the signal at once
    await send_signal(db, checked)
    return Signalled(checked.id, awaited or [])


async def answer_wait(db: Database, delivery_id: int, step: str, value: str) -> None:
    """Sends JSON to one wait. A wait that is over refuses it, where a plain signal would queue and answer the next."""
    checks.text("The step", step, 8 * checks.MAX_ID_BYTES)
    text = json_value("The value", value)

    async def send(connection: Connection) -> None:
        await connection.execute(sql.lock_answers, delivery_id)
        if not await connection.fetchval(sql.signal_if_open, delivery_id, step, text, new_id()):
            raise PostbusError("Nothing was sent: this wait has been answered, or has ended.")

    await db.transact(send)


async def _set_pause(db: Database, task_id: str, paused: bool) -> bool:
    async def change(connection: Connection) -> bool:
        if not await connection.fetchval(sql.set_pause, task_id, paused):
            return False
        await connection.execute(sql.log_and_apply_pause, task_id, "paused" if paused else "resumed", None)
        return True

    return await db.transact(change)


async def _status_after(db: Database, task_id: str, required: str | None) -> str:
    found = await status(db, task_id)
    if required not in (None, found):
        raise PostbusError(f"Task {task_id!r} has already ended, and stays {found}.")
    return found
