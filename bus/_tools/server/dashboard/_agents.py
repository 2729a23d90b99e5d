"""Workers, agents, and the topics between them."""

from typing import Any

from postbus._db.dsn import Connection

_MOST_FLOWS = 100
_RECENT = 20_000  # messages

# The due mail that no live worker has a handler for.
UNSERVED_TYPES = """
SELECT * FROM (SELECT agent, type, count(*), min(run_at) AS since FROM postbus._backlog GROUP BY agent, type OFFSET 0) b
WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*'])
"""
UNSERVED = f"SELECT agent, sum(count)::bigint AS count, min(since) AS since FROM ({UNSERVED_TYPES}) u GROUP BY agent"
_WORKERS = """
WITH live AS MATERIALIZED (SELECT worker, host, pid, agents, started_at, last_seen FROM postbus.workers)
SELECT w.*, coalesce(r.running, 0) AS running FROM (
    SELECT *, true AS is_live FROM live
    UNION ALL
    SELECT name, host, pid, array(SELECT jsonb_object_keys(handles)), started_at, last_seen, false
    FROM postbus._workers WHERE name NOT IN (SELECT worker FROM live)
) w LEFT JOIN (
    SELECT worker, count(*) AS running FROM postbus._deliveries WHERE state = 'running' GROUP BY worker
) r USING (worker)
ORDER BY started_at, worker
"""
_AGENTS = f"""
SELECT agent, a.concurrency, a.rate_count, extract(epoch FROM a.rate_period)::float8 AS rate_seconds,
    coalesce(w.workers, 0) AS workers, coalesce(b.backlog, 0) AS backlog, b.since, coalesce(u.count, 0) AS unserved,
    coalesce(d.running, 0) AS running, coalesce(d.dead, 0) AS dead,
    coalesce(d.idle, 0) - coalesce(b.backlog, 0) AS later
FROM (SELECT name AS agent, * FROM postbus._agents) a
FULL JOIN (
    SELECT agent, count(*) FILTER (WHERE state = 'running') AS running, count(*) FILTER (WHERE state = 'dead') AS dead,
        count(*) FILTER (WHERE state NOT IN ('running', 'dead')) AS idle
    FROM postbus._deliveries GROUP BY agent) d USING (agent)
LEFT JOIN (SELECT agent, count(*) AS backlog, min(run_at) AS since FROM postbus._backlog GROUP BY agent) b USING (agent)
LEFT JOIN ({UNSERVED}) u USING (agent)
LEFT JOIN (
    SELECT agent COLLATE "C", count(*) AS workers FROM postbus.workers, unnest(agents) agent GROUP BY 1) w USING (agent)
ORDER BY agent
"""
_FLOWS = f"""
SELECT sender, CASE WHEN recipient IS NULL THEN topic END AS topic, type, recipient
FROM (SELECT sender, topic, type, recipient FROM postbus.outbox ORDER BY position DESC LIMIT {_RECENT}) m
GROUP BY 1, 2, 3, 4 ORDER BY count(*) DESC, 1, 2, 3, 4 LIMIT {_MOST_FLOWS + 1}
"""
# `types` is null for an agent that takes any. Participants subscribe to a topic that nobody publishes to.
_SUBSCRIPTIONS = f"""
SELECT s.topic, s.agent, CASE
    WHEN bool_and(s.type IS NOT NULL) THEN array_agg(DISTINCT s.type)
    WHEN '*' <> ALL (a.types) THEN a.types END AS types
FROM postbus._subscribers s JOIN postbus._agents a ON a.name = s.agent WHERE s.topic <> 'postbus.sent-only'
GROUP BY s.topic, s.agent, a.name
ORDER BY s.topic = ANY ($1) OR right(s.topic, 1) = '*' DESC, s.topic, s.agent LIMIT {2 * _MOST_FLOWS + 1}
"""
_UNROUTED = """
SELECT topic, type, count, (SELECT task_id FROM postbus.outbox WHERE message_id = u.example)
FROM (
    SELECT topic, type, count(*), max(message_id) AS example FROM postbus._unrouted
    GROUP BY topic, type ORDER BY count DESC, topic, type LIMIT 30) u
ORDER BY count DESC, topic, type
"""


async def workers(connection: Connection) -> dict[str, Any]:
    return {"workers": await connection.fetch(_WORKERS), "agents": await connection.fetch(_AGENTS)}


async def topics(connection: Connection) -> dict[str, Any]:
    flows = await connection.fetch(_FLOWS)
    subscriptions = await connection.fetch(_SUBSCRIPTIONS, [flow["topic"] for flow in flows if flow["topic"]])
    return {
        "flows": flows[:_MOST_FLOWS],
        "subscriptions": subscriptions[: 2 * _MOST_FLOWS],
        "is_cut": len(flows) > _MOST_FLOWS or len(subscriptions) > 2 * _MOST_FLOWS,
        "agents": await connection.fetch(_AGENTS),
        "unrouted": await connection.fetch(_UNROUTED),
    }
