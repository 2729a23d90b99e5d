"""Lists a task's children, and says how its joins stand. Both answers stay small however many tasks there are."""

import json
from typing import Any

from postbus._db.dsn import Connection
from postbus._db.statements import Statements

sql = Statements(__file__)

_MOST_PENDING = 10


async def children_of(
    connection: Connection, task_id: str, *, status: str | None = None, limit: int = 20, offset: int = 0
) -> dict[str, Any]:
    """The counts are of all children. Among the items, those that need a person come first, and ended ones last."""
    ((counts, ids),) = await connection.fetch(sql.children, task_id, status, limit, offset)
    by_status = json.loads(counts)
    items = [dict(row) for row in await connection.fetch(sql.describe_children, ids)] if ids else []
    return {"total": sum(by_status.values()), "counts": by_status, "items": items}


async def joins_of(connection: Connection, task_id: str) -> dict[tuple[int, str], dict[str, Any]]:
    """By delivery and step. Only one that still waits has `counts` of its tasks by status, and the first `pending`."""
    return {
        (row["delivery_id"], row["name"]): {
            "total": row["total"],
            "at_least": row["at_least"],
            "counts": row["counts"] and json.loads(row["counts"]),
            "pending_count": row["pending_count"],
            "pending": row["pending"] or [],
        }
        for row in await connection.fetch(sql.joins, task_id, _MOST_PENDING)
    }
