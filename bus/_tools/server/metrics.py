"""Prometheus metrics of the whole bus. They come from the database, so every server gives the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import asyncpg
from fastapi import APIRouter, Request, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from postbus._db.statements import Statements
from postbus._operations.reading.statuses import OUTCOMES
from postbus._tools.server.resources import Db

router = APIRouter()
sql = Statements(__file__)

_OPEN_STATUSES = ("running", "waiting", "paused", "stalled", "failed")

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


@dataclass
class _Reading(Collector):
    totals: asyncpg.Record
    open_tasks: dict[str, int]
    agents: list[asyncpg.Record]

    def collect(self) -> Iterator[Metric]:
        for column, (name, text) in _COUNTERS.items():
            yield CounterMetricFamily(name, text, self.totals[column])
        ended = CounterMetricFamily("postbus_tasks_ended", "Tasks that were given an outcome.", labels=["outcome"])
        for outcome in OUTCOMES:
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
                gauge.add_metric([row["agent"]], float(row[column]))
            yield gauge


@router.get("/metrics")
async def metrics(request: Request, db: Db) -> Response:
    async def read() -> _Reading:
        async with db.connection() as connection, connection.transaction(readonly=True):
            await connection.execute(sql.skip_jit)
            (totals,) = await connection.fetch(sql.metric_totals)
            open_tasks = {row["status"]: row["count"] for row in await connection.fetch(sql.count_open_tasks)}
            return _Reading(totals, open_tasks, await connection.fetch(sql.agent_metrics))

    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(await db.retrying(read)), headers={"Content-Type": content_type})
