"""/api/waits, and signals."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from postbus._operations import answers
from postbus._operations.exact_json import Raw, raw
from postbus._operations.reading import wait_list
from postbus._tools.server.bodies import AnyJson, api_router
from postbus._tools.server.headers import IdempotencyKey
from postbus._tools.server.requests import Body, Cursor, Id, Limit, Name
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import OwnTask, Tenant, TenantFilter

router = api_router("waits")


class Wait(BaseModel):
    wait_id: str
    task_id: str
    agent: str
    key: str
    name: str = Field(description="Of its signal.")
    prompt: str | None
    details: Any
    json_schema: dict[str, Any] | None = Field(alias="schema", description="Of its answer. Null if any will do.")
    asked_at: datetime
    tenant: str | None
    earlier_answer: str | None = Field(description="Who answered what before the question changed. It does not count.")


class WaitPage(BaseModel):
    items: list[Wait]
    next_cursor: str | None


class Answer(Body):
    value: AnyJson = Field(description='For an approval: true, false or {"approved": ..., "reason": ...}.')


class Answered(BaseModel):
    wait_id: str
    task_id: str


class Signal(Body):
    name: Name = Field(description="The name given to ctx.wait_for.")
    value: AnyJson = Field(default_factory=lambda: Raw("null"))
    id: Id | None = Field(None, description="The same id twice is one signal. By default the Idempotency-Key.")


class Signalled(BaseModel):
    task_id: str
    name: str
    id: str
    awaited: bool = Field(description="A handler was waiting for it. If not, it is kept.")
    note: str | None = Field(description="Why it may not do what was meant.")


@router.get("/waits", response_model=WaitPage)
async def list_waits(
    db: Db, tenant: TenantFilter, task_id: str | None = None, limit: Limit = 50, cursor: Cursor = None
) -> Json:
    """Lists what waits for an answer, the oldest first."""
    page = await wait_list.list_waits(db, task_id=task_id, limit=limit, cursor=cursor, tenant=tenant)
    items = [wait | {part: raw(wait[part]) for part in ("details", "schema")} for wait in page.items]
    return Json({"items": items, "next_cursor": page.next_cursor})


@router.post("/waits/{wait_id:id}/answer", response_model=Answered)
async def answer(db: Db, tenant: Tenant, wait_id: str, body: Answer) -> Json:
    """Answers one wait. Refused with 409 if it has an answer or has ended, and with 422 if the value does not fit."""
    return Json({"wait_id": wait_id, "task_id": await answers.answer(db, wait_id, body.value.text, tenant)})


@router.post("/tasks/{task_id:id}/signal", response_model=Signalled)
async def signal(db: Db, task_id: OwnTask, body: Signal, key: IdempotencyKey) -> Json:
    """Sends a value to the task's ctx.wait_for."""
    id = body.id or await key.id(lambda old: answers.is_old_signal(db, task_id, body.name, old))
    sent = await answers.signal(db, task_id, body.name, body.value.text, id)
    return Json({"task_id": task_id, "name": body.name, **sent._asdict()})
