"""The bus as a whole: the counts in the bar and the overview, the workers, and the map of topics."""

import json
from typing import Any

from fastapi import APIRouter, Request

from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._db.statements import Statements
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json

router = APIRouter()
sql = Statements(__file__)

_MOST_FLOWS = 100
_MOST_SUBSCRIPTIONS = 200


@router.get("/bus")
async def bus(db: Db, request: Request) -> Json:
    (counts,) = await in_snapshot(db, lambda connection: connection.fetch(sql.bus_counts))
    visitor = {"may_write": request.state.access == "write", "is_guarded": bool(request.app.state.settings.tokens)}
    return Json(dict(counts) | visitor)


@router.get("/overview")
async def overview(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        (counts,) = await connection.fetch(sql.overview_counts)
        return {
            "tasks": json.loads(counts["tasks"]),
            "stuck": await connection.fetch(sql.describe_stuck_tasks, counts["newest_stuck"]),
            "stuck_count": counts["stuck_count"],
            "unserved": await connection.fetch(sql.longest_unserved_agents),
            "unrouted": counts["unrouted"],
            "has_messages": counts["has_messages"],
        }

    return Json(await in_snapshot(db, read))


@router.get("/workers")
async def workers(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        return {"workers": await connection.fetch(sql.workers), "agents": await connection.fetch(sql.agents)}

    return Json(await in_snapshot(db, read))


@router.get("/map")
async def topic_map(db: Db) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        flows = await connection.fetch(sql.busiest_flows, _MOST_FLOWS + 1)
        topics = [flow["topic"] for flow in flows if flow["topic"]]
        subscriptions = await connection.fetch(sql.subscriptions, topics, _MOST_SUBSCRIPTIONS + 1)
        return {
            "flows": flows[:_MOST_FLOWS],
            "subscriptions": subscriptions[:_MOST_SUBSCRIPTIONS],
            "is_cut": len(flows) > _MOST_FLOWS or len(subscriptions) > _MOST_SUBSCRIPTIONS,
            "agents": await connection.fetch(sql.agents),
            "unrouted": await connection.fetch(sql.unrouted_groups),
        }

    return Json(await in_snapshot(db, read))
