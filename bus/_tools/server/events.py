"""A task as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic
from typing import Annotated

from fastapi import Header, Query, Request
from starlette.responses import Response, StreamingResponse

from postbus._model.errors import DatabaseUnavailable, NotFound, SchemaError
from postbus._operations.exact_json import dumps
from postbus._operations.reading.task_events import LONGEST_PAUSE, Event, Watch
from postbus._tools.server.bodies import api_router
from postbus._tools.server.tenancy import Tenant
from postbus._tools.server.visitors import AccessEnded, Visitor

router = api_router("tasks")

_KEEP_ALIVE = 15.0
_EVENT = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "description": "Rises from 1. A chunk has none."},
        "event": {
            "enum": ["message", "step", "failure", "handled", "withdrawn", "progress", "child", "status", "chunk"]
        },
        "data": {"type": "string", "contentMediaType": "application/json"},
    },
}


@router.get(
    "/tasks/{task_id:id}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {"schema": _EVENT}}, "description": "The events."},
        204: {"description": "The task has ended, and you have all its events."},
    },
)
async def events(
    request: Request,
    tenant: Tenant,
    task_id: str,
    last_event_id: Annotated[int | None, Header(alias="Last-Event-ID", ge=0, le=2**53)] = None,
    after: Annotated[int | None, Query(ge=0, le=2**53, description="Stands in for a missing Last-Event-ID.")] = None,
    follow: Annotated[bool, Query(description="Go on after the task has ended.")] = False,
) -> Response:
    """Streams the task's events from its start, or from after Last-Event-ID, until it ends."""
    watch = Watch(
        request.app.state.streams_db, task_id, after if last_event_id is None else last_event_id, tenant=tenant
    )
    await watch.look()
    if watch.has_ended and not watch.is_behind and not follow:
        return Response(status_code=204)  # this status tells an EventSource not to come back
    return StreamingResponse(
        _stream(watch, follow, request.state.visitor, request.app.state.stopping),
        media_type="text/event-stream",
        headers={"X-Accel-Buffering": "no"},
    )


async def _stream(watch: Watch, follow: bool, visitor: Visitor, stopping: asyncio.Event) -> AsyncIterator[str]:
    yield "retry: 1000\n\n"
    # At a pruning, a migration or the end of the visitor's access, the stream ends. The next request is told why.
    with suppress(NotFound, SchemaError, AccessEnded):
        sent_at = monotonic()
        while not stopping.is_set():
            # An EventSource gives up for good at a 503, so the stream sits an outage out.
            with suppress(DatabaseUnavailable):
                await visitor.check()
                async for event in watch.news():
                    yield _frame(event)
                    sent_at = monotonic()
                    await visitor.check(unless_within=LONGEST_PAUSE)  # a slow reader can make the news last
                if watch.has_ended and not follow:
                    return
            if monotonic() - sent_at > _KEEP_ALIVE:
                yield ": waiting\n\n"
                sent_at = monotonic()
            await watch.look_again()


def _frame(event: Event) -> str:
    # In JSON a raw line break can only be white space, and here it would end the field.
    data = dumps(event.data).replace("\r", " ").replace("\n", " ")
    return ("" if event.number is None else f"id: {event.number}\n") + f"event: {event.kind}\ndata: {data}\n\n"
