"""Publishes messages that arrive as JSON text, with no class to check them."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import addressing, checks, origins
from postbus._model.checks import Duration
from postbus._model.errors import Conflict, InvalidInput
from postbus._model.json_text import json_object
from postbus._model.policies import Budget
from postbus._model.rows import MessageRow, deadline_for, weight

sql = Statements(__file__)
_BATCH = 2000


class Draft(NamedTuple):
    """A message as far as it is known."""

    type: str | None
    payload: str | None
    topic: str | None = None
    key: str | None = None
    id: str | None = None
    task_id: str | None = None
    to: str | None = None
    starts_task: bool = False
    deadline: Duration | datetime | None = None
    budget: Budget | None = None
    delay: float | None = None
    priority: int | None = None
    trace: str | None = None  # see _model/trace_context.py
    inherits_key: bool = False
    parent: str | None = None  # of the task that it starts
    detached: bool = False  # asks for no parent
    tenant: str | None = None

    def traced(self, trace: str | None) -> "Draft":
        """Keeps its own trace, else takes this one."""
        return self._replace(trace=self.trace or trace)

    def row(self) -> MessageRow:
        content = (type_name(self.type), json_object("The payload", self.payload or ""))
        address = {name: getattr(self, name) for name in ("topic", "key", "to", "delay", "priority", "tenant")}
        if not self.starts_task:
            row = addressing.addressed(content, id=self.id, task_id=self.task_id, **address)
        elif self.id is not None:
            raise InvalidInput("A task's first message takes its id from the task; give a task_id instead of an id.")
        else:
            task_id = addressing.new_id() if self.task_id is None else self.task_id
            row = addressing.starting(
                content, task_id=task_id, deadline=self.deadline, budget=self.budget, parent=self.parent, **address
            )
        row = origins.for_id(self.task_id if self.starts_task else self.id, row, None, inherits_key=self.inherits_key)
        return row._replace(trace=self.trace).with_settings(untyped=True)


class Receipt(NamedTuple):
    """Describes the stored message, which for a duplicate is the first with that id."""

    message_id: str
    task_id: str | None
    duplicate: bool
    unrouted: bool


def type_name(value: object) -> str:
    name = checks.text("type", value, checks.MAX_NAME_BYTES)
    if "*" in name:
        raise InvalidInput(f"The type {name!r} is also a topic, so remove the * from it.")
    return name


async def is_old_message(db: Database, message_id: str) -> bool:
    """Whether a message has that id, and revision 0002 may have stored it."""
    return bool(await db.value(sql.is_old_message, message_id))


async def publish(db: Database, rows: list[MessageRow], on_progress: Callable[[int], object] = int) -> list[Receipt]:
    """Commits all or none. Returns a receipt for each row. Raises Conflict."""

    async def relay(connection: Connection) -> list[Receipt]:
        await connection.execute(sql.limit_publishing)
        receipts, seen = [], set()
        for first in range(0, len(rows), _BATCH):
            batch = rows[first : first + _BATCH]
            await connection.execute(sql.relay, batch)
            stored = {row[0]: row for row in await connection.fetch(sql.receipts, [row.message_id for row in batch])}
            for row in batch:
                message_id, task_id, is_new, unrouted, tenant = stored[row.message_id]
                # A CloudEvent's content is not compared, so the statement took another tenant's for a duplicate.
                if tenant != (row.tenant or "") and (row.tenant or task_id is None or task_id != row.task_id):
                    raise Conflict(await connection.fetchval(sql.taken_by_another, message_id, row.task_id))
                receipts.append(Receipt(message_id, task_id, not is_new or message_id in seen, unrouted))
                seen.add(message_id)
            on_progress(len(receipts))
        return receipts

    return await db.transact(relay, deadline_for(10 * weight(rows)))  # with room for a wide fan-out
