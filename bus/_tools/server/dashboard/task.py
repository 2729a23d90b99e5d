"""What the page of one task shows."""

from typing import Any

from fastapi import APIRouter

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.policies import Budget
from postbus._operations import control
from postbus._tools.server.dashboard.waits import waits_of_task
from postbus._tools.server.requests import Offset
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus.recovery.explain.findings import explain
from postbus.recovery.explain.history import history

router = APIRouter()
sql = Statements(__file__)


@router.get("/task")
async def task(db: Db, id: str = "") -> Json:
    """The task's values are previews, so the answer grows with the number of messages and not with their size."""
    checks.text("The task id", id)

    async def read(connection: Connection) -> dict[str, Any] | None:
        if (standing := await connection.fetchrow(sql.task_standing, id)) is None:
            return None
        usage, waits = await connection.fetch(sql.usage_of_task, id), await waits_of_task(connection, id)
        return dict(standing) | {"usage": usage, "waits": waits}

    if (found := await in_snapshot(db, read)) is None:
        return Json({"task": None})
    funds = await control.budget(db, id, Budget())
    found["budget"] = {part: funds[part] for part in control.BUDGET_PARTS if funds[part]["limit"] is not None}
    return Json({"task": await history(db, id) | found | {"findings": (await explain(db, id)).findings}})


@router.get("/states")
async def states(db: Db, id: str, offset: Offset = 0) -> Json:
    return await _page(db, sql.states_of_task, id, offset, size=25)


@router.get("/transcript")
async def transcript(db: Db, id: str, offset: Offset = 0) -> Json:
    return await _page(db, sql.turns_of_task, id, offset, size=50)


async def _page(db: Database, statement: str, task_id: str, offset: int, *, size: int) -> Json:
    checks.text("The task id", task_id)
    rows = await in_snapshot(db, lambda connection: connection.fetch(statement, task_id, size, offset))
    return Json({"items": rows, "size": size, "total": rows[0]["total"] if rows else 0})
