"""Gives a subscriber the messages that were published before it subscribed."""

from datetime import datetime
from functools import partial

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._model import checks
from postbus._model.checks import Duration
from postbus._model.errors import InvalidInput, NotFound

_BATCH = 5000
# An unrouted message needs no backfill: it is delivered when its subscription appears.
_PAST = """
SELECT message_id FROM postbus.outbox m
WHERE type = ANY ($1) AND recipient IS NULL
    AND published_at >= coalesce($2, (SELECT postbus._now() - make_interval(secs => $3)), '-infinity')
    AND NOT EXISTS (SELECT FROM postbus._unrouted u WHERE u.message_id = m.message_id)
    AND NOT EXISTS (SELECT FROM postbus._tasks t WHERE t.task_id = m.task_id AND outcome IN ('cancelled', 'timed_out'))
ORDER BY position
"""


async def backfill(db: Database, agent: str, since: Duration | datetime | None) -> int:
    if isinstance(since, datetime) and since.utcoffset() is None:
        raise InvalidInput("since is a datetime with no time zone; add one, or pass an age.")
    bounds = (since, None) if isinstance(since, datetime) else (None, checks.optional_seconds("since", since))
    types = await db.value("SELECT types FROM postbus._agents WHERE name = $1", agent)
    if types is None:
        raise NotFound(f"No agent named {agent!r} has ever started. Start it once, so that it has subscriptions.")
    past = [id for (id,) in await db.fetch(_PAST, types, *bounds, deadline=LONG_DEADLINE)]
    delivered = 0
    for start in range(0, len(past), _BATCH):
        delivered += await db.transact(partial(_deliver, agent=agent, ids=past[start : start + _BATCH]))
    return delivered


async def _deliver(connection: Connection, agent: str, ids: list[str]) -> int:
    await connection.execute("SELECT postbus._lock_routing()")
    return int(await connection.fetchval("SELECT delivered FROM postbus._deliver_late($1, $2, true)", ids, agent))
