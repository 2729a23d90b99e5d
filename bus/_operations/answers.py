"""Sending a signal to a task, and an answer to one wait."""

import json
import re
from typing import Any, NamedTuple

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks, schemas
from postbus._model.addressing import new_id
from postbus._model.errors import Conflict, InvalidInput, NotFound, PostbusError, TooLate, no_such_task
from postbus._model.json_text import json_value
from postbus._operations import audit

sql = Statements(__file__)

_WAIT_ID = re.compile(r"([0-9]{1,18})-[0-9a-f]{10}")
_WHERE_TO_LOOK = "`postbus waits` and the view postbus.waits list the open ones."
_REFUSALS = {
    "closed": f"its question has been answered, or has ended. {_WHERE_TO_LOOK}",
    "several": f"several questions are open under that name. Answer one by its id: {_WHERE_TO_LOOK}",
    "task ended": "the task has ended, so there is nothing left to approve.",
}


class Signal(NamedTuple):
    """The arguments of the statement `send_signal`."""

    task_id: str
    name: str
    value: str  # JSON
    id: str
    actor: str
    unset: str  # the value's mask, as JSON: see _model/origins.py
    tenant: str  # to which the task must belong, unless it is empty

    @classmethod
    def checked(
        cls, task_id: str, name: str, value: str, id: str | None, unset: Any = None, tenant: str | None = None
    ) -> "Signal":
        name = checks.text("A signal's name", name, checks.MAX_NAME_BYTES)
        id = new_id() if id is None else checks.text("id", id)
        return cls(
            checks.text("The task id", task_id), name, value, id, audit.actor(), json.dumps(unset or {}), tenant or ""
        )

    def require_sent(self, ending: str) -> None:
        """`ending` is what the statement returned."""
        if ending == "no task":
            raise no_such_task(self.task_id)
        if ending == "conflict":
            raise Conflict(
                f"The id {self.id!r} belongs to a signal {self.name!r} with another value. Nothing was sent. "
                "Give another value an id of its own; a repeat must be the same as the first."
            )
        if ending in _REFUSALS:
            error = PostbusError if ending == "several" else TooLate
            raise error(f"The signal {self.name!r} was not sent to {self.task_id!r}: {_REFUSALS[ending]}")


class Signalled(NamedTuple):
    id: str
    awaited: bool
    note: str | None  # why it may not do what was meant


async def send_signal(db: Database, signal: Signal) -> str:
    """Needs no more than a publisher's rights."""
    signal.require_sent(ending := str(await db.value(sql.send_signal, *signal)))
    return ending


async def is_old_signal(db: Database, task_id: str, name: str, id: str) -> bool:
    """Whether a signal has that id, and revision 0002 may have stored it."""
    return bool(await db.value(sql.is_old_signal, *Signal.checked(task_id, name, "", id)[:2], id))


async def signal(
    db: Database, task_id: str, name: str, value: str, id: str | None = None, tenant: str | None = None
) -> Signalled:
    """Sends JSON that a person wrote, and says what will become of it."""
    checked = Signal.checked(task_id, name, json_value("The value", value), id, tenant=tenant)
    waits = await db.fetch(sql.awaited_signals, task_id)  # first, since a worker may take the signal at once
    if await send_signal(db, checked) == "second":
        return Signalled(checked.id, False, "The question has an answer. This one counts only if that does not fit.")
    if types := [wait["schema"] for wait in waits if wait["name"] == name]:
        misfits, note = [schemas.misfit(schema, checked.value) for schema in set(types)], None
        if all(misfits):
            note = f"It may be set aside, as it does not fit the wait's type: {misfits[0]}."
        elif len(types) > 1:
            note = f"{len(types):,} waits have this name, and any one of them takes it. `postbus answer` chooses."
        return Signalled(checked.id, True, note)
    note = "Nothing waits for it now. It is kept for a ctx.wait_for, but answers no approval or Person."
    if others := sorted({wait["name"] for wait in waits}):
        note += f" The task waits for {', '.join(map(repr, others[:20]))}."
    return Signalled(checked.id, False, note)


async def answer(db: Database, wait_id: str, value: str, tenant: str | None = None) -> str:
    """Gives JSON to that one wait, and returns the id of its task. With `tenant`, another's wait is missing."""
    no_such_wait = NotFound(f"There is no wait {checks.text('The wait id', wait_id)!r}. {_WHERE_TO_LOOK}")
    if not (parts := _WAIT_ID.fullmatch(wait_id)):
        raise no_such_wait
    delivery_id, text, actor = int(parts[1]), json_value("The answer", value), audit.actor()
    if not (found := await db.fetch(sql.find_wait, delivery_id, wait_id, tenant)):
        raise no_such_wait
    step, schema = found[0]
    misfit = schemas.misfit(schema, text)

    async def send(connection: Connection) -> str:
        if not await connection.fetchval(sql.lock_wait, delivery_id, step, wait_id):
            raise no_such_wait
        (wait,) = await connection.fetch(sql.wait_standing, delivery_id, step)
        if reason := _why_closed(wait):
            raise TooLate(f"Nothing was sent: {reason}")
        if misfit:
            wanted = schemas.wanted(schema)
            raise InvalidInput(f"Nothing was sent, as the answer does not fit: {misfit}. It takes: {wanted}")
        await connection.execute(sql.store_answer, delivery_id, step, text, new_id(), actor, wait["now"])
        return str(wait["task_id"])

    return await db.transact(send)


def _why_closed(wait: asyncpg.Record) -> str | None:
    if wait["status"] == "done" or (wait["status"] == "waiting" and wait["has_answer"]):
        return f"this wait has been answered{' by ' + wait['actor'] if wait['actor'] else ''}."
    if wait["is_over"]:
        return f"task {wait['task_id']!r} has ended as {wait['outcome'] or 'timed_out'}."
    if wait["status"] == "timed_out" or wait["is_late"]:
        return "this wait has ended, as its time ran out."
    if wait["status"] != "waiting" or wait["state"] is None:
        return f"this wait has ended, as its handler no longer asks. {_WHERE_TO_LOOK}"
    if wait["state"] == "dead":
        return "the handler that asked is a dead letter. Replay it, and then answer."
    return None
