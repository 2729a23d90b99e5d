"""/api/messages."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Query, Request

from postbus._model.errors import InvalidInput
from postbus._operations import publishing
from postbus._operations.publishing import Receipt
from postbus._operations.reading import message_list
from postbus._tools.server import cloud_events, replies, tenant_drafts
from postbus._tools.server.bodies import api_router, json_text, validated
from postbus._tools.server.guard import media_type
from postbus._tools.server.headers import IdempotencyKey, Trace
from postbus._tools.server.requests import Cursor, Limit, Publish
from postbus._tools.server.resources import Db, path_of
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import Tenant, TenantFilter, chosen

router = api_router("messages")

_BINARY_DATA = {"type": "object", "description": "With ce- headers: the CloudEvent's data."}
_PUBLISH: dict[str, Any] = {
    "parameters": cloud_events.HEADERS,
    "requestBody": {
        "content": {
            "application/json": {"schema": {"anyOf": [Publish.model_json_schema(), _BINARY_DATA]}},
            cloud_events.STRUCTURED: {"schema": cloud_events.SCHEMA},
            cloud_events.BATCH: {"schema": {"type": "array", "items": cloud_events.SCHEMA}},
        }
    },
}


def created(receipt: Receipt, collection: str, id: str | None) -> Json:
    location = path_of(collection, id or "")
    return Json(receipt._asdict(), 200 if receipt.duplicate else 201, {"Location": location})


@router.post(
    "/messages",
    status_code=201,
    response_model=replies.Receipt,
    responses={200: {"model": replies.Receipt | replies.Receipts, "description": "A duplicate, or a batch."}},
    openapi_extra=_PUBLISH,
)
async def publish(request: Request, db: Db, own: Tenant, key: IdempotencyKey, trace: Trace) -> Json:
    """Publishes a message, a CloudEvent in structured or binary mode, or a batch of CloudEvents in one commit."""
    kind = media_type(request.headers.get("content-type", ""))
    if kind == cloud_events.BATCH:
        rows = []
        for number, event in enumerate(cloud_events.batch(await json_text(request)), 1):
            try:
                rows.append(cloud_events.structured(event, own).traced(trace).row())
            except InvalidInput as problem:
                raise InvalidInput(f"Event {number}: {problem} Nothing was published.") from None
        await tenant_drafts.admit(db, rows, own)
        return Json({"items": [receipt._asdict() for receipt in await publishing.publish(db, rows)]})
    is_old = partial(publishing.is_old_message, db)
    if kind == cloud_events.STRUCTURED:
        draft = cloud_events.structured(await json_text(request), own)
    elif cloud_events.is_binary(request.headers):
        draft = cloud_events.binary(request.headers, await json_text(request) if await request.body() else None, own)
        if draft.tenant is None:
            draft = draft._replace(id=await cloud_events.binary_id(request.headers).id(is_old))
    else:
        body = validated(Publish, await json_text(request))
        tenant = chosen(own, body.tenant)
        draft = body.draft(id=body.id or await key.of(tenant).id(is_old), task_id=body.task_id, tenant=tenant)
    rows = [draft.traced(trace).row()]
    await tenant_drafts.admit(db, rows, own)
    (receipt,) = await publishing.publish(db, rows)
    return created(receipt, "messages", receipt.message_id)


@router.get("/messages", response_model=replies.MessagePage)
async def list_messages(
    db: Db,
    tenant: TenantFilter,
    task_id: str | None = None,
    type: str | None = None,
    topic: str | None = None,
    key: str | None = None,
    sender: str | None = None,
    status: Literal["pending", "dead", "withdrawn", "unrouted"] | None = None,
    q: Annotated[str | None, Query(description="A part of the id or the payload, in any case.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Json:
    """Lists messages, the newest first. With a filter, a page may be short and yet not the last."""
    equal = {"task_id": task_id, "type": type, "topic": topic, "key": key, "sender": sender}
    page = await message_list.list_messages(
        db, equal, status=status, search=q, limit=limit, cursor=cursor, tenant=tenant
    )
    return Json(page._asdict())


@router.get("/messages/{message_id:id}", response_model=replies.MessageDetail)
async def get_message(db: Db, tenant: Tenant, message_id: str) -> Json:
    """One message, with its whole payload and what became of it at each agent."""
    return Json(await message_list.get_message(db, message_id, tenant))
