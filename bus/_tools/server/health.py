"""/healthz and /readyz. They need no token, so they name nothing."""

import asyncio

import asyncpg
from fastapi import APIRouter, Request

from postbus._db import schema
from postbus._db.statements import REVISION, Statements
from postbus._model.errors import PostbusError
from postbus._tools.server import replies
from postbus._tools.server.responses import Json, error

router = APIRouter(tags=["health"])
sql = Statements(__file__)

_DEADLINE = 5.0


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", response_model=replies.Health, openapi_extra={"security": []})
async def healthz() -> Json:
    """The process answers."""
    return Json({"status": "ok"})


@router.head("/readyz", include_in_schema=False)
@router.get(
    "/readyz", response_model=replies.Health, responses={503: {"model": replies.Error}}, openapi_extra={"security": []}
)
async def readyz(request: Request) -> Json:
    """The database answers, takes writes and has the schema."""
    db = request.app.state.probe_db
    try:
        async with asyncio.timeout(_DEADLINE):
            if (revision := await schema.revision(db) or "") < REVISION:
                return error(503, "The database needs `postbus migrate`.")
            if revision > REVISION:
                return error(503, "A later version has migrated the database. Upgrade Postbus here.")
            await db.fetch(sql.require_primary)
    except (PostbusError, TimeoutError, asyncpg.PostgresError):
        return error(503, "The database is out of reach or read-only.")
    return Json({"status": "ok"})
