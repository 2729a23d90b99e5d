"""The handlers that wait for a signal, and answering one."""

from typing import Any

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._model.addressing import new_id
from postbus._model.errors import PostbusError
from postbus._model.json_text import json_value

PAGE = 25

# What follows FROM. A wait whose signal has come, or whose time is up, only needs a worker.
OPEN_WAITS = """
postbus._steps w JOIN postbus._deliveries d ON d.id = w.delivery_id AND d.state <> 'dead'
WHERE w.status = 'waiting' AND w.awaits IS NOT NULL AND w.kind = 'signal' AND w.task_id IS NOT NULL
    AND coalesce(w.wake_at, 'infinity') > (SELECT postbus._now())
    AND NOT EXISTS (
        SELECT FROM postbus._signals s WHERE s.task_id = w.task_id AND s.name = w.awaits AND s.taken_at IS NULL)
"""
_SEARCH = "strpos(lower(w.task_id || ' ' || w.agent || ' ' || w.awaits), lower($1 COLLATE \"C\")) > 0 OR $1 = ''"
_CHOSEN = f"""
SELECT w.position, w.delivery_id, w.name FROM {OPEN_WAITS} AND ({{}}) ORDER BY w.position LIMIT $2 OFFSET $3
"""
_DESCRIBED = """
SELECT w.delivery_id, w.name AS step, w.task_id, w.agent, w.key, w.awaits AS signal,
    w.started_at AS asked_at, w.wake_at, d.message_id, d.type,
    (SELECT left(payload, 200) FROM postbus.outbox WHERE message_id = d.message_id) AS payload_preview,
    a.tool, CASE WHEN octet_length(a.arguments) <= 4000 THEN a.arguments END AS arguments,
    (SELECT left(prompt, 4000) FROM postbus.questions q
     WHERE (q.task_id, q.person, q.key, q.message_id) = (w.task_id, w.agent, w.key, w.message_id) LIMIT 1) AS prompt,
    array(SELECT name FROM postbus._steps WHERE delivery_id = w.delivery_id AND kind || status = 'stepdone'
        ORDER BY position DESC LIMIT 3) AS steps_before,
    (SELECT count(*) - 1 FROM postbus._steps o JOIN postbus._deliveries r ON r.id = o.delivery_id AND r.state <> 'dead'
     WHERE o.awaits = w.awaits AND coalesce(o.task_id, '') = w.task_id AND o.status = 'waiting') AS rivals
FROM ({}) c, LATERAL (SELECT * FROM postbus._steps WHERE delivery_id = c.delivery_id AND name = c.name OFFSET 0) w,
    LATERAL (SELECT message_id, type FROM postbus._deliveries WHERE id = c.delivery_id OFFSET 0) d
LEFT JOIN LATERAL (
    SELECT tool, arguments::text FROM postbus.approvals WHERE task_id = w.task_id AND signal = w.awaits LIMIT 1
) a ON true
ORDER BY c.position
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('postbus.answer'), hashtext($1::bigint::text))"
_ANSWER = (
    f"SELECT postbus._send_signal(w.task_id, w.awaits, $3, $4) FROM {OPEN_WAITS} AND w.delivery_id = $1 AND w.name = $2"
)


async def listed(connection: Connection, search: str, offset: int) -> dict[str, Any]:
    return {
        "items": await connection.fetch(_DESCRIBED.format(_CHOSEN.format(_SEARCH)), search, PAGE, offset),
        "total": await connection.fetchval(f"SELECT count(*) FROM {OPEN_WAITS} AND ({_SEARCH})", search),
        "size": PAGE,
    }


async def of_task(connection: Connection, task_id: str) -> list[asyncpg.Record]:
    return await connection.fetch(_DESCRIBED.format(_CHOSEN.format("w.task_id = $1")), task_id, 5, 0)


async def answer(db: Database, delivery_id: int, step: str, value: str) -> None:
    """Unlike a plain signal, it is refused once the wait is over. It would queue, and answer the next question."""
    text = json_value("The value", value)

    async def send(connection: Connection) -> None:
        await connection.execute(_LOCK, delivery_id)
        if not await connection.fetchval(_ANSWER, delivery_id, step, text, new_id()):
            raise PostbusError("Nothing was sent: this wait has been answered, or has ended.")

    await db.transact(send)
