"""Lists tasks, and reads one."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import Any

from postbus._db.database import Database
from postbus._model import checks
from postbus._model.errors import no_such_task
from postbus._operations.exact_json import raw
from postbus._operations.reading.paging import LISTED_BYTES, Page, Query, bad_cursor, containing, filter_text
from postbus.recovery.explain.history import history

# The view works a status out task by task, so it is asked only about the page. The result is the stored
# text, which keeps its order of keys.
_DESCRIBE = """
SELECT v.task_id, v.status, (SELECT type FROM postbus.outbox WHERE message_id = 'postbus.start:' || v.task_id) AS type,
    {result} AS result, octet_length(t.result) AS result_bytes,
    v.error, v.created_at, v.finished_at, v.deadline, v.tokens, v.cost
FROM ({chosen}) c, LATERAL (SELECT * FROM postbus.tasks WHERE task_id = c.task_id OFFSET 0) v,
    LATERAL (SELECT result FROM postbus._tasks WHERE task_id = c.task_id OFFSET 0) t
ORDER BY v.created_at DESC, v.task_id DESC
"""
_NEWEST = "SELECT task_id, created_at FROM ({}) t WHERE {} ORDER BY created_at DESC, task_id DESC LIMIT {}"
_ALL = "SELECT task_id, created_at, result, error FROM postbus._tasks"
# OFFSET 0 has the statuses worked out in one pass, however few rows are wanted.
_OPEN = f"""
{_ALL} WHERE task_id IN (SELECT task_id FROM postbus._open_tasks WHERE status = {{0}} OFFSET 0)
"""
_ENDED = f"{_ALL} WHERE outcome = {{0}}"
_WITH_STATUS = {
    **dict.fromkeys(("running", "waiting", "stalled"), _OPEN),
    **dict.fromkeys(("completed", "cancelled", "timed_out"), _ENDED),
    "failed": f"{_ENDED} UNION ALL {_OPEN}",
    "paused": f"{_ALL} WHERE outcome IS NULL AND (paused_by_hand OR over_budget) AND {{0}} = 'paused'",
}
_FOUND = """
task_id ILIKE {0} OR error COLLATE "C" ILIKE {0} OR left(result, 200) COLLATE "C" ILIKE {0}
OR task_id = (SELECT task_id FROM postbus.outbox WHERE message_id = {1})
OR task_id IN (
    SELECT d.task_id FROM postbus._deliveries d JOIN postbus._failures f ON f.delivery_id = d.id
    WHERE d.state = 'dead' AND left(f.error, 200) COLLATE "C" ILIKE {0})
"""
_STARTS = "SELECT task_id FROM postbus.outbox WHERE type = {} AND message_id ^@ 'postbus.start:'"
_FEW = 2000


async def list_tasks(
    db: Database,
    *,
    status: str | None = None,
    search: str | None = None,
    type: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 50,
    cursor: str | None = None,
    result_length: int | None = None,
) -> Page:
    """The newest first. A result is JSON text: cut to `result_length`, or without that None if it is long."""
    query = Query()
    source = _ALL if status is None else _WITH_STATUS[status].format(query.bind(status))
    if search:
        query.where(_FOUND, containing(search), search)
    if type is not None:
        # The planner takes a type that is common among messages to be common among first messages too.
        ids = await db.value(f"SELECT array({_STARTS.format('$1')} ORDER BY 1 LIMIT {_FEW})", filter_text("type", type))
        if len(ids) < _FEW:
            query.where("task_id = ANY ({})", ids)
        else:
            query.where(f"task_id IN ({_STARTS})", type)
    if since is not None:
        query.where("created_at >= {}", since)
    if until is not None:
        query.where("created_at <= {}", until)
    if cursor is not None:
        query.where("created_at <= {0} AND (created_at < {0} OR task_id < {1})", *_place(cursor))
    result = f"CASE WHEN octet_length(t.result) <= {LISTED_BYTES} THEN t.result END"
    if result_length is not None:
        result = f"left(t.result, {query.bind(result_length)})"
    chosen = _NEWEST.format(source, query.condition, query.bind(limit + 1))
    rows = await query.fetch(db, _DESCRIBE.format(result=result, chosen=chosen))
    items = [dict(row) for row in rows[:limit]]
    return Page(items, _cursor(items[-1]) if len(rows) > limit else None)


async def get_task(db: Database, task_id: str, *, with_history: bool = True) -> dict[str, Any]:
    checks.text("The task id", task_id)
    past = await history(db, task_id) if with_history else {}
    rows = await db.fetch(_DESCRIBE.format(result="t.result", chosen="SELECT $1::text AS task_id"), task_id)
    if not rows:
        raise no_such_task(task_id)
    task = dict(rows[0]) | {"result": raw(rows[0]["result"])}
    # The status is the history's, so that the two agree. It may be a moment older than the result.
    if past and past["status"] != "completed":
        task |= {"result": None, "result_bytes": None}
    return task | past


def _cursor(task: dict[str, Any]) -> str:
    return urlsafe_b64encode(f"{task['created_at'].isoformat()} {task['task_id']}".encode()).decode().rstrip("=")


def _place(cursor: str) -> tuple[datetime, str]:
    try:
        created_at, task_id = urlsafe_b64decode(cursor + "==").decode().split(" ", 1)
        return datetime.fromisoformat(created_at).astimezone(UTC), checks.text("cursor", task_id)
    except (ValueError, OverflowError):
        raise bad_cursor() from None
