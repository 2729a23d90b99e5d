"""/api/tasks/{id}/fork."""

from pydantic import Field

from postbus._tools.server.bodies import JsonObject, api_router
from postbus._tools.server.headers import IdempotencyKey
from postbus._tools.server.requests import Body, Id, MessageId
from postbus._tools.server.resources import Db, path_of
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import OwnTask, Tenant
from postbus._tools.server.tenant_drafts import check_id
from postbus.recovery.fork import forks

router = api_router("tasks")


class Fork(Body):
    from_step: MessageId | None = Field(None, description="Reuse the work before this step. By default, none.")
    payload: JsonObject | None = Field(None, description="Another payload for the first message.")
    task_id: Id | None = Field(None, description="The same id twice is one fork. By default the Idempotency-Key.")
    repeat: list[MessageId] = Field([], description="Steps that may run a second time, though that is unsafe.")


@router.post(
    "/tasks/{task_id:id}/fork",
    status_code=201,
    response_model=forks.Forked,
    responses={200: {"model": forks.Forked, "description": "A duplicate."}},
)
async def fork(db: Db, own: Tenant, task_id: OwnTask, key: IdempotencyKey, body: Fork | None = None) -> Json:
    """Starts a new task that reuses this one's work up to a step, and leaves this one as it is."""
    body = body or Fork.model_validate({})
    payload = body.payload.text if body.payload else None
    check_id(fork_id := body.task_id or key.of(own).text, own)
    forked = await forks.fork(
        db, task_id, from_step=body.from_step, payload=payload, task_id=fork_id, repeat=body.repeat
    )
    return Json(forked, 200 if forked.duplicate else 201, {"Location": path_of("tasks", forked.task_id)})
