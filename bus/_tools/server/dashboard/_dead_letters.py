"""Groups dead letters by agent and error."""

import hashlib
import re
from collections import defaultdict
from datetime import datetime
from functools import cache
from typing import Any

import asyncpg

from postbus._db.dsn import Connection

_MOST_READ = 10_000
_MOST_GROUPS = 50
_LISTED = 20

# A quoted value, or a word with a digit in it. Three digits alone stay, since they may be an HTTP status.
_DETAIL = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|(?![1-5]\d\d(?![\w.-]))[\w.-]*?\d[\w.-]*)""")

_DEAD = """
SELECT d.id, d.message_id, d.task_id, d.agent, d.key, d.type, d.held, f.failed_at,
    split_part(left(f.error, 300), E'\\n', 1) AS error
FROM (
    SELECT id, message_id, task_id, agent, key, type, held FROM postbus._deliveries
    WHERE state = 'dead' ORDER BY id DESC LIMIT $1
) d, LATERAL (SELECT failed_at, error FROM postbus._failures WHERE delivery_id = d.id ORDER BY id DESC LIMIT 1) f
ORDER BY f.failed_at DESC, d.id DESC
"""


async def _grouped(connection: Connection) -> dict[tuple[str, str], list[asyncpg.Record]]:
    @cache
    def pattern(error: str) -> str:
        kind, colon, rest = error.partition(": ")
        return kind + colon + _DETAIL.sub("…", rest) if colon else _DETAIL.sub("…", error)

    groups = defaultdict(list)
    for row in await connection.fetch(_DEAD, _MOST_READ):
        groups[row["agent"], pattern(row["error"])].append(row)
    return groups


def _id(likeness: tuple[str, str]) -> str:
    return hashlib.sha256(repr(likeness).encode()).hexdigest()[:24]


async def listed(connection: Connection) -> dict[str, Any]:
    groups = await _grouped(connection)
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]
    return {
        "groups": [
            {
                "id": _id((agent, pattern)),
                "agent": agent,
                "error": rows[0]["error"] if all(row["error"] == rows[0]["error"] for row in rows) else pattern,
                "count": len(rows),
                "types": sorted({row["type"] for row in rows}),
                "tasks": len({row["task_id"] for row in rows} - {None}),
                "held": sum(row["held"] for row in rows),
                "first_at": rows[-1]["failed_at"],
                "latest": rows[:_LISTED],
            }
            for (agent, pattern), rows in largest
        ],
        "total": await connection.fetchval("SELECT count(*) FROM postbus._deliveries WHERE state = 'dead'"),
        "until": await connection.fetchval("SELECT postbus._now()"),
    }


async def members(connection: Connection, group: str, until: datetime) -> list[int]:
    """The group's deliveries, without those that failed after the page was read."""
    groups = await _grouped(connection)
    rows = next((rows for likeness, rows in groups.items() if _id(likeness) == group), [])
    return [row["id"] for row in rows if row["failed_at"] <= until]
