"""Declares agents that have no Python class, and reads what is stored about any agent."""

import json
from collections.abc import Sequence
from typing import Any

from postbus._db.database import LONG_DEADLINE, Database
from postbus._model import addressing, checks
from postbus._model.errors import InvalidInput, NotFound
from postbus._model.policies import Rate
from postbus._operations.publishing import type_name

_AGENT = """
SELECT name, per, CASE WHEN holds_on_dead_letter THEN 'hold' ELSE 'continue' END AS on_dead_letter, concurrency,
    rate_count, extract(epoch FROM rate_period)::float8 AS rate_period,
    array(SELECT ROW(type, topic, key) FROM postbus._subscribers WHERE agent = name ORDER BY topic, type, key)
FROM postbus._agents WHERE name = $1
"""
_UNSUBSCRIBE = """
DELETE FROM postbus._subscribers WHERE agent = $1 AND topic = $2 AND ($3::text IS NULL OR type = $3) RETURNING true
"""


async def declare(
    db: Database,
    name: str,
    subscriptions: Sequence[tuple[str, str | None]],
    *,
    per: str | None,
    holds: bool,
    concurrency: int | None,
    rate: Rate | None,
) -> None:
    """`subscriptions` are types, each with a topic or None. It only adds, so old and new code can run together."""
    if addressing.agent_name(name) == "postbus":
        raise InvalidInput("The name 'postbus' is the bus's own; choose another.")
    if holds and per is None:
        raise InvalidInput('An agent with no state has no mailbox to hold. Set "per", or leave on_dead_letter out.')
    pairs = [(checks.topic_pattern(topic or type_name(kind)), type_name(kind)) for kind, topic in subscriptions]
    agent = {
        "name": name,
        "per": per,
        "types": sorted({kind for _, kind in pairs}),
        "holds": holds,
        "concurrency": concurrency,
        "rate_count": rate and rate.count,
        "rate_period": rate and rate.per,
        "subscriptions": pairs,
    }
    await db.fetch("SELECT postbus._register_agents($1)", json.dumps([agent]), deadline=LONG_DEADLINE)


async def describe(db: Database, name: str) -> dict[str, Any]:
    rows = await db.fetch(_AGENT, addressing.agent_name(name))
    if not rows:
        raise NotFound(f"There is no agent {name!r}.")
    *settings, count, period, subscriptions = rows[0]
    return dict(zip(("name", "per", "on_dead_letter", "concurrency"), settings, strict=True)) | {
        "rate": count and {"count": count, "per": period},
        "subscriptions": [{"type": kind, "topic": topic, "key": key} for kind, topic, key in subscriptions],
    }


async def unsubscribe(db: Database, name: str, topic: str, kind: str | None) -> None:
    """Deliveries already made still run."""
    await db.fetch(
        _UNSUBSCRIBE,
        addressing.agent_name(name),
        checks.topic_pattern(topic),
        None if kind is None else type_name(kind),
    )
