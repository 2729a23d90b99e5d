"""What the page of one task shows."""

from functools import partial
from typing import Any

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._operations.control import BUDGET_PARTS
from postbus._tools.server.dashboard import _waits
from postbus.recovery.explain.findings import explain
from postbus.recovery.explain.history import history

_STATES_A_PAGE = 25
_TURNS_A_PAGE = 50
_TURN_LENGTH = 8000

_TASK = """
SELECT outcome IS NOT NULL AS has_ended,
    (outcome IS DISTINCT FROM 'completed' AND deadline <= postbus._now()) AS is_late,
    max_messages, spent_messages, max_tokens, spent_tokens, max_cost, spent_cost
FROM postbus._tasks WHERE task_id = $1
"""
_USAGE = "SELECT agent, tokens, cost FROM postbus.usage WHERE task_id = $1 ORDER BY cost DESC, tokens DESC, agent"
_STATES = """
SELECT s.agent, s.key, s.updated_at, s.key <> $1 AS is_shared, count(*) OVER () AS total
FROM (
    SELECT agent, key FROM postbus.inbox WHERE task_id = $1
    UNION SELECT agent, key FROM postbus._deliveries WHERE task_id = $1
) i JOIN postbus._states s USING (agent, key) WHERE s.state IS NOT NULL
ORDER BY is_shared, s.agent, s.key LIMIT $2 OFFSET $3
"""
_TURNS = f"""
SELECT conversation, position, left(speaker, 200) AS speaker, left(text, {_TURN_LENGTH}) AS text,
    length(text) > {_TURN_LENGTH} AS is_cut, octet_length(text) AS bytes, left(data::text, {_TURN_LENGTH}) AS data,
    left(handoff, 200) AS handoff, said_at, count(*) OVER () AS total
FROM postbus.transcripts WHERE task_id = $1 ORDER BY said_at, position LIMIT $2 OFFSET $3
"""


async def task(db: Database, task_id: str) -> dict[str, Any] | None:
    """Its values are previews, so the answer grows with the number of messages and not with their size."""
    rest = await in_snapshot(db, partial(_rest, task_id=task_id))
    if rest is None:
        return None
    return await history(db, task_id) | rest | {"findings": (await explain(db, task_id)).findings}


async def _rest(connection: Connection, task_id: str) -> dict[str, Any] | None:
    row = await connection.fetchrow(_TASK, task_id)
    if row is None:
        return None
    limited = [part for part in BUDGET_PARTS if row[f"max_{part}"] is not None]
    return {
        "has_ended": row["has_ended"],
        "is_late": bool(row["is_late"]),
        "budget": {part: {"spent": row[f"spent_{part}"], "limit": row[f"max_{part}"]} for part in limited},
        "usage": await connection.fetch(_USAGE, task_id),
        "waits": await _waits.of_task(connection, task_id),
    }


async def states(connection: Connection, task_id: str, offset: int) -> dict[str, Any]:
    return await _page(connection, _STATES, task_id, _STATES_A_PAGE, offset)


async def transcript(connection: Connection, task_id: str, offset: int) -> dict[str, Any]:
    return await _page(connection, _TURNS, task_id, _TURNS_A_PAGE, offset)


async def _page(connection: Connection, query: str, task_id: str, size: int, offset: int) -> dict[str, Any]:
    rows = await connection.fetch(query, task_id, size, offset)
    return {"items": rows, "size": size, "total": rows[0]["total"] if rows else 0}
