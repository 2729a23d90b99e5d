"""What the page of one task shows, the stored values that pages open, and the tasks that a list can cancel."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from postbus._db.database import DEADLINE, LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound, no_such_task
from postbus._operations import control, ownership
from postbus._operations.reading.lists import in_any_case
from postbus._operations.reading.statuses import CancellableStatus, TaskStatus
from postbus._operations.reading.task_list import cancellable_ids
from postbus._tools.server.dashboard.pages import SHOWN
from postbus._tools.server.dashboard.people.waits import waits_of_task
from postbus._tools.server.dashboard.repairs.replays import dead_letters_of_task
from postbus._tools.server.requests import MOST_CANCELLED, Instant, Offset
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json, download
from postbus._tools.server.tenancy import Tenant, TenantFilter
from postbus.recovery.explain.children import children_of
from postbus.recovery.explain.findings import explain
from postbus.recovery.explain.history import history

router = APIRouter()
sql = Statements(__file__)

_CHILDREN_A_PAGE = 50
_WHOLE = 2**30  # no text in Postgres is longer
# Each kind's statement, and the request's parameters that it takes before the tenant.
_KINDS = {
    "payload": (sql.payload_value, "id"),
    "result": (sql.result_value, "id"),
    "state": (sql.state_value, "agent key"),
    "reply": (sql.reply_value, "message_id agent key"),
    "step": (sql.step_value, "message_id agent key name id"),
    "traceback": (sql.traceback_value, "message_id agent key"),
    "turn": (sql.turn_value, "id key name"),
}


async def _task_id(db: Db, tenant: Tenant, id: str) -> str:
    await ownership.require_task(db, checks.text("The task id", id), tenant)
    return id


_TaskId = Annotated[str, Depends(_task_id)]


@router.get("/task")
async def task(db: Db, tenant: Tenant, id: str = "", q: str = "") -> Json:
    """The task's values are previews, so the answer grows with the number of messages and not with their size.

    The page therefore cannot search payloads itself: `matching` has the messages whose payloads hold `q`.
    """
    checks.text("The task id", id)

    async def read(connection: Connection) -> dict[str, Any]:
        if (standing := await connection.fetchrow(sql.task_standing, id, tenant)) is None:
            raise no_such_task(id)
        usage, waits = await connection.fetch(sql.usage_of_task, id), await waits_of_task(connection, id)
        runs = await connection.fetch(sql.runs_of_task, id)
        matching = await connection.fetchval(sql.messages_of_task_matching, id, in_any_case(q)) if q else []
        dead = await dead_letters_of_task(connection, id)
        return dict(standing, usage=usage, waits=waits, runs=runs, matching=matching, dead_letters=dead)

    found = await db.in_snapshot(read)
    funds = await control.budget(db, id)
    found["budget"] = {part: funds[part] for part in control.BUDGET_PARTS}
    past = await history(db, id, tenant)
    return Json({"task": past | found | {"findings": (await explain(db, id, tenant)).findings}})


@router.get("/cancellable")
async def cancellable(
    db: Db,
    tenant: TenantFilter,
    status: CancellableStatus,
    q: str = "",
    roots: bool = False,
    since: Instant | None = None,
) -> Json:
    ids = await cancellable_ids(db, status, search=q, roots=roots, since=since, limit=MOST_CANCELLED + 1, tenant=tenant)
    return Json({"task_ids": ids[:MOST_CANCELLED], "is_cut": len(ids) > MOST_CANCELLED})


@router.get("/children")
async def children(db: Db, id: _TaskId, status: TaskStatus | None = None, offset: Offset = 0) -> Json:
    found = await db.in_snapshot(
        lambda connection: children_of(connection, id, status=status, limit=_CHILDREN_A_PAGE, offset=offset)
    )
    total = found["counts"].get(status, 0) if status else found["total"]
    return Json(found | {"size": _CHILDREN_A_PAGE, "total": total})


@router.get("/states")
async def states(db: Db, id: _TaskId, offset: Offset = 0) -> Json:
    return await _page(db, sql.states_of_task, id, offset, size=25)


@router.get("/transcript")
async def transcript(db: Db, id: _TaskId, offset: Offset = 0) -> Json:
    return await _page(db, sql.turns_of_task, id, offset, size=50)


async def _page(db: Database, statement: str, task_id: str, offset: int, *, size: int) -> Json:
    rows = await db.in_snapshot(lambda connection: connection.fetch(statement, task_id, size, offset))
    return Json({"items": rows, "size": size, "total": rows[0]["total"] if rows else 0})


@router.get("/value")
async def value(db: Db, tenant: TenantFilter, request: Request, kind: str = "", whole: bool = False) -> Response:
    """One stored value: its start for a page, or all of it for a file."""
    if kind not in _KINDS:
        raise InvalidInput(f"The kind of value must be one of: {', '.join(_KINDS)}.")
    statement, names = _KINDS[kind]
    place = [checks.text(name, request.query_params.get(name, ""), 8 * checks.MAX_ID_BYTES) for name in names.split()]
    length, deadline = (_WHOLE, LONG_DEADLINE) if whole else (SHOWN + 1, DEADLINE)
    rows = await db.fetch(statement, length, *place, tenant, deadline=deadline)
    if not rows or whole and rows[0][0] is None:
        raise NotFound("That value is no longer stored.")
    text, size = rows[0]
    if not whole:
        return Json({"text": text and text[:SHOWN], "bytes": size, "is_cut": len(text or "") > SHOWN})
    return download(text, f"{kind}.{'txt' if kind in ('traceback', 'turn') else 'json'}")
