"""The overview's charts: those of the whole bus from its samples, and a tenant's from its own tasks."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from fastapi import APIRouter

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import InvalidInput
from postbus._tools.server.dashboard.filtering import fetch_for
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import TenantFilter

router = APIRouter()
sql = Statements(__file__)

Span = Literal["15m", "1h", "6h", "24h", "7d"]
# Seconds in all, and seconds a point. A point must be longer than the period of sampling, or some would be empty.
_SPANS = {"15m": (900, 15), "1h": (3600, 30), "6h": (21600, 180), "24h": (86400, 720), "7d": (604800, 5040)}
_TOTALS = ("published", "handled", "failed")
_LEVELS = ("backlog", "oldest_wait")


@router.get("/series")
async def series(db: Db, span: Span = "1h") -> Json:
    return Json(await db.in_snapshot(lambda connection: _points(connection, span)))


@router.get("/starts")
async def starts(db: Db, tenant: TenantFilter, span: Span = "1h") -> Json:
    """How many of a tenant's tasks began in each step. No other table has an index by tenant and time."""
    if tenant is None:
        raise InvalidInput("This chart is of one tenant; pass tenant.")

    async def read(connection: Connection) -> dict[str, Any]:
        first, width, last = _axis(span, await connection.fetchval(sql.clock))
        counts = {start: count for start, count in await fetch_for(tenant, connection, sql.binned_starts, first, width)}
        started = [counts.get(first + index * width, 0) for index in range(last + 1)]
        return {"first": first, "step": width.seconds, "started": started}

    return Json(await db.in_snapshot(read))


def _axis(span: Span, now: datetime) -> tuple[datetime, timedelta, int]:
    """The first point's time, the step, and the last point's index."""
    seconds, step = _SPANS[span]
    # The points lie on whole steps, so that a chart does not shimmer as it is read again.
    first = datetime.fromtimestamp(now.timestamp() // step * step - seconds, UTC)
    return first, timedelta(seconds=step), seconds // step


async def _points(connection: Connection, span: Span) -> dict[str, Any]:
    """Totals become rates a minute, averaged across any gap. A level is its point's highest, and None in a gap."""
    (now,) = await connection.fetch(sql.reading_now)
    first, width, last = _axis(span, now["at"])
    values: dict[str, list[float | None]] = {name: [None] * (last + 1) for name in (*_TOTALS, *_LEVELS)}

    readings = await connection.fetch(sql.sample_before, first)
    filled = 0 if readings and readings[0]["at"] < first else None
    bins = await connection.fetch(sql.binned_samples, first, first + last * width, width)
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
    return {"first": first, "step": width.seconds, **values}
