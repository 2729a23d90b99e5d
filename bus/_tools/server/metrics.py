"""Prometheus metrics of the whole bus. They come from the database, so every server gives the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import asyncpg
from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from postbus._tools.server.resources import Db

router = APIRouter()

_MAX_AGENTS = 200
_OUTCOMES = ("completed", "failed", "cancelled", "timed_out")
_OPEN_STATUSES = ("running", "waiting", "paused", "stalled", "failed")

# Nothing here reads the outbox or the inbox. The counters are sequences, which pruning does not touch.
_TOTALS = f"""
SELECT r.published, r.handled, r.failed,
    {", ".join(f"(SELECT last_value * is_called::int FROM postbus._ended_{o}) AS ended_{o}" for o in _OUTCOMES)},
    (SELECT count(*) FROM postbus.workers) AS workers,
    (SELECT count(*) FROM postbus._unrouted) AS unrouted,
    (SELECT sum(pg_total_relation_size(oid)) FROM pg_class
     WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r') AS bytes
FROM postbus._reading() r
"""
_OPEN_TASKS = "SELECT status, count(*) FROM postbus._open_tasks GROUP BY status"
# Every known agent has a row, so that an alert sees a zero and not a missing series.
_AGENTS = f"""
SELECT CASE WHEN place <= {_MAX_AGENTS} THEN agent ELSE '(others)' END AS agent,
    sum(pending) AS pending, sum(running) AS running, sum(dead) AS dead, sum(backlog) AS backlog,
    greatest(extract(epoch FROM postbus._now() - min(since)), 0) AS oldest, sum(workers) AS workers
FROM (
    SELECT *, row_number() OVER (ORDER BY agent) AS place
    FROM (SELECT name AS agent FROM postbus._agents) known LEFT JOIN (
        SELECT agent, count(*) FILTER (WHERE state <> 'dead') AS pending,
            count(*) FILTER (WHERE state = 'running') AS running, count(*) FILTER (WHERE state = 'dead') AS dead
        FROM postbus._deliveries GROUP BY agent
    ) unfinished USING (agent) LEFT JOIN (
        SELECT agent, count(*) AS backlog, min(run_at) AS since FROM postbus._backlog GROUP BY agent
    ) due USING (agent) LEFT JOIN (
        SELECT agent COLLATE "C", count(*) AS workers FROM postbus._live_workers, jsonb_object_keys(handles) agent GROUP BY 1
    ) hosted USING (agent)
) agents GROUP BY 1 ORDER BY 1
"""

_COUNTERS = {
    "published": ("postbus_messages_published", "Messages published, duplicates and rolled-back ones included."),
    "handled": ("postbus_deliveries_handled", "Deliveries whose handler committed."),
    "failed": ("postbus_attempts_failed", "Attempts that raised, timed out or crashed."),
}
_GAUGES = {
    "workers": ("postbus_workers", "Running workers."),
    "unrouted": ("postbus_unrouted_messages", "Messages with no subscriber."),
    "bytes": ("postbus_storage_bytes", "Size of the bus's tables and indexes."),
}
_AGENT_GAUGES = {
    "pending": ("postbus_pending_deliveries", "Unfinished deliveries that are not dead, long waits included."),
    "backlog": ("postbus_backlog_deliveries", "Deliveries that are due and not running."),
    "running": ("postbus_running_deliveries", "Deliveries that a worker holds."),
    "dead": ("postbus_dead_letters", "Deliveries that failed for good, and await a replay or a discard."),
    "oldest": ("postbus_oldest_wait_seconds", "How long the oldest delivery of the backlog has been due."),
    "workers": ("postbus_agent_workers", "Running workers that host the agent."),
}


@dataclass(eq=False)  # the registry hashes it
class _Reading(Collector):
    totals: asyncpg.Record
    open_tasks: dict[str, int]
    agents: list[asyncpg.Record]

    def collect(self) -> Iterator[Metric]:
        for column, (name, text) in _COUNTERS.items():
            yield CounterMetricFamily(name, text, self.totals[column])
        ended = CounterMetricFamily("postbus_tasks_ended", "Tasks that were given an outcome.", labels=["outcome"])
        for outcome in _OUTCOMES:
            ended.add_metric([outcome], self.totals[f"ended_{outcome}"])
        yield ended
        tasks = GaugeMetricFamily("postbus_open_tasks", "Tasks with no outcome yet.", labels=["status"])
        for status in _OPEN_STATUSES:
            tasks.add_metric([status], self.open_tasks.get(status, 0))
        yield tasks
        for column, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(name, text, float(self.totals[column]))
        for column, (name, text) in _AGENT_GAUGES.items():
            gauge = GaugeMetricFamily(name, text, labels=["agent"])
            for row in self.agents:
                gauge.add_metric([row["agent"]], float(row[column] or 0))
            yield gauge


@router.get("/metrics")
async def metrics(request: Request, db: Db) -> Response:
    async def read() -> _Reading:
        async with db.connection() as connection, connection.transaction(readonly=True):
            await connection.execute("SET LOCAL jit = off")  # compiling would take longer than these reads
            (totals,) = await connection.fetch(_TOTALS)
            open_tasks = {row["status"]: row["count"] for row in await connection.fetch(_OPEN_TASKS)}
            return _Reading(totals, open_tasks, await connection.fetch(_AGENTS))

    registry = CollectorRegistry()
    registry.register(await db.retrying(read))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(registry), headers={"Content-Type": content_type})
