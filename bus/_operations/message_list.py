"""Lists messages, and reads one."""

import re
from typing import Any

import asyncpg

from postbus._errors import NotFound
from postbus._operations.exact_json import raw
from postbus._operations.paging import LISTED_BYTES, Page, Query, bad_cursor, containing, filter_text
from postbus._storage.database import Database

# How many messages one page looks through for what no index finds.
SCANNED = 50_000

MESSAGE = """
message_id, task_id, type, topic, key, sender, recipient, caused_by, priority, published_at,
octet_length(payload) AS payload_bytes
"""
_LISTED = f"position, {MESSAGE}, CASE WHEN octet_length(payload) <= {LISTED_BYTES} THEN payload END AS payload"
_WITH_STATUS = {
    "pending": "message_id IN (SELECT message_id FROM postbus._deliveries WHERE state <> 'dead')",
    "dead": "message_id IN (SELECT message_id FROM postbus._deliveries WHERE state = 'dead')",
    "withdrawn": "message_id IN (SELECT message_id FROM postbus._withdrawn)",
    "unrouted": "position IN (SELECT position FROM postbus._unrouted)",
}
_FOUND = 'message_id ILIKE {0} OR left(payload, 200) COLLATE "C" ILIKE {0}'
_LAST_SCANNED = "SELECT position FROM postbus.outbox WHERE {} ORDER BY position DESC OFFSET {} LIMIT 1"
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
    """The newest first. With `key`, `sender` or `search` a page may be short, and yet not the last."""
    query = Query()
    for column, value in (("task_id", task_id), ("type", type), ("topic", topic)):
        if value is not None:
            query.where(f"{column} = {{}}", filter_text(column, value))
    if cursor is not None:
        if not re.fullmatch(r"[0-9]{1,18}", cursor):
            raise bad_cursor()
        query.where("position < {}", int(cursor))
    floor = None
    if search or key is not None or sender is not None:
        if last := await query.fetch(db, _LAST_SCANNED.format(query.condition, SCANNED - 1)):
            query.where("position >= {}", floor := last[0]["position"])
    for column, value in (("key", key), ("sender", sender)):
        if value is not None:
            query.where(f"{column} = {{}}", filter_text(column, value))
    if status is not None:
        query.where(_WITH_STATUS[status])
    if search:
        query.where(_FOUND, containing(search))
    newest = f"SELECT position FROM postbus.outbox WHERE {query.condition} ORDER BY position DESC"
    rows = await query.fetch(
        db,
        f"SELECT {_LISTED} FROM postbus.outbox WHERE position = ANY (array({newest} LIMIT {query.bind(limit + 1)})) "
        "ORDER BY position DESC",
    )
    following = rows[limit - 1]["position"] if len(rows) > limit else floor
    return Page([described(row) for row in rows[:limit]], None if following is None else str(following))


async def get_message(db: Database, message_id: str) -> dict[str, Any]:
    """With its whole payload, and what became of it at each agent."""
    filter_text("The message id", message_id)
    rows = await db.fetch(f"SELECT {MESSAGE}, payload FROM postbus.outbox WHERE message_id = $1", message_id)
    if not rows:
        raise NotFound(f"There is no message {message_id!r}.")
    task_id = rows[0]["task_id"]
    # Unfinished deliveries have an index by task, and none by message.
    in_task = ("task_id IS NULL",) if task_id is None else ("task_id = $2", task_id)
    deliveries = await db.fetch(_DELIVERIES.format(in_task[0]), message_id, *in_task[1:])
    return described(rows[0]) | {"deliveries": [dict(row) | {"reply": raw(row["reply"])} for row in deliveries]}


def described(row: asyncpg.Record) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "position"} | {"payload": raw(row["payload"])}
