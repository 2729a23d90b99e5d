"""A task's events as objects."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from typing import Any

from postbus import events
from postbus._db.database import Database
from postbus._model.errors import DatabaseUnavailable
from postbus._operations.exact_json import Raw
from postbus._operations.reading.task_events import Event, Watch

_CLASSES: dict[str, type[events.Event]] = {
    "message": events.MessageEvent,
    "step": events.StepEvent,
    "failure": events.FailureEvent,
    "handled": events.HandledEvent,
    "withdrawn": events.WithdrawnEvent,
    "progress": events.ProgressEvent,
    "child": events.ChildEvent,
    "status": events.StatusEvent,
}


async def feed(
    db: Database, task_id: str, after: int | None, follow: bool, tenant: str | None
) -> AsyncIterator[events.Event]:
    watch = Watch(db, task_id, after, max_bytes=None, tenant=tenant)
    await watch.look()
    while True:
        with suppress(DatabaseUnavailable):
            async for event in watch.news():
                yield _typed(event)
            if watch.has_ended and not follow:
                return
        await watch.look_again()


def _typed(event: Event) -> events.Event:
    if isinstance(event.data, events.Chunk):
        return event.data
    kind, data = _CLASSES[event.kind], event.data | {"id": event.number}
    return kind(**{field.name: _value(field.type, data.get(field.name)) for field in fields(kind)})


def _value(annotation: object, value: object) -> Any:
    if isinstance(value, Raw):
        return json.loads(value.text)
    return datetime.fromisoformat(value) if annotation is datetime and isinstance(value, str) else value
