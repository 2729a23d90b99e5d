"""Lists messages, and reads one."""

import re
from time import monotonic
from typing import Any

import asyncpg
from sqlalchemy import any_, select

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model.errors import NotFound
from postbus._operations.exact_json import raw
from postbus._operations.reading import lists
from postbus._operations.reading.lists import (
    LISTED_BYTES,
    Page,
    bad_cursor,
    containing,
    deliveries,
    fetch,
    filter_text,
    outbox,
    start_of,
    values_if_few,
)

sql = Statements(__file__)

# An index for each filter would slow every publish. So a page reads back through windows of positions
# until it is full or its time is up.
_WINDOW = 25_000
_SECONDS = 0.12
_FEW = 5000  # with fewer messages of a status than this, they are looked up by id

_WITH_STATUS = {
    "pending": select(deliveries.c.message_id).where(deliveries.c.state != "dead"),
    "dead": select(deliveries.c.message_id).where(deliveries.c.state == "dead"),
    "withdrawn": select(lists.withdrawn.c.message_id),
    "unrouted": select(lists.unrouted.c.message_id),
}


async def list_messages(
    db: Database, equal: dict[str, Any], *, status: str | None, search: str | None, limit: int, cursor: str | None
) -> Page:
    """Lists the newest first. `equal` has the wanted value of columns of the outbox, or None for any.

    With any filter except `task_id`, a page may be short and yet not the last.
    """
    if cursor is not None and not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise bad_cursor()
    give_up_at, query = monotonic() + _SECONDS, select(outbox.c.position, outbox.c.message_id)
    for name, value in equal.items():
        if value is not None:
            query = query.where(outbox.c[name] == filter_text(name, value))
    if search:
        pattern = containing(search)
        query = query.where(outbox.c.message_id.ilike(pattern) | start_of(outbox.c.payload).ilike(pattern))
    is_indexed = equal.get("task_id") is not None
    if status is not None:
        if (ids := await values_if_few(db, _WITH_STATUS[status], _FEW)) is not None:
            query, is_indexed = query.where(outbox.c.message_id == any_(ids)), True
        else:
            query = query.where(outbox.c.message_id.in_(_WITH_STATUS[status]).is_(True))  # a hashed filter, not a join
    # With "+ 0" the planner cannot walk all positions in the hope of meeting a task's messages soon.
    position = outbox.c.position + 0 if is_indexed else outbox.c.position

    rows: list[asyncpg.Record] = []
    top = await db.value(sql.last_position_before, int(cursor or 2**62))
    while top is not None:
        bottom = 0 if is_indexed else top - _WINDOW
        window = query.where(position.between(bottom, top)).order_by(position.desc())
        rows += await fetch(db, window.limit(limit + 1 - len(rows)))
        if len(rows) > limit:
            top = rows[limit - 1]["position"] - 1
            break
        top = await db.value(sql.last_position_before, bottom)
        if monotonic() > give_up_at:
            break
    messages = await describe_messages(db, [row["message_id"] for row in rows[:limit]])
    return Page(list(messages.values()), None if top is None else str(top + 1))


async def get_message(db: Database, message_id: str) -> dict[str, Any]:
    """The message with its whole payload, and what became of it at each agent."""
    found = await describe_messages(db, [filter_text("The message id", message_id)], max_bytes=None)
    if (message := found.get(message_id)) is None:
        raise NotFound(f"There is no message {message_id!r}.")
    rows = await db.fetch(sql.deliveries_of_message, message_id, message["task_id"])
    return message | {"deliveries": [dict(row) | {"reply": raw(row["reply"])} for row in rows]}


async def describe_messages(
    db: Database, ids: list[str], max_bytes: int | None = LISTED_BYTES
) -> dict[str, dict[str, Any]]:
    """The messages that exist, by id and in the order of `ids`. A payload longer than `max_bytes` is None."""
    rows = {row["message_id"]: row for row in await db.fetch(sql.describe_messages, ids, max_bytes)} if ids else {}
    return {id: dict(rows[id]) | {"payload": raw(rows[id]["payload"])} for id in ids if id in rows}
