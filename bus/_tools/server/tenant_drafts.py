"""What a tenant's token may publish. It must pass neither for the bus nor ahead of the other tenants."""

import re
from collections.abc import Sequence

from fastapi import HTTPException

from postbus._db.database import Database
from postbus._model.addressing import tenant_id
from postbus._model.errors import no_such_task
from postbus._model.message import DeliveryFailed, TaskCancelled, TaskStalled, TaskTimedOut
from postbus._model.rows import MessageRow
from postbus._operations import ownership

_RESERVED = "postbus."
_CHAT = "postbus.ChatMessage"  # begins a team's task, on the team's topic
_OPEN_TOPICS = (_CHAT, "postbus.team:")
_EVENTS = {kind.__wire_name__ for kind in (DeliveryFailed, TaskCancelled, TaskStalled, TaskTimedOut)}
_TICK = re.compile(r"@\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ\Z")  # ends the id that a schedule will give its message


async def admit(db: Database, rows: Sequence[MessageRow], own: str | None, *, starts_task: bool = False) -> None:
    """Raises unless the token, whose tenant is `own`, may publish all of these."""
    if own is None:
        return
    named = [] if starts_task else list({row.task_id for row in rows if row.task_id})
    owners = await ownership.tenants_of_tasks(db, named)
    for row in rows:
        if row.task_id in owners and owners[row.task_id] != own:
            raise no_such_task(row.task_id)
        check_id(None if row.task_id in owners else row.task_id, own)
        check_id(None if starts_task else row.message_id, own)
        if row.type in _EVENTS or (row.type.startswith(_RESERVED) and row.type != _CHAT):
            raise HTTPException(403, f"The type {row.type!r} is the bus's own. Publish one of your application's.")
        if row.topic.startswith(_RESERVED) and not row.topic.startswith(_OPEN_TOPICS):
            raise HTTPException(403, f"The topic {row.topic!r} is the bus's own. Choose another.")
        if (row.priority or 0) > 0:
            raise HTTPException(403, "A priority above 0 would go ahead of all other tenants. Send 0 or less.")


def check_id(id: str | None, own: str | None) -> None:
    """Whoever took an id that the bus will need would keep it from another tenant's work."""
    if own is None or id is None or id.startswith(tenant_id(own, "")):
        return
    if id.startswith(_RESERVED) or _TICK.search(id):
        raise HTTPException(
            403,
            f"The id {id!r} begins with {_RESERVED!r} or ends in @ and a time, as the bus's own do. Choose another.",
        )
