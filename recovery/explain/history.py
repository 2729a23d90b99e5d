"""All that happened in a task, as plain data: messages, each with its deliveries, steps and failures."""

import json
from collections import defaultdict
from functools import partial
from typing import Any, TypeAlias

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import no_such_task
from postbus.recovery.explain.children import children_of, joins_of

sql = Statements(__file__)

Row: TypeAlias = dict[str, Any]


async def history(db: Database, task_id: str, tenant: str | None = None) -> Row:
    """The messages are a flat list in the order of publishing, which `caused_by` links into a tree.

    To a `tenant`, another's task is missing, and no worker is named.
    """
    task = await db.in_snapshot(partial(_history, task_id=checks.text("The task id", task_id)))
    if tenant is None:
        return task
    if task["tenant"] != tenant:
        raise no_such_task(task_id)
    for message in task["messages"]:
        for delivery in message["deliveries"]:
            for row in (delivery, *delivery["failures"]):
                row["worker"] = None
    return task


async def _history(connection: Connection, task_id: str) -> Row:
    async def read(statement: str) -> list[Row]:
        return [dict(row) for row in await connection.fetch(statement, task_id)]

    await connection.execute(sql.use_indexes)
    if not (tasks := await read(sql.history_task)):
        raise no_such_task(task_id)
    messages, deliveries = await read(sql.history_messages), await read(sql.history_deliveries)
    pending = {
        (row.pop("message_id"), row.pop("agent"), row.pop("key")): row for row in await read(sql.history_pending)
    }
    joins = await joins_of(connection, task_id)
    steps = [step | {"join": joins.get((step["delivery_id"], step["name"]))} for step in await read(sql.history_steps)]
    steps_of = _grouped(steps, "delivery_id")
    # A corrected payload gives one delivery two messages. Failures stay with theirs, steps with the last.
    failures_of = _grouped(await read(sql.history_failures), "delivery_id", "message_id")
    for delivery in deliveries:
        delivery_id, message_id = delivery.pop("delivery_id"), delivery["message_id"]
        delivery["run_at"] = None
        if delivery["status"] is None:
            delivery |= pending[message_id, delivery["agent"], delivery["key"]]
        was_replaced = (delivery["reason"] or "").startswith("replaced by ")
        delivery["steps"] = [] if was_replaced else steps_of[delivery_id,]
        delivery["failures"] = failures_of[delivery_id, message_id]
    deliveries_of = _grouped(deliveries, "message_id")
    for message in messages:
        message["deliveries"] = deliveries_of[message["message_id"],]
    return tasks[0] | {
        "progress": json.loads(tasks[0]["progress"] or "null"),
        "children": await children_of(connection, task_id),
        "undos": await read(sql.undos),
        "messages": messages,
        "log": await read(sql.history_log),
    }


def _grouped(rows: list[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.pop(column) for column in columns)].append(row)
    return groups
