"""Deliveries for agents that run outside Python. A lease is a claim with an expiry, and its name is the fence."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._model import addressing, checks
from postbus._model.errors import InvalidInput, NotFound, PostbusError
from postbus._model.policies import Retry, rest_after
from postbus._model.rows import Claimed, Finished, MessageRow, Unfinished, deadline_for, weight
from postbus._operations.exact_json import raw
from postbus._operations.publishing import Draft

_LEASE = "SELECT * FROM postbus._lease($1, $2, $3, $4, $5, $6, $7)"
_LARGE_VALUES = """
SELECT (SELECT payload FROM postbus.outbox WHERE message_id = $1),
    (SELECT state FROM postbus._states WHERE agent = $2 AND key = $3)
"""
# Read with no lock: none of it changes while the token stands, and the commit checks the token.
_HELD = """
SELECT d.*, coalesce(m.key, d.key) AS message_key, coalesce(m.depth, 0) AS depth, m.trace,
    (SELECT ordinal FROM postbus._states s WHERE s.agent = d.agent AND s.key = d.key) AS ordinal
FROM postbus._deliveries d LEFT JOIN postbus.outbox m USING (message_id) WHERE d.id = $1 AND d.token = $2
"""
_END = "SELECT postbus._close_lease($1, $2, $3, $4)"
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


class Spent(NamedTuple):
    tokens: int | None = None
    cost: Decimal | None = None


class Claim(NamedTuple):
    deliveries: list[dict[str, Any]]
    next_in: float | None  # seconds until another may be due
    is_repeat: bool


async def appear(db: Database, worker: str, host: str, agent: str, types: Sequence[str] | None) -> list[str]:
    """Shows the worker as running. Returns the types that it takes: by default all of the agent's."""
    known = await db.value("SELECT types FROM postbus._agents WHERE name = $1", addressing.agent_name(agent))
    if known is None:
        raise NotFound(f"There is no agent {agent!r}. Declare it first, with PUT /api/agents/NAME.")
    for name in types or ():
        if name not in known:
            raise InvalidInput(f"{agent} does not subscribe to {name!r}; it takes {', '.join(known)}.")
    taken = list(types or known)
    await db.fetch("SELECT postbus._record_http_worker($1, $2, $3)", worker, host, json.dumps({agent: taken}))
    return taken


async def claim(
    db: Database, worker: str, agent: str, types: list[str], limit: int, seconds: float, key: str | None
) -> Claim:
    """With the `key` of an earlier claim, it returns those of its leases that still hold."""

    async def take(connection: Connection) -> list[asyncpg.Record]:
        return await connection.fetch(_LEASE, worker, agent, types, secrets.randbits(63), limit, seconds, key)

    # As a transaction, so that a claim whose answer from Postgres was lost is not left to expire.
    ((rows, next_in, expires_at, is_repeat),) = await db.transact(take, deadline=30)
    claims = sorted((Claimed(*row) for row in rows or ()), key=lambda each: (-each.priority, each.run_at, each.id))
    return Claim([await _delivery(db, each, expires_at) for each in claims], next_in, is_repeat)


async def _delivery(db: Database, claim: Claimed, expires_at: datetime) -> dict[str, Any]:
    payload, state = claim.payload, claim.state
    if payload is None or claim.state_is_large:
        ((payload, state),) = await db.fetch(_LARGE_VALUES, claim.message_id, claim.agent, claim.key, deadline=90)
    shown = ("message_id", "task_id", "agent", "key", "type", "topic", "sender", "wants_reply")
    return {
        "lease": str(Lease(claim.id, claim.token)),
        "expires_at": expires_at,
        **{name: getattr(claim, name) for name in shown},
        "attempt": claim.attempts + 1,
        "traceparent": claim.trace,
        "payload": raw(payload),
        "state": None if claim.mailbox is None else raw(state),
    }


async def extend(db: Database, lease: Lease, seconds: float | None) -> datetime:
    """From now, by default for as long as it was first taken."""
    expires_at: datetime | None = await db.value("SELECT postbus._renew_lease($1, $2, $3)", *lease, seconds)
    return expires_at or _lost(None)


async def complete(
    db: Database,
    lease: Lease,
    *,
    state: str | None,
    messages: Sequence[Draft],
    reply: str | None,
    reply_type: str | None,
    outcome: tuple[str, str] | None,
    spent: Spent,
    max_depth: int | None,
) -> None:
    """Commits all of it with the inbox row, or nothing. A repeat does nothing. Values are JSON text."""
    done, size = None, 0
    for held in await db.fetch(_HELD, *lease):
        has_state = held["mailbox"] is not None
        if state is not None and not has_state:
            raise InvalidInput(f'{held["agent"]} has no state. Leave it out, or declare the agent with "per".')
        if outcome and held["task_id"] is None:
            raise InvalidInput("This message belongs to no task, so there is none to end. Leave the outcome out.")
        # An agent that loops on purpose starts the count again, as in Python.
        depth = 0 if max_depth is None else held["depth"] + 1
        if messages and max_depth is not None and depth > max_depth:
            reason = (
                f"{messages[0].type} would pass a causal depth of {max_depth:,} messages, so agents may be answering "
                'each other for ever. If the loop is meant, complete with "max_depth": null, and replay.'
            )
            await fail(db, lease, reason, None, Retry(attempts=1), None, spent)
            raise PostbusError(f"The delivery is now a dead letter. {reason}")
        rows = [_descendant(draft, held, depth) for draft in messages]
        done = Finished(
            *lease,
            held["mailbox"],
            ordinal=(held["ordinal"] or 0) + 1 if has_state else None,
            state=state,
            messages=rows or None,
            reply=(reply or "null") if held["wants_reply"] else None,
            reply_type=reply_type if held["wants_reply"] else None,
            outcome=outcome[0] if outcome else None,
            result=outcome[1] if outcome else None,
            tokens=spent.tokens,
            cost=spent.cost,
        )
        size = weight(rows, state, reply, done.result)
    ended = await db.value(_END, *lease, done and [done], None, deadline=deadline_for(size))
    if ended != "done":
        _lost(ended)


def _descendant(draft: Draft, held: asyncpg.Record, depth: int) -> MessageRow:
    row = (
        draft._replace(
            key=held["message_key"] if draft.key is None else draft.key,
            task_id=draft.task_id if draft.starts_task else held["task_id"],
            priority=held["priority"] if draft.priority is None else draft.priority,
        )
        .traced(held["trace"])
        .row()
    )
    return row._replace(
        sender=held["agent"],
        sender_key=held["key"],
        caused_by=held["message_id"],
        depth=depth,
        after_timeout=held["after_timeout"] and row.task_id == held["task_id"],
    )


async def fail(
    db: Database, lease: Lease, error: str, traceback: str | None, retry: Retry, delay: float | None, spent: Spent
) -> bool:
    """Uses up an attempt. Returns whether the delivery is now a dead letter."""
    undone = None
    for held in await db.fetch(_HELD, *lease):
        attempt = held["attempts"] + 1
        undone = Unfinished(
            *lease,
            held["mailbox"],
            kind="dead" if attempt >= retry.attempts else "retry",
            delay=rest_after(retry, attempt) if delay is None else delay,
            error=checks.storable(error, 8000),
            traceback=traceback and checks.storable(traceback, 64_000),
            tokens=spent.tokens,
            cost=spent.cost,
        )
    ended: str | None = await db.value(_END, *lease, None, undone and [undone])
    return ended == "dead" if ended in ("retry", "dead") else _lost(ended)


async def release(db: Database, lease: Lease) -> None:
    """Hands the delivery back at no cost."""
    if (ended := await db.value(_END, *lease, None, [Unfinished(*lease, None, "release")])) != "release":
        _lost(ended)


def _lost(ended: str | None) -> NoReturn:
    if ended:
        raise PostbusError(f"This lease was already {_ENDINGS[ended]}, and stays so. Claim the next delivery.")
    raise PostbusError(
        "This lease no longer holds: it expired or ended, its task was cancelled or timed out, or its state was "
        "replaced. Nothing was committed. Drop the work, and claim again."
    )
