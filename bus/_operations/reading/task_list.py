"""Lists tasks, and reads one."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, FromClause, any_, or_, select, union_all

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import no_such_task
from postbus._operations.exact_json import raw
from postbus._operations.reading import lists
from postbus._operations.reading.lists import (
    LISTED_BYTES,
    Page,
    bad_cursor,
    containing,
    deliveries,
    fetch_on,
    filter_text,
    outbox,
    start_of,
    tasks,
    values_if_few,
)
from postbus._operations.reading.statuses import OUTCOMES, TaskStatus

sql = Statements(__file__)

_FEW = 2000  # with fewer tasks of a type than this, they are looked up by id


async def list_tasks(
    db: Database,
    *,
    status: TaskStatus | None = None,
    search: str | None = None,
    type: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 50,
    cursor: str | None = None,
    result_length: int | None = None,
) -> Page:
    """Lists the newest first. A result is JSON text: cut to `result_length`, or without that None if it is long."""
    source = tasks if status is None else _with_status(status)
    task_id, created_at = source.c.task_id, source.c.created_at
    query = select(task_id).order_by(created_at.desc(), task_id.desc()).limit(limit + 1)
    if search:
        query = query.where(_matches(source, search))
    if type is not None:
        is_first = outbox.c.message_id.bool_op("^@")("postbus.start:")
        started = select(outbox.c.task_id).where(outbox.c.type == filter_text("type", type), is_first)
        # The planner takes a type that is common among messages to be common among first messages too.
        ids = await values_if_few(db, started.order_by(outbox.c.task_id), _FEW)
        query = query.where(task_id.in_(started) if ids is None else task_id == any_(ids))
    if since is not None:
        query = query.where(created_at >= since)
    if until is not None:
        query = query.where(created_at <= until)
    if cursor is not None:
        last_at, last_id = _place(cursor)
        query = query.where(created_at <= last_at, (created_at < last_at) | (task_id < last_id))

    async def read(connection: Connection) -> Page:
        ids = [row["task_id"] for row in await fetch_on(connection, query)]
        max_bytes = LISTED_BYTES if result_length is None else None
        items = [dict(row) for row in await connection.fetch(sql.describe_tasks, ids[:limit], max_bytes, result_length)]
        return Page(items, _cursor(items[-1]) if len(ids) > limit else None)

    return await db.in_snapshot(read)


def _with_status(status: TaskStatus) -> FromClause:
    # OFFSET 0 has the statuses worked out in one pass, however few rows are wanted.
    open_ids = select(lists.open_tasks.c.task_id).where(lists.open_tasks.c.status == status).offset(0)
    unended, ended = select(tasks).where(tasks.c.task_id.in_(open_ids)), select(tasks).where(tasks.c.outcome == status)
    if status == "failed":  # by ctx.fail, which is an outcome, or by a dead letter, which is none
        return union_all(ended, unended).subquery()
    if status == "paused":
        return select(tasks).where(tasks.c.outcome.is_(None), tasks.c.paused_by_hand | tasks.c.over_budget).subquery()
    return (ended if status in OUTCOMES else unended).subquery()


def _matches(source: FromClause, search: str) -> ColumnElement[bool]:
    pattern = containing(search)
    with_such_a_dead_letter = (
        select(deliveries.c.task_id)
        .join(lists.failures, lists.failures.c.delivery_id == deliveries.c.id)
        .where(deliveries.c.state == "dead", start_of(lists.failures.c.error).ilike(pattern))
    )
    return or_(
        source.c.task_id.ilike(pattern),
        source.c.error.collate("C").ilike(pattern),
        start_of(source.c.result).ilike(pattern),
        source.c.task_id == select(outbox.c.task_id).where(outbox.c.message_id == search).scalar_subquery(),
        source.c.task_id.in_(with_such_a_dead_letter),
    )


async def get_task(db: Database, task_id: str, history: dict[str, Any]) -> dict[str, Any]:
    """The task with its whole result. `history` is empty, or was read just before and is merged in."""
    rows = await db.fetch(sql.describe_tasks, [checks.text("The task id", task_id)], None, None)
    if not rows:
        raise no_such_task(task_id)
    task = dict(rows[0]) | {"result": raw(rows[0]["result"])}
    # The status is the history's, so that the two agree. It may be a moment older than the result.
    if history and history["status"] != "completed":
        task |= {"result": None, "result_bytes": None}
    return task | history


def _cursor(task: dict[str, Any]) -> str:
    return urlsafe_b64encode(f"{task['created_at'].isoformat()} {task['task_id']}".encode()).decode().rstrip("=")


def _place(cursor: str) -> tuple[datetime, str]:
    try:
        created_at, task_id = urlsafe_b64decode(cursor + "==").decode().split(" ", 1)
        return datetime.fromisoformat(created_at).astimezone(UTC), checks.text("cursor", task_id)
    except (ValueError, OverflowError):
        raise bad_cursor() from None
