"""Lists messages, and reads one."""

import re
from time import monotonic
from typing import Any

import asyncpg

from postbus._db.database import Database
from postbus._model.errors import NotFound
from postbus._operations.exact_json import raw
from postbus._operations.reading.paging import LISTED_BYTES, Page, Query, bad_cursor, containing, filter_text

# An index for each filter would slow every publish. So a page reads back through windows of positions
# until it is full or its time is up.
_WINDOW = 25_000
_SECONDS = 0.12
_FEW = 5000

_COLUMNS = "message_id, task_id, type, topic, key, sender, recipient, caused_by, priority, published_at"
_SHOWN = (*_COLUMNS.split(", "), "payload_bytes")
LISTED = f"""
position, {_COLUMNS},
octet_length(payload) AS payload_bytes, CASE WHEN octet_length(payload) <= {LISTED_BYTES} THEN payload END AS payload
"""
_WITH_STATUS = {
    "pending": "SELECT message_id FROM postbus._deliveries WHERE state <> 'dead'",
    "dead": "SELECT message_id FROM postbus._deliveries WHERE state = 'dead'",
    "withdrawn": "SELECT message_id FROM postbus._withdrawn",
    "unrouted": "SELECT message_id FROM postbus._unrouted",
}
_FOUND = 'message_id ILIKE {0} OR left(payload, 200) COLLATE "C" ILIKE {0}'
_NEWEST = f"""
SELECT {LISTED} FROM postbus.outbox
WHERE position = ANY (array(SELECT position FROM postbus.outbox WHERE {{}} ORDER BY position {{}} DESC LIMIT {{}}))
ORDER BY position DESC
"""
_BELOW = "SELECT max(position) FROM postbus.outbox WHERE position < $1"
_DELIVERIES = """
SELECT agent, key, 'handled' AS status, attempts, reply, NULL AS error FROM postbus.inbox WHERE message_id = $1
UNION ALL
SELECT agent, key, 'dead', attempts, NULL, error FROM postbus.dead_letters WHERE message_id = $1
UNION ALL
SELECT agent, key, 'withdrawn', attempts, NULL, reason FROM postbus._withdrawn WHERE message_id = $1
UNION ALL
SELECT agent, key, status, attempts, NULL, NULL FROM postbus.pending WHERE message_id = $1 AND {}
ORDER BY agent, key
"""


async def list_messages(
    db: Database,
    *,
    task_id: str | None = None,
    type: str | None = None,
    topic: str | None = None,
    key: str | None = None,
    sender: str | None = None,
    status: str | None = None,
    search: str | None = None,
    limit: int = 50,
    cursor: str | None = None,
) -> Page:
    """The newest first. With any filter except `task_id`, a page may be short and yet not the last."""
    if cursor is not None and not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise bad_cursor()
    give_up_at, query = monotonic() + _SECONDS, Query()
    for column, value in {"task_id": task_id, "type": type, "topic": topic, "key": key, "sender": sender}.items():
        if value is not None:
            query.where(f"{column} = {{}}", filter_text(column, value))
    if search:
        query.where(_FOUND, containing(search))
    is_indexed = task_id is not None
    if status is not None:
        ids = await db.value(f"SELECT array({_WITH_STATUS[status]} LIMIT {_FEW})")
        if len(ids) < _FEW:
            query.where("message_id = ANY ({})", ids)
            is_indexed = True
        else:
            query.where(f"(message_id IN ({_WITH_STATUS[status]})) IS TRUE")  # a hashed filter, not a join

    rows: list[asyncpg.Record] = []
    top = await db.value(_BELOW, int(cursor or 2**62))
    while top is not None:
        bottom = 0 if is_indexed else top - _WINDOW
        # With "+ 0" the planner cannot walk all positions in the hope of meeting a task's messages soon.
        condition = f"{query.condition} AND position{' + 0' * is_indexed} BETWEEN {bottom} AND {top}"
        rows += await query.fetch(db, _NEWEST.format(condition, "+ 0" * is_indexed, limit + 1 - len(rows)))
        if len(rows) > limit:
            return Page([described(row) for row in rows[:limit]], str(rows[limit - 1]["position"]))
        top = await db.value(_BELOW, bottom)
        if monotonic() > give_up_at:
            break
    return Page([described(row) for row in rows], None if top is None else str(top + 1))


async def get_message(db: Database, message_id: str) -> dict[str, Any]:
    """With its whole payload, and what became of it at each agent."""
    filter_text("The message id", message_id)
    rows = await db.fetch(f"SELECT {LISTED}, payload AS whole FROM postbus.outbox WHERE message_id = $1", message_id)
    if not rows:
        raise NotFound(f"There is no message {message_id!r}.")
    task_id = rows[0]["task_id"]
    # Unfinished deliveries have an index by task, and none by message.
    in_task = ("task_id IS NULL",) if task_id is None else ("task_id = $2", task_id)
    deliveries = await db.fetch(_DELIVERIES.format(in_task[0]), message_id, *in_task[1:])
    return described(rows[0]) | {
        "payload": raw(rows[0]["whole"]),
        "deliveries": [dict(row) | {"reply": raw(row["reply"])} for row in deliveries],
    }


def described(row: asyncpg.Record) -> dict[str, Any]:
    return {name: row[name] for name in _SHOWN} | {"payload": raw(row["payload"])}
