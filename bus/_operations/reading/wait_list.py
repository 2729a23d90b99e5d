"""Lists the waits that can be answered."""

import re
from functools import cache, partial
from typing import Any

from sqlalchemy import bindparam, func, select

from postbus._db.database import Database
from postbus._model import checks
from postbus._operations.reading import lists
from postbus._operations.reading.lists import QUESTION, Page, Query, tasks, waits

_DESCRIBED = select(
    waits.c.position,
    *(waits.c[name] for name in QUESTION),
    waits.c.started_at.label("asked_at"),
    func.postbus._earlier_answer(waits.c.delivery_id, waits.c.step).label("earlier_answer"),
    lists.shown_tenant(tasks.c.tenant),
).join_from(waits, tasks, tasks.c.task_id == waits.c.task_id)
# A filter is in use if there is a value of its name.
_FILTERS = {"task_id": waits.c.task_id == bindparam("task_id"), "tenant": lists.of_tenant(tasks.c.tenant)}


async def list_waits(
    db: Database, *, task_id: str | None, limit: int, cursor: str | None = None, tenant: str | None = None
) -> Page:
    """The oldest first, each with its whole question. `details` and `schema` are JSON text."""
    if cursor is not None and not re.fullmatch("[0-9]{1,18}", cursor):
        raise lists.bad_cursor()
    values: dict[str, Any] = {"after": int(cursor or 0), "limit": limit + 1}
    if task_id is not None:
        values["task_id"] = lists.filter_text("The task id", task_id)
    if tenant is not None:
        values["tenant"] = checks.tenant(tenant)
    rows = await db.in_snapshot(partial(_oldest(*(name for name in _FILTERS if name in values)).fetch, values))
    items = [{name: value for name, value in row.items() if name != "position"} for row in rows[:limit]]
    return Page(items, str(rows[limit - 1]["position"]) if len(rows) > limit else None)


@cache
def _oldest(*filters: str) -> Query:
    found = _DESCRIBED.where(
        ~waits.c.is_over, waits.c.position > bindparam("after"), *map(_FILTERS.__getitem__, filters)
    )
    return Query(found.order_by(waits.c.position).limit(bindparam("limit")))
