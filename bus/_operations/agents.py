"""Declares agents that have no Python class, changes subscriptions, and reads what is stored about an agent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.statements import Statements
from postbus._engine.connections import register
from postbus._model import addressing, checks
from postbus._model.errors import InvalidInput, NotFound
from postbus._model.policies import Rate
from postbus._model.rows import Registration
from postbus._operations.publishing import type_name

sql = Statements(__file__)


class Subscription(NamedTuple):
    type: str
    topic: str | None  # by default the type


async def declare(
    db: Database,
    name: str,
    subscriptions: Sequence[Subscription],
    *,
    per: str | None,
    holds: bool,
    concurrency: int | None,
    rate: Rate | None,
    tenant_concurrency: int | None = None,
    tenant_rate: Rate | None = None,
) -> None:
    if addressing.agent_name(name) == "postbus":
        raise InvalidInput("The name 'postbus' is the bus's own; choose another.")
    if holds and per is None:
        raise InvalidInput('An agent with no state has no mailbox to hold. Set "per", or leave on_dead_letter out.')
    pairs = [(checks.topic_pattern(s.topic or type_name(s.type)), type_name(s.type)) for s in subscriptions]
    types = sorted({kind for _, kind in pairs})
    limits = concurrency, *_count_and_period(rate), tenant_concurrency, *_count_and_period(tenant_rate)
    await register(db, [Registration(name, per, types, pairs, holds, *limits)])


def _count_and_period(rate: Rate | None) -> tuple[int | None, float | None]:
    return (rate.count, checks.seconds("per", rate.per)) if rate else (None, None)


async def describe(db: Database, name: str) -> dict[str, Any]:
    rows = await db.fetch(sql.agent, addressing.agent_name(name))
    if not rows:
        raise NotFound(f"There is no agent {name!r}.")
    agent = dict(rows[0])
    for rate in ("rate", "tenant_rate"):
        count, period = agent.pop(f"{rate}_count"), agent.pop(f"{rate}_period")
        agent[rate] = count and {"count": count, "per": period}
    subscriptions = [{"type": kind, "topic": topic, "key": key} for kind, topic, key in agent.pop("subscriptions")]
    return agent | {"subscriptions": subscriptions}


async def subscribe(db: Database, topic: str, agent: str, key: str | None) -> None:
    await db.fetch(sql.subscribe, topic, agent, key, deadline=LONG_DEADLINE)


async def unsubscribe_instance(db: Database, topic: str, agent: str, key: str | None) -> bool:
    """Undoes `subscribe`, and says whether there was such a subscription. Deliveries already made still run."""
    return bool(await db.fetch(sql.unsubscribe_instance, topic, agent, key))


async def unsubscribe(db: Database, name: str, topic: str, kind: str | None) -> None:
    """Removes the agent's subscriptions to a topic, for one type or all. Deliveries already made still run."""
    name, topic = addressing.agent_name(name), checks.topic_pattern(topic)
    await db.fetch(sql.unsubscribe_type, topic, name, None if kind is None else type_name(kind))
