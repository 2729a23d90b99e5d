"""Lists messages, and reads one."""

import re
from functools import cache, partial
from time import monotonic
from typing import Any

import asyncpg
from sqlalchemy import any_, bindparam, case, exists, func, null, select

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import no_such_message
from postbus._operations.exact_json import raw
from postbus._operations.reading import lists
from postbus._operations.reading.lists import LISTED_BYTES, Page, Query, deliveries, filter_text, holds_search, outbox

sql = Statements(__file__)

# An index for each filter would slow every publish. So a page reads back through windows of positions
# until it is full or its time is up.
_WINDOW = 25_000
_SEARCH_WINDOW = 2500  # a search reads whole payloads
_SECONDS = 0.12
_FEW = 5000  # with fewer messages of a status than this, they are looked up by id

_size = func.octet_length(outbox.c.payload)
_payload = case((_size > bindparam("max_bytes"), null()), else_=outbox.c.payload)
_DESCRIBED = select(
    *(outbox.c[name] for name in lists.ENVELOPE),
    _size.label("payload_bytes"),
    _payload.label("payload"),
    lists.shown_tenant(outbox.c.tenant),
)
_WITH_STATUS = {
    "pending": select(deliveries.c.message_id).where(deliveries.c.state != "dead"),
    "dead": select(deliveries.c.message_id).where(deliveries.c.state == "dead"),
    "withdrawn": select(lists.withdrawn.c.message_id),
    "unrouted": select(lists.unrouted.c.message_id),
}
_IDS_WITH_STATUS = {status: lists.IdLookup(query) for status, query in _WITH_STATUS.items()}
# Pending deliveries have no index by message. The other statuses are looked up for each of a tenant's messages.
_OWN_PENDING = _WITH_STATUS["pending"].where(lists.of_tenant(deliveries.c.tenant))
_IDS_OF_OWN_PENDING = lists.IdLookup(_OWN_PENDING)
_OWN_WITH_STATUS = {
    status: exists(query.where(query.selected_columns.message_id == outbox.c.message_id))
    for status, query in _WITH_STATUS.items()
} | {"pending": outbox.c.message_id.in_(_OWN_PENDING).is_(True)}
# A filter is in use if there is a value of its name. With IS TRUE, a status is a hashed filter and not a join.
_FILTERS = {
    **{name: outbox.c[name] == bindparam(name) for name in ("task_id", "type", "topic", "key", "sender")},
    **{status: outbox.c.message_id.in_(query).is_(True) for status, query in _WITH_STATUS.items()},
    **{f"own_{status}": condition for status, condition in _OWN_WITH_STATUS.items()},
    "tenant": lists.of_tenant(outbox.c.tenant),
    "ids": outbox.c.message_id == any_(bindparam("ids")),
    "search": holds_search(outbox.c.message_id) | holds_search(outbox.c.payload),
}
_BY_ID = Query(_DESCRIBED.where(_FILTERS["ids"]))


async def list_messages(
    db: Database,
    equal: dict[str, Any],
    *,
    status: str | None,
    search: str | None,
    limit: int,
    cursor: str | None,
    tenant: str | None = None,
) -> Page:
    """Lists the newest first. `equal` has the wanted value of columns of the outbox, or None for any.

    With any filter except `task_id` and `tenant`, a page may be short and yet not the last.
    """
    if cursor is not None and not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise lists.bad_cursor()
    give_up_at = monotonic() + _SECONDS
    values: dict[str, Any] = {name: filter_text(name, value) for name, value in equal.items() if value is not None}
    if search:
        values |= lists.searching(search)
    if tenant is not None:
        values["tenant"] = checks.tenant(tenant)
    if status is not None:
        values |= await _having(db, status, tenant)
    is_indexed = "task_id" in values or "ids" in values
    is_whole = is_indexed or set(values) == {"tenant"}
    query = _newest(is_indexed, *(name for name in _FILTERS if name in values))

    rows: list[asyncpg.Record] = []
    top = await _last_before(db, int(cursor or 2**62), tenant)
    while top is not None:
        bottom = 0 if is_whole else await _bottom(db, top, _SEARCH_WINDOW if search else _WINDOW, tenant)
        window = {"bottom": bottom, "top": top, "limit": limit + 1 - len(rows), "max_bytes": LISTED_BYTES}
        rows += await db.in_snapshot(partial(query.fetch, values | window))
        if len(rows) > limit:
            top = rows[limit - 1]["position"] - 1
            break
        top = await _last_before(db, bottom, tenant)
        if monotonic() > give_up_at:
            break
    return Page([_described(row) for row in rows[:limit]], None if top is None else str(top + 1))


async def _having(db: Database, status: str, tenant: str | None) -> dict[str, Any]:
    if tenant is None:
        ids = await _IDS_WITH_STATUS[status].if_fewer_than(_FEW, db)
        return {status: True} if ids is None else {"ids": ids}
    ids = await _IDS_OF_OWN_PENDING.if_fewer_than(_FEW, db, tenant=tenant) if status == "pending" else None
    return {f"own_{status}": True} if ids is None else {"ids": ids}


async def _last_before(db: Database, position: int, tenant: str | None) -> Any:
    if tenant is None:
        return await db.value(sql.last_position_before, position)
    return await db.value(sql.position_of_tenant_before, position, tenant, 0)


async def _bottom(db: Database, top: int, size: int, tenant: str | None) -> int:
    """A tenant's window counts its own messages, so that others' neither slow its pages nor make them short."""
    return top - size if tenant is None else await db.value(sql.position_of_tenant_before, top, tenant, size) or 0


@cache
def _newest(is_indexed: bool, *filters: str) -> Query:
    # With "+ 0" the planner cannot walk all positions in the hope of meeting a task's messages soon.
    position = outbox.c.position + 0 if is_indexed else outbox.c.position
    found = select(outbox.c.position).where(*map(_FILTERS.__getitem__, filters)).correlate(None)
    page = found.where(position.between(bindparam("bottom"), bindparam("top"))).order_by(position.desc())
    is_on_page = outbox.c.position == any_(func.array(page.limit(bindparam("limit")).scalar_subquery()))
    return Query(_DESCRIBED.add_columns(outbox.c.position).where(is_on_page).order_by(outbox.c.position.desc()))


async def get_message(db: Database, message_id: str, tenant: str | None = None) -> dict[str, Any]:
    """The message with its whole payload, and what became of it at each agent."""
    found = await describe_messages(db, [filter_text("The message id", message_id)], max_bytes=None)
    if (message := found.get(message_id)) is None or tenant not in (None, message["tenant"]):
        raise no_such_message(message_id)
    rows = await db.fetch(sql.deliveries_of_message, message_id, message["task_id"])
    return message | {"deliveries": [dict(row) | {"reply": raw(row["reply"])} for row in rows]}


async def describe_messages(
    db: Database, ids: list[str], max_bytes: int | None = LISTED_BYTES
) -> dict[str, dict[str, Any]]:
    """The messages that exist, by id and in the order of `ids`. A payload longer than `max_bytes` is None."""
    rows = await db.fetch(_BY_ID.text, *_BY_ID.arguments({"ids": ids, "max_bytes": max_bytes})) if ids else []
    found = {row["message_id"]: _described(row) for row in rows}
    return {id: found[id] for id in ids if id in found}


def _described(row: asyncpg.Record) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "position"} | {"payload": raw(row["payload"])}
