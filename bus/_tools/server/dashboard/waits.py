"""The handlers that wait for a signal, and answering one."""

from typing import Annotated, Any

import asyncpg
from fastapi import APIRouter
from pydantic import Field

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._operations.control import answer_wait
from postbus._tools.server.requests import Body, MessageId, Offset
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json

router = APIRouter()
sql = Statements(__file__)

_WAITS_A_PAGE = 25


class Answer(Body):
    delivery_id: Annotated[int, Field(ge=0, lt=2**63)]
    step: MessageId
    value: str  # JSON text


@router.get("/approvals")
async def approvals(db: Db, q: str = "", offset: Offset = 0) -> Json:
    search = q and checks.text("The search", q)

    async def read(connection: Connection) -> dict[str, Any]:
        (found,) = await connection.fetch(sql.search_waits, search, _WAITS_A_PAGE, offset)
        items = await connection.fetch(sql.describe_waits, found["delivery_ids"], found["names"])
        return {"items": items, "total": found["total"], "size": _WAITS_A_PAGE}

    return Json(await db.in_snapshot(read))


@router.post("/answer", status_code=204)
async def answer(db: Db, body: Answer) -> None:
    await answer_wait(db, body.delivery_id, body.step, body.value)


async def waits_of_task(connection: Connection, task_id: str) -> list[asyncpg.Record]:
    (found,) = await connection.fetch(sql.first_waits_of_task, task_id)
    return await connection.fetch(sql.describe_waits, found["delivery_ids"], found["names"])
