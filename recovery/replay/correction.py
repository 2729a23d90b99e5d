"""Corrects a dead letter's payload. Messages never change, so a new one takes the old one's place."""

from postbus._db.dsn import Connection
from postbus._model.addressing import new_id
from postbus._model.errors import NotFound

_AGENTS = """
SELECT agent, array_agg(id) AS ids FROM postbus._deliveries
WHERE id = ANY ($1) AND message_id = $2 AND agent = coalesce($3, agent) GROUP BY agent ORDER BY agent
"""
_COPY = """
INSERT INTO postbus.outbox (
    message_id, payload, recipient, caused_by, published_at,
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_timeout, trace)
SELECT $2, $3, $4, message_id, postbus._now(),
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_timeout, trace
FROM postbus.outbox WHERE message_id = $1 RETURNING wants_reply, task_id
"""
_REPOINT = """
WITH replaced AS (
    INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
    SELECT id, postbus._now(), attempts, message_id, agent, key, task_id, 'replaced by ' || $2
    FROM postbus._deliveries WHERE id = ANY ($1)
)
UPDATE postbus._deliveries SET message_id = $2 WHERE id = ANY ($1)
"""
_REPOINT_ASKS = """
UPDATE postbus._steps SET awaits = $2 WHERE kind = 'ask' AND awaits = $1 AND ($3::text IS NULL OR task_id = $3)
"""


async def correct(connection: Connection, ids: list[int], message_id: str, agent: str | None, payload: str) -> None:
    """Each agent gets a message addressed to it alone, so that no other subscriber ever sees it."""
    for recipient, own_ids in await connection.fetch(_AGENTS, ids, message_id, agent):
        corrected_id = new_id()
        copy = await connection.fetchrow(_COPY, message_id, corrected_id, payload, recipient)
        if copy is None:
            raise NotFound(f"Message {message_id!r} is gone from postbus.outbox. Discard its dead letter.")
        await connection.execute(_REPOINT, own_ids, corrected_id)
        if copy["wants_reply"]:
            await connection.execute(_REPOINT_ASKS, message_id, corrected_id, copy["task_id"])
