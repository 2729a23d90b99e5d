"""What the pages read and do beyond the API. These routes are private, and change with the pages."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from postbus._db.snapshot import in_snapshot
from postbus._model import checks
from postbus._model.errors import NotFound
from postbus._tools.server.dashboard import _agents, _dead_letters, _overview, _series, _task, _values, _waits
from postbus._tools.server.requests import Body, Instant, MessageId
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus.recovery.replay import deliveries
from postbus.recovery.replay import discard as discarding
from postbus.recovery.replay import settle as settling

router = APIRouter(prefix="/dashboard")

Offset = Annotated[int, Query(ge=0, lt=2**31)]


class Group(Body):
    group: str
    until: Instant
    dry_run: bool = False


class Answer(Body):
    delivery_id: Annotated[int, Field(ge=0, lt=2**63)]
    step: MessageId
    value: str  # JSON text, as is `result` below


class Settlement(Body):
    message_id: str
    agent: str
    key: str
    step: str
    result: str | None


@router.get("/bus")
async def bus(db: Db, request: Request) -> Json:
    visitor = {"may_write": request.state.access == "write", "is_guarded": bool(request.app.state.settings.tokens)}
    return Json(await in_snapshot(db, _overview.bus) | visitor)


@router.get("/overview")
async def overview(db: Db) -> Json:
    return Json(await in_snapshot(db, _overview.overview))


@router.get("/series")
async def series(db: Db, span: _series.Span = "1h") -> Json:
    return Json(await in_snapshot(db, partial(_series.series, span=span)))


@router.get("/workers")
async def workers(db: Db) -> Json:
    return Json(await in_snapshot(db, _agents.workers))


@router.get("/map")
async def topics(db: Db) -> Json:
    return Json(await in_snapshot(db, _agents.topics))


@router.get("/task")
async def task(db: Db, id: str = "") -> Json:
    return Json({"task": await _task.task(db, checks.text("The task id", id))})


@router.get("/states")
async def states(db: Db, id: str, offset: Offset = 0) -> Json:
    return Json(await in_snapshot(db, partial(_task.states, task_id=checks.text("The task id", id), offset=offset)))


@router.get("/transcript")
async def transcript(db: Db, id: str, offset: Offset = 0) -> Json:
    read = partial(_task.transcript, task_id=checks.text("The task id", id), offset=offset)
    return Json(await in_snapshot(db, read))


@router.get("/value")
async def value(db: Db, request: Request, whole: bool = False) -> Response:
    place = request.query_params
    if not whole:
        return Json(await _values.start(db, place))
    if (text := await _values.whole(db, place)) is None:
        raise NotFound("That value is no longer stored.")
    name = f"{place['kind']}.{'txt' if place['kind'] in ('traceback', 'turn') else 'json'}"
    return Response(text, media_type="text/plain", headers={"Content-Disposition": f'attachment; filename="{name}"'})


@router.get("/approvals")
async def approvals(db: Db, q: str = "", offset: Offset = 0) -> Json:
    return Json(await in_snapshot(db, partial(_waits.listed, search=q and checks.text("The search", q), offset=offset)))


@router.post("/answer", status_code=204)
async def answer(db: Db, body: Answer) -> None:
    await _waits.answer(db, body.delivery_id, checks.text("The step", body.step, 8 * checks.MAX_ID_BYTES), body.value)


@router.get("/dead-letters")
async def dead_letters(db: Db) -> Json:
    return Json(await in_snapshot(db, _dead_letters.listed))


@router.post("/replay")
async def replay(db: Db, body: Group) -> Json:
    ids = await in_snapshot(db, partial(_dead_letters.members, group=body.group, until=body.until))
    return Json(await deliveries.replay(db, failed=True, delivery_ids=ids, dry_run=body.dry_run))


@router.post("/discard")
async def discard(db: Db, body: Group) -> Json:
    ids = await in_snapshot(db, partial(_dead_letters.members, group=body.group, until=body.until))
    gone = await discarding.discard(db, failed=True, delivery_ids=ids, dry_run=body.dry_run)
    return Json({"deliveries": [row._asdict() for row in gone]})


@router.post("/settle")
async def settle(db: Db, body: Settlement) -> Json:
    return Json(
        await settling.settle(db, body.message_id, body.step, result=body.result, agent=body.agent, key=body.key)
    )
