"""The cards of the handlers that wait for a person. The page answers them through the API."""

from typing import Any

import asyncpg
from fastapi import APIRouter, Response

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import NotFound
from postbus._operations.reading.lists import filter_text, in_any_case
from postbus._tools.server.dashboard.filtering import fetch_for
from postbus._tools.server.dashboard.pages import SHOWN
from postbus._tools.server.requests import Offset
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json, download
from postbus._tools.server.tenancy import Tenant, TenantFilter

router = APIRouter()
sql = Statements(__file__)

_WAITS_A_PAGE = 25


@router.get("/approvals")
async def approvals(db: Db, tenant: TenantFilter, q: str = "", offset: Offset = 0) -> Json:
    pattern = q and in_any_case(q)

    async def read(connection: Connection) -> dict[str, Any]:
        (found,) = await fetch_for(tenant, connection, sql.search_waits, pattern, _WAITS_A_PAGE, offset)
        return {"items": await _described(connection, found), "total": found["total"], "size": _WAITS_A_PAGE}

    return Json(await db.in_snapshot(read))


@router.get("/question")
async def question(db: Db, tenant: Tenant, task: str, id: str) -> Response:
    text = await db.value(sql.whole_question, filter_text("The task id", task), filter_text("The wait id", id), tenant)
    if text is None:
        raise NotFound("That wait has been answered, or has ended.")
    return download(text, "question.txt")


async def waits_of_task(connection: Connection, task_id: str) -> list[asyncpg.Record]:
    (found,) = await connection.fetch(sql.first_waits_of_task, task_id, _WAITS_A_PAGE)
    return await _described(connection, found)


async def _described(connection: Connection, found: asyncpg.Record) -> list[asyncpg.Record]:
    return await connection.fetch(sql.describe_waits, found["delivery_ids"], found["steps"], SHOWN)
