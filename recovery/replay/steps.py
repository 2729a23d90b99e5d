"""The part of a replay that decides which stored steps stand."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

import asyncpg

from postbus._db.dsn import Connection
from postbus._model.errors import InvalidInput

_NAMES_SHOWN = 50

_NAMES = """
SELECT name FROM postbus._steps WHERE delivery_id = ANY ($1) GROUP BY name ORDER BY name = $2 DESC, min(position)
LIMIT $3
"""
# A step that is unsafe to repeat goes only when it is the one named. If its outcome is unknown, only
# settling clears it.
_DROP_FROM = """
DELETE FROM postbus._steps s USING postbus._steps first
WHERE first.delivery_id = ANY ($1) AND first.name = $2
    AND s.delivery_id = first.delivery_id AND s.position >= first.position AND s.status <> 'started'
    AND (NOT s.once OR s.name = $2)
RETURNING s.delivery_id, s.position, s.name, CASE s.kind WHEN 'ask' THEN s.awaits END AS request
"""
_WITHDRAW_REQUESTS = """
SELECT postbus._withdraw_deliveries(array(SELECT id FROM postbus._deliveries WHERE id = ANY ($1) AND message_id = ANY ($2)),
    'a replay dropped the ask that sent it')
"""
_UNANSWERED = "s.delivery_id = ANY ($1) AND s.kind = 'ask' AND s.status IN ('failed', 'waiting', 'abandoned')"
_DROP_WITHDRAWN_ASKS = f"""
DELETE FROM postbus._steps s
WHERE {_UNANSWERED} AND EXISTS (SELECT FROM postbus._withdrawn w WHERE w.message_id = s.awaits)
RETURNING delivery_id, position, name
"""
# The ask waits again, with its whole time-out, once the handler reaches it. Until then it is abandoned:
# mended code may ask something else, which beside a waiting ask is rejected as a renamed one.
_RENEW_ASKS = f"""
UPDATE postbus._steps s SET status = 'abandoned', error = NULL, finished_at = NULL, started_at = $2,
    wake_at = $2::timestamptz + (wake_at - started_at)
WHERE {_UNANSWERED} AND NOT EXISTS (SELECT FROM postbus._answer(s.awaits) a WHERE a.status = 'failed')
"""
_REUSED = """
SELECT delivery_id, position, name FROM postbus._steps
WHERE delivery_id = ANY ($1) AND status IN ('done', 'failed', 'timed_out')
"""


async def drop_from(connection: Connection, ids: list[int], step: str) -> list[asyncpg.Record]:
    """Drops the step and the later ones, in those of the deliveries that have it."""
    names = [row["name"] for row in await connection.fetch(_NAMES, ids, step, _NAMES_SHOWN + 1)]
    if ids and step not in names:
        listed = ", ".join(map(repr, names[:_NAMES_SHOWN])) + (" and more" if len(names) > _NAMES_SHOWN else "")
        has = f"Their steps are {listed}." if names else "They have no stored steps, so leave the step out."
        raise InvalidInput(f"None of the deliveries to replay has a step {step!r}. {has}")
    dropped = await connection.fetch(_DROP_FROM, ids, step)
    # The caller will send these afresh, and the callee must not work twice.
    if requests := [row["request"] for row in dropped if row["request"]]:
        await connection.execute(_WITHDRAW_REQUESTS, ids, requests)
    return dropped


async def renew_asks(connection: Connection, ids: list[int], now: datetime) -> list[asyncpg.Record]:
    """Call it once the deliveries are ready. Returns the asks it dropped, whose requests will never be answered."""
    dropped = await connection.fetch(_DROP_WITHDRAWN_ASKS, ids)
    await connection.execute(_RENEW_ASKS, ids, now)
    return dropped


async def reused(connection: Connection, ids: list[int]) -> dict[int, tuple[str, ...]]:
    return names_by_delivery(await connection.fetch(_REUSED, ids))


def names_by_delivery(steps: Iterable[asyncpg.Record]) -> dict[int, tuple[str, ...]]:
    names = defaultdict(list)
    for step in sorted(steps, key=lambda step: step["position"]):
        names[step["delivery_id"]].append(step["name"])
    return {delivery_id: tuple(own) for delivery_id, own in names.items()}
