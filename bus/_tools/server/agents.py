"""/api/agents and /api/leases: agents in other languages."""

import asyncio
from contextlib import suppress
from time import monotonic

from fastapi import Request

from postbus._db.listener import MAIL, Mail
from postbus._model import checks
from postbus._model.policies import Rate, Retry
from postbus._operations import agents, leases
from postbus._operations.leases import Lease
from postbus._operations.publishing import type_name
from postbus._tools.server import agent_bodies as bodies
from postbus._tools.server.bodies import api_router
from postbus._tools.server.headers import IdempotencyKey, Trace
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json

router = api_router("agents")

_POLL = 1.0  # notifications only save time


@router.put("/agents/{name:id}", response_model=bodies.Agent)
async def subscribe(db: Db, name: str, body: bodies.Declaration) -> Json:
    """Declares an agent, and adds these subscriptions to those it has. Call it at every start."""
    await agents.declare(
        db,
        name,
        [agents.Subscription(type=each.type, topic=each.topic) for each in body.subscriptions],
        per=body.per,
        holds=body.on_dead_letter == "hold",
        concurrency=body.concurrency,
        rate=Rate(body.rate.count, body.rate.per) if body.rate else None,
        tenant_concurrency=body.tenant_concurrency,
        tenant_rate=Rate(body.tenant_rate.count, body.tenant_rate.per) if body.tenant_rate else None,
    )
    return Json(await agents.describe(db, name))


@router.get("/agents/{name:id}", response_model=bodies.Agent)
async def get_agent(db: Db, name: str) -> Json:
    """An agent's settings and subscriptions."""
    return Json(await agents.describe(db, name))


@router.delete("/agents/{name:id}/subscriptions", response_model=bodies.Agent)
async def unsubscribe(db: Db, name: str, topic: str, type: str | None = None) -> Json:
    """Removes the agent's subscriptions to a topic. Deliveries already made still run."""
    await agents.unsubscribe(db, name, topic, type)
    return Json(await agents.describe(db, name))


@router.post("/agents/{name:id}/claim", response_model=bodies.Claimed)
async def claim(request: Request, db: Db, name: str, key: IdempotencyKey, body: bodies.Claim | None = None) -> Json:
    """Leases deliveries that are due, at most one for each mailbox. With Idempotency-Key it is safe to repeat."""
    asked, state = body or bodies.Claim.model_validate({}), request.app.state
    worker = "http:" + checks.text("The worker's name", asked.worker or name, checks.MAX_NAME_BYTES)
    host = request.client.host if request.client else ""
    give_up_at, has_mail = monotonic() + asked.wait, asyncio.Event()

    def hear(channel: str, payload: str | None) -> None:
        if channel == MAIL and ((mail := Mail.read(payload)) is None or mail.agent == name):
            has_mail.set()

    if asked.wait:
        state.listener.add(hear)
    try:
        while not await request.is_disconnected():
            has_mail.clear()
            types = await leases.appear(db, worker, host, name, asked.types)
            claimed = await leases.claim(db, worker, name, types, asked.limit, asked.lease, key.text)
            deliveries, next_in = claimed.deliveries, claimed.next_in
            # A lost client's leases would idle until they expire. With a key, its repeat may have them already.
            if deliveries and key.text is None and await request.is_disconnected():
                for delivery in deliveries:
                    await leases.release(db, Lease.named(delivery["lease"]))
                break
            left = give_up_at - monotonic()
            # A claim may come back empty only because it had to put a long queue in order.
            is_over = left <= 0 and (next_in is None or next_in > 0 or left < -1)
            if deliveries or claimed.is_repeat or is_over or state.stopping.is_set():
                return Json({"deliveries": deliveries})
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, _POLL, _POLL if next_in is None else next_in)):
                    await has_mail.wait()
            await request.state.visitor.check()
    finally:
        state.listener.remove(hear)
    return Json({"deliveries": []})


@router.post("/leases/{lease:id}/extend", response_model=bodies.Extended)
async def extend(db: Db, lease: str, body: bodies.Extension | None = None) -> Json:
    """Keeps the delivery for longer. A 409 means that it is lost: stop working on it."""
    if body and body.progress:
        await leases.report_progress(db, Lease.named(lease), body.progress.text)
    return Json({"expires_at": await leases.extend(db, Lease.named(lease), body.lease if body else None)})


@router.post("/leases/{lease:id}/complete", response_model=bodies.Ended)
async def complete(db: Db, lease: str, trace: Trace, body: bodies.Completion | None = None) -> Json:
    """Commits the inbox row, state, messages, reply and the task's outcome together. It is safe to repeat."""
    done = body or bodies.Completion.model_validate({})
    await leases.complete(
        db,
        Lease.named(lease),
        state=done.state.text if done.state else None,
        messages=[message.draft().traced(trace) for message in done.messages],
        reply=done.reply.text if done.reply else None,
        reply_type=None if done.reply_type is None else type_name(done.reply_type),
        outcome=done.outcome,
        result=done.result_or_error(),
        spent=done.spent(),
        max_depth=done.max_depth,
    )
    return Json({"status": "handled"})


@router.post("/leases/{lease:id}/fail", response_model=bodies.Ended)
async def fail(db: Db, lease: str, body: bodies.Failure) -> Json:
    """Records a failed attempt. The delivery runs again later, or becomes a dead letter. It is safe to repeat."""
    retry = Retry(attempts=body.attempts)
    is_dead = await leases.fail(db, Lease.named(lease), body.error, body.traceback, retry, body.delay, body.spent())
    return Json({"status": "dead" if is_dead else "retrying"})


@router.post("/leases/{lease:id}/release", response_model=bodies.Ended)
async def release(db: Db, lease: str) -> Json:
    """Hands the delivery back without using an attempt, as at a shutdown."""
    await leases.release(db, Lease.named(lease))
    return Json({"status": "released"})
