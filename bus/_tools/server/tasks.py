"""/api/tasks, and the repair of dead letters."""

from typing import Annotated

from fastapi import Query

from postbus._model.addressing import start_id
from postbus._model.policies import Budget
from postbus._operations import control, prices, publishing
from postbus._operations.exact_json import raw
from postbus._operations.reading import task_list
from postbus._operations.reading.statuses import TaskStatus
from postbus._tools.server import replies, requests, tenant_drafts
from postbus._tools.server.bodies import api_router
from postbus._tools.server.headers import IdempotencyKey, Trace
from postbus._tools.server.messages import created
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import OwnTask, Tenant, TenantFilter, chosen
from postbus.recovery import Explanation, Replay
from postbus.recovery.explain import findings
from postbus.recovery.explain.history import history
from postbus.recovery.replay import deliveries
from postbus.recovery.replay.discard import Discarded, discard
from postbus.recovery.replay.settle import settle

router = api_router("tasks")

Search = Annotated[str | None, Query(description="A message's id, or a part of the task's id, type, error or result.")]
WithHistory = Annotated[bool, Query(alias="history", description="False leaves out messages, log, children and undos.")]


@router.post(
    "/tasks",
    status_code=201,
    response_model=replies.Receipt,
    responses={200: {"model": replies.Receipt, "description": "A duplicate."}},
)
async def start(db: Db, own: Tenant, body: requests.Start, key: IdempotencyKey, trace: Trace) -> Json:
    """Starts a task with its first message."""
    tenant = chosen(own, body.tenant)
    task_id = body.task_id or await key.of(tenant).id(lambda old: publishing.is_old_message(db, start_id(old)))
    rows = [body.draft(starts_task=True, task_id=task_id, tenant=tenant).traced(trace).row()]
    await tenant_drafts.admit(db, rows, own, starts_task=True)
    (receipt,) = await publishing.publish(db, rows)
    return created(receipt, "tasks", receipt.task_id)


@router.get("/tasks", response_model=replies.TaskPage)
async def list_tasks(
    db: Db,
    tenant: TenantFilter,
    status: TaskStatus | None = None,
    q: Search = None,
    type: Annotated[str | None, Query(description="Of the message that started it.")] = None,
    parent_id: Annotated[str | None, Query(description="Only the children of this task.")] = None,
    roots: Annotated[bool, Query(description="Only tasks that have no parent.")] = False,
    since: requests.Instant | None = None,
    until: requests.Instant | None = None,
    limit: requests.Limit = 50,
    cursor: requests.Cursor = None,
) -> Json:
    """Lists tasks, the newest first."""
    page = await task_list.list_tasks(
        db,
        status=status,
        search=q,
        type=type,
        parent=parent_id,
        roots=roots,
        since=since,
        until=until,
        limit=limit,
        cursor=cursor,
        tenant=tenant,
    )
    items = [task | {"result": raw(task["result"]), "progress": raw(task["progress"])} for task in page.items]
    return Json({"items": items, "next_cursor": page.next_cursor})


@router.get("/tasks/{task_id:id}", response_model=replies.TaskDetail)
async def show(db: Db, tenant: Tenant, task_id: OwnTask, with_history: WithHistory = True) -> Json:
    """One task, with its whole result and all that happened in it."""
    return Json(await task_list.get_task(db, task_id, await history(db, task_id, tenant) if with_history else {}))


@router.get("/tasks/{task_id:id}/explain", response_model=Explanation)
async def explain(db: Db, tenant: Tenant, task_id: OwnTask) -> Json:
    """Why the task has not completed, and how to mend it."""
    return Json(await findings.explain(db, task_id, tenant))


@router.post("/tasks/{task_id:id}/cancel", response_model=replies.Change)
async def cancel(db: Db, task_id: OwnTask) -> Json:
    """Ends the task and its descendants for good. Of one that has ended, it stops what is outstanding."""
    return Json((await control.cancel(db, task_id))._asdict())


@router.post("/cancel", response_model=replies.Cancellations)
async def cancel_many(db: Db, tenant: Tenant, body: requests.Cancel) -> Json:
    """Ends these tasks for good. Those with nothing left to stop, or that no longer have `status`, stay as they are."""
    changes = await control.cancel_many(db, body.task_ids, if_status=body.status, tenant=tenant)
    return Json({"items": [change._asdict() for change in changes]})


@router.post("/tasks/{task_id:id}/pause", response_model=replies.Change)
async def pause(db: Db, task_id: OwnTask) -> Json:
    """Starts nothing more in the task or its descendants until it is resumed, even if it has ended."""
    return Json((await control.pause(db, task_id))._asdict())


@router.post("/tasks/{task_id:id}/resume", response_model=replies.Change)
async def resume(db: Db, task_id: OwnTask) -> Json:
    """Lets a paused task go on."""
    return Json((await control.resume(db, task_id))._asdict())


@router.post("/tasks/{task_id:id}/budget", response_model=replies.Funds)
async def set_budget(db: Db, task_id: OwnTask, body: requests.Limits) -> Json:
    """Sets the limits that are named. A task that its budget paused goes on, or `paused_because` says why not."""
    limits = body.budget()
    return Json(await (control.budget(db, task_id) if limits == Budget() else control.set_budget(db, task_id, limits)))


@router.post("/prices", response_model=replies.Price)
async def set_price(db: Db, body: requests.Price) -> Json:
    """States a model's price. Its calls that had none are charged, and the tasks that this paused go on."""
    return Json(await prices.set_price(db, body.model, body.input, body.output))


@router.post("/tasks/{task_id:id}/replay", response_model=Replay)
async def replay_task(db: Db, tenant: Tenant, task_id: OwnTask, body: requests.ReplayTask | None = None) -> Json:
    """Runs the task's dead letters again, reusing their stored steps, and reopens it."""
    return Json(await deliveries.replay(db, task_ids=[task_id], tenant=tenant, **dict(body or ())))


@router.post("/replay", response_model=Replay)
async def replay(db: Db, own: Tenant, body: requests.ReplaySelected) -> Json:
    """Runs the selected dead letters again."""
    return Json(await deliveries.replay(db, **body.options(chosen(own, body.tenant))))


@router.post("/discard", response_model=Discarded, name="discard")
async def discard_selected(db: Db, own: Tenant, body: requests.Discard) -> Json:
    """Gives up on the selected dead letters, for good."""
    return Json(await discard(db, **body.options(chosen(own, body.tenant))))


@router.post("/settle", response_model=Replay, name="settle")
async def settle_step(db: Db, tenant: Tenant, body: requests.Settlement) -> Json:
    """Says what became of a step that is unsafe to repeat, or corrects its result. Its delivery is then replayed."""
    return Json(await settle(db, tenant=tenant, **body.options()))
