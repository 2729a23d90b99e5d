"""Deliveries for agents that run outside Python. A lease is a claim with an expiry, and its name is the fence."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.run import with_large_values
from postbus._model import addressing, outcomes, trace_context
from postbus._model.errors import InvalidInput, NotFound, PostbusError, Reject
from postbus._model.policies import Retry
from postbus._model.rows import Claimed, MessageRow, Reply, Unfinished, deadline_for, weight
from postbus._operations.exact_json import raw
from postbus._operations.publishing import Draft

sql = Statements(__file__)
_ENDINGS = {"done": "completed", "retry": "failed", "dead": "failed", "release": "released"}


class Lease(NamedTuple):
    delivery_id: int
    token: int

    @classmethod
    def named(cls, name: str) -> "Lease":
        if not (parts := re.fullmatch("([0-9]{1,18})-([0-7][0-9a-f]{15})", name)):
            raise NotFound("That is no lease. Pass the `lease` of a claimed delivery.")
        return cls(int(parts[1]), int(parts[2], 16))

    def __str__(self) -> str:
        return f"{self.delivery_id}-{self.token:016x}"


class Claim(NamedTuple):
    deliveries: list[dict[str, Any]]
    next_in: float | None  # seconds until another may be due
    is_repeat: bool


async def appear(db: Database, worker: str, host: str, agent: str, types: Sequence[str] | None) -> list[str]:
    """Shows the worker as running. Returns the types that it takes: by default all of the agent's."""
    known = await db.value(sql.agent_types, addressing.agent_name(agent))
    if known is None:
        raise NotFound(f"There is no agent {agent!r}. Declare it first, with PUT /api/agents/NAME.")
    for name in types or ():
        if name not in known:
            raise InvalidInput(f"{agent} does not subscribe to {name!r}; it takes {', '.join(known)}.")
    taken = list(types or known)
    await db.fetch(sql.record_http_worker, worker, host, json.dumps({agent: taken}))
    return taken


async def claim(
    db: Database, worker: str, agent: str, types: list[str], limit: int, seconds: float, key: str | None
) -> Claim:
    """With the `key` of an earlier claim, it returns those of its leases that still hold."""

    async def take(connection: Connection) -> list[asyncpg.Record]:
        return await connection.fetch(sql.lease, worker, agent, types, secrets.randbits(63), limit, seconds, key)

    # As a transaction, so that a claim whose answer from Postgres was lost is not left to expire.
    ((rows, next_in, expires_at, is_repeat),) = await db.transact(take, deadline=30)
    claims = sorted((Claimed(*row) for row in rows or ()), key=lambda each: (-each.priority, each.run_at, each.id))
    return Claim([await _delivery(db, each, expires_at) for each in claims], next_in, is_repeat)


async def _delivery(db: Database, claim: Claimed, expires_at: datetime) -> dict[str, Any]:
    if claim.payload is None or claim.state_is_large:
        claim = await with_large_values(db, claim)
    shown = ("message_id", "task_id", "agent", "key", "type", "topic", "sender", "wants_reply")
    return {
        "lease": str(Lease(claim.id, claim.token)),
        "expires_at": expires_at,
        **{name: getattr(claim, name) for name in shown},
        "attempt": claim.attempts + 1,
        **trace_context.headers(claim.trace),
        "payload": raw(claim.payload),
        "state": None if claim.mailbox is None else raw(claim.state),
    }


async def extend(db: Database, lease: Lease, seconds: float | None) -> datetime:
    """From now, by default for as long as it was first taken."""
    expires_at: datetime | None = await db.value(sql.renew_lease, *lease, seconds)
    return expires_at or _lost(None)


async def report_progress(db: Database, lease: Lease, value: str) -> None:
    """Takes JSON. Does nothing if the lease has ended or is lost."""
    outcomes.check_progress(value)
    if claim := await _claim_of(db, lease):
        if claim.task_id is None:
            raise InvalidInput("This message belongs to no task, so there is no progress to show. Leave it out.")
        await db.fetch(sql.write_progress, [lease.delivery_id], [lease.token], [value])


async def complete(
    db: Database,
    lease: Lease,
    *,
    state: str | None,
    messages: Sequence[Draft],
    reply: str | None,
    reply_type: str | None,
    outcome: str | None,
    result: str | None,  # or the error, of a task that failed
    spent: str | None,
    max_depth: int | None,
) -> None:
    """Commits all of it with the inbox row, or nothing. A repeat does nothing. Values are JSON text."""
    ending, size = None, 0
    if claim := await _claim_of(db, lease):
        if state is not None and claim.mailbox is None:
            raise InvalidInput(f'{claim.agent} has no state. Leave it out, or declare the agent with "per".')
        if outcome and claim.task_id is None:
            raise InvalidInput("This message belongs to no task, so there is none to end. Leave the outcome out.")
        try:
            rows = [_descendant(draft, claim, outcome, max_depth) for draft in messages]
        except Reject as reason:
            await fail(db, lease, str(reason), None, Retry(attempts=1), None, spent)
            raise PostbusError(f"The delivery is now a dead letter. {reason}") from None
        ending = outcomes.finished(
            claim,
            has_state=claim.mailbox is not None,
            new_state=state,
            messages=rows,
            reply=Reply(reply or "null", reply_type),
            outcome=outcome,
            result=result,
            spent=spent,
        )
        size = weight(rows, state, reply, ending.result)
    ended = await db.value(sql.close_lease, *lease, ending and [ending], None, deadline=deadline_for(size))
    if ended != "done":
        _lost(ended)


async def _claim_of(db: Database, lease: Lease) -> Claimed | None:
    """None if the lease has ended or is lost. Closing it then says which."""
    return next((Claimed(*row) for row in await db.fetch(sql.leased_claim, *lease)), None)


def _descendant(draft: Draft, claim: Claimed, outcome: str | None, max_depth: int | None) -> MessageRow:
    outcomes.check_depth(draft.type or "", claim, max_depth, 'complete with "max_depth": null,')
    if draft.key is None:
        draft = draft._replace(key=claim.message_key, inherits_key=True)
    draft = draft._replace(task_id=draft.task_id if draft.starts_task else claim.task_id).traced(claim.trace)
    draft = draft._replace(parent=outcomes.parent_of_new_task(claim, outcome, draft.detached))
    return outcomes.descendant(draft.row(), claim, max_depth, draft.trace)


async def fail(
    db: Database, lease: Lease, error: str, traceback: str | None, retry: Retry, delay: float | None, spent: str | None
) -> bool:
    """Uses up an attempt. Returns whether the delivery is now a dead letter."""
    claim = await _claim_of(db, lease)
    endings = claim and [outcomes.failed(claim, retry, spent, error, traceback, delay)]
    ended: str | None = await db.value(sql.close_lease, *lease, None, endings)
    return ended == "dead" if ended in ("retry", "dead") else _lost(ended)


async def release(db: Database, lease: Lease) -> None:
    """Hands the delivery back at no cost."""
    if (ended := await db.value(sql.close_lease, *lease, None, [Unfinished(*lease, None, "release")])) != "release":
        _lost(ended)


def _lost(ended: str | None) -> NoReturn:
    if ended:
        raise PostbusError(f"This lease was already {_ENDINGS[ended]}, and stays so. Claim the next delivery.")
    raise PostbusError(
        "This lease no longer holds: it expired or ended, its task was cancelled or timed out, or its state was "
        "replaced. Nothing was committed. Drop the work, and claim again."
    )
