"""Lists tasks, and reads one."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from sqlalchemy import (
    DateTime,
    FromClause,
    Text,
    any_,
    bindparam,
    column,
    exists,
    func,
    literal,
    literal_column,
    or_,
    select,
    union_all,
)

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, no_such_task
from postbus._operations.exact_json import raw
from postbus._operations.reading import lists
from postbus._operations.reading.lists import LISTED_BYTES, Page, Query, deliveries, holds_search, outbox, tasks
from postbus._operations.reading.statuses import OUTCOMES, TaskStatus

sql = Statements(__file__)

_FEW = 2000  # with fewer tasks of a type than this, or open ones of a tenant, they are looked up by id

_id, _created_at = column("task_id", Text), column("created_at", DateTime(timezone=True))
_IS_FIRST = outbox.c.message_id.bool_op("^@")("postbus.start:")
_OF_TYPE = select(outbox.c.task_id).where(outbox.c.type == bindparam("type"), _IS_FIRST)
_IDS_OF_TYPE = lists.IdLookup(_OF_TYPE.order_by(outbox.c.task_id))
# The view `tasks` puts the agent before a dead letter's error.
_WITH_SUCH_A_DEAD_LETTER = (
    select(deliveries.c.task_id)
    .join(lists.failures, lists.failures.c.delivery_id == deliveries.c.id)
    .where(
        deliveries.c.state == "dead",
        holds_search(lists.failures.c.agent.op("||")(": ").op("||")(lists.failures.c.error)),
    )
)
_FOUND_IN_ROW = or_(
    *map(holds_search, (_id, column("error"), column("result"))),
    _id == select(outbox.c.task_id).where(outbox.c.message_id == bindparam("search")).scalar_subquery(),
)
_OF_FOUND_TYPES = select(outbox.c.task_id).where(outbox.c.type == any_(bindparam("found_types")), _IS_FIRST)
_LISTED_ID = literal_column("listed.task_id", Text)
_TYPE_OF_LISTED = (
    select(outbox.c.type).where(outbox.c.message_id == literal("postbus.start:").op("||")(_LISTED_ID)).scalar_subquery()
)
# A filter is in use if the parameter of its name has a value.
_FILTERS = {
    "search": or_(_FOUND_IN_ROW, _id.in_(_WITH_SUCH_A_DEAD_LETTER), _id.in_(_OF_FOUND_TYPES)),
    "tenant": lists.of_tenant(column("tenant", Text)),
    "cancellable": column("outcome").is_(None) | column("halt").is_(None) & _id.in_(select(lists.outstanding_tasks)),
    "parent": column("parent_id", Text) == bindparam("parent"),
    "roots": column("parent_id").is_(None),
    "type": _id.in_(_OF_TYPE),
    "ids": _id == any_(bindparam("ids")),
    "since": _created_at >= bindparam("since"),
    "until": _created_at <= bindparam("until"),
    "at": (_created_at <= bindparam("at")) & ((_created_at < bindparam("at")) | (_id < bindparam("last_id"))),
}
# These look at a tenant's tasks one by one, and do not gather everyone's.
_TENANT_FILTERS = _FILTERS | {
    "search": or_(
        _FOUND_IN_ROW,
        exists(_WITH_SUCH_A_DEAD_LETTER.where(deliveries.c.task_id == _LISTED_ID)),
        _TYPE_OF_LISTED.bool_op("=")(any_(bindparam("found_types"))),
    ),
    "type": bindparam("type") == _TYPE_OF_LISTED,
}


async def list_tasks(
    db: Database,
    *,
    status: TaskStatus | None = None,
    search: str | None = None,
    type: str | None = None,
    parent: str | None = None,
    roots: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 50,
    cursor: str | None = None,
    result_length: int | None = None,
    tenant: str | None = None,
) -> Page:
    """Lists the newest first.

    Result and progress are JSON text: cut to `result_length`, or without that None if they are long.
    """
    if parent is not None and roots:
        raise InvalidInput("A root has no parent; ask for the children of a parent or for the roots, not both.")
    values = {"since": since, "until": until, "roots": roots or None, "limit": limit + 1} | await _searching(db, search)
    if parent is not None:
        values["parent"] = lists.filter_text("parent", parent)
    if type is not None and tenant is not None:
        values["type"] = lists.filter_text("type", type)
    elif type is not None:
        # The planner takes a type that is common among messages to be common among first messages too.
        ids = await _IDS_OF_TYPE.if_fewer_than(_FEW, db, type=lists.filter_text("type", type))
        values |= {"type": type} if ids is None else {"ids": ids}
    if cursor is not None:
        values["at"], values["last_id"] = _place(cursor)
    if values.get("ids") == []:
        return Page([], None)
    values |= await _of_tenant(db, tenant, status)
    query = _query(status, values)

    async def read(connection: Connection) -> Page:
        ids = [row["task_id"] for row in await query.fetch(values, connection)]
        max_bytes = LISTED_BYTES if result_length is None else None
        items = [dict(row) for row in await connection.fetch(sql.describe_tasks, ids[:limit], max_bytes, result_length)]
        return Page(items, _cursor(items[-1]) if len(ids) > limit else None)

    return await db.in_snapshot(read)


async def cancellable_ids(
    db: Database,
    status: TaskStatus,
    *,
    search: str | None,
    roots: bool = False,
    since: datetime | None = None,
    limit: int | None = None,
    tenant: str | None = None,
) -> list[str]:
    """Those of the listed tasks that have no outcome, or have work outstanding. The newest come first."""
    values: dict[str, Any] = {"cancellable": True, "roots": roots or None, "since": since, "limit": limit}
    values |= await _searching(db, search) | await _of_tenant(db, tenant, status)
    return [row["task_id"] for row in await db.in_snapshot(partial(_query(status, values).fetch, values))]


async def _searching(db: Database, search: str | None) -> dict[str, Any]:
    if not search:
        return {}
    values = lists.searching(search)
    return {**values, "found_types": await db.value(sql.first_types_matching, values["pattern"])}


async def _of_tenant(db: Database, tenant: str | None, status: TaskStatus | None) -> dict[str, Any]:
    if tenant is None:
        return {}
    values = {"tenant": checks.tenant(tenant)}
    if status in ("running", "waiting", "stalled", "failed"):
        values["open_ids"] = await db.value(sql.open_tasks_of_tenant, tenant, status, _FEW, deadline=60)
    return values


def _query(status: TaskStatus | None, values: dict[str, Any]) -> Query:
    return _newest(
        status, values.get("open_ids") is not None, *(name for name in _FILTERS if values.get(name) is not None)
    )


@cache
def _newest(status: TaskStatus | None, has_open_ids: bool, *filters: str) -> Query:
    conditions = _TENANT_FILTERS if "tenant" in filters else _FILTERS
    listed = (_with_status(status, has_open_ids) if status else tasks).alias("listed")
    query = select(_id).select_from(listed).where(*map(conditions.__getitem__, filters))
    return Query(query.order_by(_created_at.desc(), _id.desc()).limit(bindparam("limit")))


def _with_status(status: TaskStatus, has_open_ids: bool) -> FromClause:
    # OFFSET 0 has the statuses worked out in one pass, however few rows are wanted.
    open_ids = select(lists.open_tasks.c.task_id).where(lists.open_tasks.c.status == status).offset(0)
    is_open = tasks.c.task_id == any_(bindparam("open_ids")) if has_open_ids else tasks.c.task_id.in_(open_ids)
    unended, ended = select(tasks).where(is_open), select(tasks).where(tasks.c.outcome == status)
    if status == "failed":  # by ctx.fail, which is an outcome, or by a dead letter, which is none
        return union_all(ended, unended).subquery()
    if status == "paused":
        is_paused = func.postbus._is_paused(literal_column(tasks.name))
        return select(tasks).where(tasks.c.outcome.is_(None), is_paused).subquery()
    return (ended if status in OUTCOMES else unended).subquery()


async def get_task(db: Database, task_id: str, history: dict[str, Any]) -> dict[str, Any]:
    """The task with its whole result. `history` is empty, or was read just before and is merged in."""
    rows = await db.fetch(sql.describe_tasks, [checks.text("The task id", task_id)], None, None)
    if not rows:
        raise no_such_task(task_id)
    task = dict(rows[0]) | {"result": raw(rows[0]["result"])}
    # The status is the history's, so that the two agree. It may be a moment older than the result.
    if history and history["status"] != "completed":
        task |= {"result": None, "result_bytes": None}
    return task | history | {"progress": raw(rows[0]["progress"])}


def _cursor(task: dict[str, Any]) -> str:
    return urlsafe_b64encode(f"{task['created_at'].isoformat()} {task['task_id']}".encode()).decode().rstrip("=")


def _place(cursor: str) -> tuple[datetime, str]:
    try:
        created_at, task_id = urlsafe_b64decode(cursor + "==").decode().split(" ", 1)
        return datetime.fromisoformat(created_at).astimezone(UTC), checks.text("cursor", task_id)
    except (ValueError, OverflowError):
        raise lists.bad_cursor() from None
