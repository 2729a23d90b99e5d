"""All that happened in a task, as plain data: messages, each with its deliveries, steps and failures."""

from collections import defaultdict
from typing import Any, TypeAlias

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._model import checks
from postbus._model.errors import no_such_task

Row: TypeAlias = dict[str, Any]


def _preview(column: str) -> str:
    return f"CASE WHEN length(left({column}, 201)) > 200 THEN left({column}, 197) || '...' ELSE {column} END"


_TASK = f"""
SELECT task_id, status, (SELECT {_preview("r.result")} FROM postbus._tasks r WHERE r.task_id = $1) AS result_preview,
    error, created_at, finished_at, deadline, tokens, cost
FROM postbus.tasks WHERE task_id = $1
"""
_MESSAGES = f"""
SELECT message_id, type, topic, key, recipient, sender, sender_key, caused_by, published_at,
    {_preview("payload")} AS payload_preview,
    EXISTS (SELECT FROM postbus._unrouted u WHERE u.message_id = m.message_id) AS unrouted
FROM postbus.outbox m WHERE task_id = $1 ORDER BY position
"""
_DELIVERIES = """
SELECT delivery_id, message_id, agent, key, 'handled' AS status, attempts, started_at, handled_at AS ended_at,
    worker, NULL AS reason
FROM postbus.inbox WHERE task_id = $1
UNION ALL
SELECT id, message_id, agent, key, CASE state WHEN 'dead' THEN 'dead' END, attempts, started_at, NULL, worker, NULL
FROM postbus._deliveries WHERE task_id = $1
UNION ALL
SELECT delivery_id, message_id, agent, key, 'withdrawn', attempts, NULL, withdrawn_at, NULL, reason
FROM postbus._withdrawn WHERE task_id = $1
ORDER BY delivery_id
"""
_PENDING = "SELECT message_id, agent, key, status, run_at FROM postbus.pending WHERE task_id = $1"
_STEPS = f"""
SELECT delivery_id, name, kind, status, {_preview("result")} AS result_preview, error, started_at, finished_at, wake_at
FROM postbus._steps WHERE task_id = $1 ORDER BY position
"""
_FAILURES = """
SELECT delivery_id, message_id, attempt, crashed, error, traceback, worker, started_at, failed_at
FROM postbus._failures WHERE task_id = $1 ORDER BY id
"""
_LOG = "SELECT at, event, detail FROM postbus._task_log WHERE task_id = $1 ORDER BY id"


async def history(db: Database, task_id: str) -> Row:
    """The messages are a flat list in the order of publishing, which `caused_by` links into a tree."""
    checks.text("The task id", task_id)

    async def read(connection: Connection) -> list[list[Row]]:
        queries = (_TASK, _MESSAGES, _DELIVERIES, _PENDING, _STEPS, _FAILURES, _LOG)
        return [[dict(row) for row in await connection.fetch(query, task_id)] for query in queries]

    tasks, messages, deliveries, pending, steps, failures, log = await in_snapshot(db, read)
    if not tasks:
        raise no_such_task(task_id)
    pending_by = {(row.pop("message_id"), row.pop("agent"), row.pop("key")): row for row in pending}
    steps_of = _grouped(steps, "delivery_id")
    # A corrected payload gives one delivery two messages. Failures stay with theirs, steps with the last.
    failures_of = _grouped(failures, "delivery_id", "message_id")
    for delivery in deliveries:
        delivery_id, message_id = delivery.pop("delivery_id"), delivery["message_id"]
        delivery["run_at"] = None
        if delivery["status"] is None:
            delivery |= pending_by[message_id, delivery["agent"], delivery["key"]]
        was_replaced = (delivery["reason"] or "").startswith("replaced by ")
        delivery["steps"] = [] if was_replaced else [_seen_from(delivery, step) for step in steps_of[delivery_id,]]
        delivery["failures"] = failures_of[delivery_id, message_id]
    deliveries_of = _grouped(deliveries, "message_id")
    for message in messages:
        message["deliveries"] = deliveries_of[message["message_id"],]
    return tasks[0] | {"messages": messages, "log": log}


def _grouped(rows: list[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.pop(column) for column in columns)].append(row)
    return groups


def _seen_from(delivery: Row, step: Row) -> Row:
    """Gives a step the status that the `steps` view shows."""
    if step["status"] == "started":
        is_running = delivery["worker"] and not delivery["ended_at"] and delivery["started_at"] <= step["started_at"]
        step["status"] = "running" if is_running else "outcome unknown"
    elif step["status"] == "waiting" and delivery["ended_at"]:
        step["status"] = "abandoned"
    return step
