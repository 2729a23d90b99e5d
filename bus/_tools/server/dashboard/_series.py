"""Turns the samples into the points of the overview's charts."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from postbus._db.dsn import Connection

Span = Literal["15m", "1h", "6h", "24h", "7d"]

# Seconds in all, and seconds a point. A point must be longer than the period of sampling, or some would be empty.
_SPANS = {"15m": (900, 15), "1h": (3600, 30), "6h": (21600, 180), "24h": (86400, 720), "7d": (604800, 5040)}
_TOTALS = ("published", "handled", "failed")
_LEVELS = ("backlog", "oldest_wait")

_POINTS = """
SELECT date_bin($3, at, $1) AS start, max(at) AS at, max(published) AS published, max(handled) AS handled,
    max(failed) AS failed, max(backlog) AS backlog, max(oldest_wait) AS oldest_wait
FROM postbus._samples WHERE at >= $1 AND at < $2 GROUP BY 1 ORDER BY 1
"""
_BASE = """
SELECT * FROM postbus._samples
WHERE at = coalesce((SELECT max(at) FROM postbus._samples WHERE at < $1), (SELECT min(at) FROM postbus._samples))
"""


async def series(connection: Connection, span: Span) -> dict[str, Any]:
    """Totals become rates a minute, averaged across any gap. A level is its point's highest, and None in a gap."""
    seconds, step = _SPANS[span]
    last, width = seconds // step, timedelta(seconds=step)
    (now,) = await connection.fetch("SELECT * FROM postbus._reading()")
    # On whole steps, so that a chart does not shimmer as it is read again.
    end = datetime.fromtimestamp(now["at"].timestamp() // step * step, UTC)
    first = end - last * width
    lines: dict[str, list[float | None]] = {name: [None] * (last + 1) for name in (*_TOTALS, *_LEVELS)}

    readings = await connection.fetch(_BASE, first)
    filled = 0 if readings and readings[0]["at"] < first else None
    points = [((row["start"] - first) // width, row) for row in await connection.fetch(_POINTS, first, end, width)]
    for index, reading in [*points, (last, now)]:
        for name in _LEVELS:
            lines[name][index] = reading[name]
        # A rate over a moment would be noise, so it reaches back at least half a step where it can.
        earlier = [each for each in readings[-2:] if each["at"] < reading["at"]]
        if earlier:
            before = earlier[-1] if reading["at"] - earlier[-1]["at"] >= width / 2 else earlier[0]
            minutes = (reading["at"] - before["at"]) / timedelta(minutes=1)
            for name in _TOTALS:
                for each in range(index if filled is None else filled, index + 1):
                    lines[name][each] = round(max(reading[name] - before[name], 0) / minutes, 2)
        readings.append(reading)
        filled = index + 1
    return {"first": first, "step": step, **lines}
