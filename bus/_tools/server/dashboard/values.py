"""Reads one stored value: its start for a page, or all of it for a file."""

from fastapi import APIRouter, Request, Response

from postbus._db.database import DEADLINE, LONG_DEADLINE
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json

router = APIRouter()
sql = Statements(__file__)

_SHOWN = 32_000  # characters
_WHOLE = 2**30  # no text in Postgres is longer

# Each kind's statement, and the request's parameters that it takes.
_KINDS = {
    "payload": (sql.payload_value, "id"),
    "result": (sql.result_value, "id"),
    "state": (sql.state_value, "agent key"),
    "reply": (sql.reply_value, "message_id agent key"),
    "step": (sql.step_value, "message_id agent key name id"),
    "arguments": (sql.arguments_value, "id name"),
    "traceback": (sql.traceback_value, "message_id agent key"),
    "turn": (sql.turn_value, "id key name"),
}


@router.get("/value")
async def value(db: Db, request: Request, kind: str = "", whole: bool = False) -> Response:
    if kind not in _KINDS:
        raise InvalidInput(f"The kind of value must be one of: {', '.join(_KINDS)}.")
    statement, names = _KINDS[kind]
    place = [checks.text(name, request.query_params.get(name, ""), 8 * checks.MAX_ID_BYTES) for name in names.split()]
    length, deadline = (_WHOLE, LONG_DEADLINE) if whole else (_SHOWN + 1, DEADLINE)
    rows = await db.fetch(statement, length, *place, deadline=deadline)
    text, size = rows[0] if rows else (None, None)
    if not whole:
        return Json({"text": text and text[:_SHOWN], "bytes": size, "is_cut": len(text or "") > _SHOWN})
    if text is None:
        raise NotFound("That value is no longer stored.")
    name = f"{kind}.{'txt' if kind in ('traceback', 'turn') else 'json'}"
    return Response(text, media_type="text/plain", headers={"Content-Disposition": f'attachment; filename="{name}"'})
