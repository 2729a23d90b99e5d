"""The record of who answered, repaired or steered what."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from postbus._db.statements import Statements
from postbus._model.errors import NotFound
from postbus._operations.reading.lists import in_any_case
from postbus._tools.server.dashboard.filtering import fetch_for
from postbus._tools.server.requests import Instant, Offset
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json, download
from postbus._tools.server.tenancy import Tenant, TenantFilter

router = APIRouter()
sql = Statements(__file__)

_RECORDS_A_PAGE = 50


@router.get("/history")
async def history(db: Db, tenant: TenantFilter, q: str = "", answers: bool = False, offset: Offset = 0) -> Json:
    arguments = answers, q and in_any_case(q), _RECORDS_A_PAGE + 1, offset
    statement = sql.latest_records if tenant is None else sql.latest_records_of_tenant
    rows = await db.in_snapshot(lambda connection: fetch_for(tenant, connection, statement, *arguments))
    return Json({"items": rows[:_RECORDS_A_PAGE], "size": _RECORDS_A_PAGE, "has_more": len(rows) > _RECORDS_A_PAGE})


@router.get("/record")
async def record(
    db: Db, tenant: Tenant, at: Instant, place: Annotated[int, Query(ge=0, lt=2**63)], is_signal: bool
) -> Response:
    if (text := await db.value(sql.whole_record, at, place, is_signal, tenant)) is None:
        raise NotFound("That record has been pruned.")
    return download(text, "record.json")
