"""Counts for the bar and the overview."""

import json
from typing import Any

from postbus._db.dsn import Connection
from postbus._tools.server.dashboard._agents import UNSERVED, UNSERVED_TYPES
from postbus._tools.server.dashboard._waits import OPEN_WAITS

_BUS = f"""
SELECT postbus._now() AS now, (SELECT count(*) FROM postbus._deliveries WHERE state = 'dead') AS dead_letters,
    (SELECT count(*) FROM {OPEN_WAITS}) AS approvals, (SELECT count(*) FROM postbus.workers) AS workers
"""
# A task that ctx.fail or its deadline ended stays so for ever, and needs attention only while that is news.
# One whose mail has no worker counts as running, yet gets nowhere.
_TASKS = f"""
WITH open AS MATERIALIZED (SELECT * FROM postbus._open_tasks),
stuck AS MATERIALIZED (
    SELECT task_id, created_at, status = 'paused' AS is_mild FROM open WHERE status IN ('failed', 'stalled', 'paused')
    UNION ALL
    SELECT task_id, created_at, false FROM open WHERE status IN ('running', 'waiting') AND task_id IN (
        SELECT task_id FROM postbus._backlog JOIN ({UNSERVED_TYPES}) u USING (agent, type))
    UNION ALL
    SELECT task_id, created_at, false FROM postbus._tasks
    WHERE outcome IN ('failed', 'timed_out') AND finished_at > (SELECT postbus._now() - interval '1 day')
)
SELECT array(SELECT task_id FROM stuck ORDER BY is_mild, created_at DESC, task_id DESC LIMIT 8) AS newest,
    (SELECT count(*) FROM stuck) AS stuck_count,
    (SELECT coalesce(json_object_agg(status, count), '{{}}') FROM (
        SELECT status, sum(count) AS count FROM (
            SELECT status, count(*) FROM open GROUP BY status
            UNION ALL
            SELECT outcome, count(*) FROM postbus._tasks WHERE outcome IS NOT NULL GROUP BY outcome
        ) parts GROUP BY status) counts) AS counts
"""
_STUCK = """
SELECT t.task_id, t.status, left(t.error, 300) AS error, t.created_at,
    (SELECT over_budget FROM postbus._tasks WHERE task_id = c.id) AS over_budget,
    CASE WHEN t.status = 'stalled' THEN (
        SELECT min(type) FROM postbus.unrouted WHERE task_id = c.id) END AS unrouted_type,
    CASE WHEN t.status IN ('running', 'waiting') THEN (
        SELECT min(agent) FROM (SELECT DISTINCT agent, type FROM postbus._backlog WHERE task_id = c.id OFFSET 0) b
        WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*'])
    ) END AS unserved_agent
FROM unnest($1::text[]) WITH ORDINALITY c (id, place),
    LATERAL (SELECT * FROM postbus.tasks WHERE task_id = c.id OFFSET 0) t
ORDER BY c.place
"""
_MESSAGES = """
SELECT (SELECT count(*) FROM postbus._unrouted) AS unrouted, EXISTS (SELECT FROM postbus.outbox) AS has_messages
"""


async def bus(connection: Connection) -> dict[str, Any]:
    (row,) = await connection.fetch(_BUS)
    return dict(row)


async def overview(connection: Connection) -> dict[str, Any]:
    (tasks,) = await connection.fetch(_TASKS)
    (messages,) = await connection.fetch(_MESSAGES)
    return {
        "tasks": json.loads(tasks["counts"]),
        "stuck": await connection.fetch(_STUCK, tasks["newest"]),
        "stuck_count": tasks["stuck_count"],
        "unserved": await connection.fetch(f"{UNSERVED} ORDER BY since LIMIT 5"),
        **messages,
    }
