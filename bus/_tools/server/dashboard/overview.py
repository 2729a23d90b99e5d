"""The bus as a whole: the counts in the bar, the overview and its charts, the workers, and the map of topics."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from fastapi import APIRouter, Request

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus.recovery.explain.unrouted import why_unrouted

router = APIRouter()
sql = Statements(__file__)

_MOST_FLOWS = 100
_MOST_SUBSCRIPTIONS = 200
_MOST_UNROUTED = 1000  # of one topic and type

Span = Literal["15m", "1h", "6h", "24h", "7d"]
# Seconds in all, and seconds a point. A point must be longer than the period of sampling, or some would be empty.
_SPANS = {"15m": (900, 15), "1h": (3600, 30), "6h": (21600, 180), "24h": (86400, 720), "7d": (604800, 5040)}
_TOTALS = ("published", "handled", "failed")
_LEVELS = ("backlog", "oldest_wait")


@router.get("/bus")
async def bus(db: Db, request: Request) -> Json:
    (counts,) = await db.in_snapshot(lambda connection: connection.fetch(sql.bus_counts))
    holder = request.state.visitor.holder
    may_sign_out = request.app.state.credentials is not None
    return Json(dict(counts, may_write=holder.access == "write", actor=holder.name, may_sign_out=may_sign_out))


@router.get("/overview")
async def overview(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        (counts,) = await connection.fetch(sql.overview_counts)
        return {
            "tasks": json.loads(counts["tasks"]),
            "stuck": await connection.fetch(sql.describe_stuck_tasks, counts["newest_stuck"]),
            "stuck_count": counts["stuck_count"],
            "unserved": await connection.fetch(sql.longest_unserved_agents),
            "diverged": counts["diverged"],
            "unrouted": counts["unrouted"],
            "has_messages": counts["has_messages"],
        }

    return Json(await db.in_snapshot(read))


@router.get("/workers")
async def workers(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        return {"workers": await connection.fetch(sql.workers), "agents": await connection.fetch(sql.agents)}

    return Json(await db.in_snapshot(read))


@router.get("/map")
async def topic_map(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        flows = await connection.fetch(sql.busiest_flows, _MOST_FLOWS + 1)
        topics = [flow["topic"] for flow in flows if flow["topic"]]
        subscriptions = await connection.fetch(sql.subscriptions, topics, _MOST_SUBSCRIPTIONS + 1)
        unrouted = await connection.fetch(sql.unrouted_groups, _MOST_UNROUTED)
        reasons = await why_unrouted(connection, unrouted)
        return {
            "flows": flows[:_MOST_FLOWS],
            "subscriptions": subscriptions[:_MOST_SUBSCRIPTIONS],
            "is_cut": len(flows) > _MOST_FLOWS or len(subscriptions) > _MOST_SUBSCRIPTIONS,
            "agents": await connection.fetch(sql.agents),
            "unrouted": [dict(group) | {"reason": reason} for group, reason in zip(unrouted, reasons, strict=True)],
        }

    return Json(await db.in_snapshot(read))


@router.get("/series")
async def series(db: Db, span: Span = "1h") -> Json:
    return Json(await db.in_snapshot(lambda connection: _points(connection, span)))


async def _points(connection: Connection, span: Span) -> dict[str, Any]:
    """Totals become rates a minute, averaged across any gap. A level is its point's highest, and None in a gap."""
    seconds, step = _SPANS[span]
    last, width = seconds // step, timedelta(seconds=step)
    (now,) = await connection.fetch(sql.reading_now)
    # The points lie on whole steps, so that a chart does not shimmer as it is read again.
    end = datetime.fromtimestamp(now["at"].timestamp() // step * step, UTC)
    first = end - last * width
    values: dict[str, list[float | None]] = {name: [None] * (last + 1) for name in (*_TOTALS, *_LEVELS)}

    readings = await connection.fetch(sql.sample_before, first)
    filled = 0 if readings and readings[0]["at"] < first else None
    bins = await connection.fetch(sql.binned_samples, first, end, width)
    points = [((row["start"] - first) // width, row) for row in bins]
    for index, reading in [*points, (last, now)]:
        for name in _LEVELS:
            values[name][index] = reading[name]
        # A rate over a moment would be noise, so it reaches back at least half a step where it can.
        earlier = [each for each in readings[-2:] if each["at"] < reading["at"]]
        if earlier:
            before = earlier[-1] if reading["at"] - earlier[-1]["at"] >= width / 2 else earlier[0]
            minutes = (reading["at"] - before["at"]) / timedelta(minutes=1)
            for name in _TOTALS:
                for each in range(index if filled is None else filled, index + 1):
                    values[name][each] = round(max(reading[name] - before[name], 0) / minutes, 2)
        readings.append(reading)
        filled = index + 1
    return {"first": first, "step": step, **values}
