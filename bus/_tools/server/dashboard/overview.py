"""The bus or a tenant as a whole: the counts in the bar, the overview, the workers, and the map of topics."""

import json
from typing import Any

from fastapi import APIRouter, Request

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._tools.server.dashboard.filtering import fetch_for
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import Tenant, TenantFilter
from postbus.recovery.explain.unrouted import why_unrouted

router = APIRouter()
sql = Statements(__file__)

_MOST_FLOWS = 100
_MOST_SUBSCRIPTIONS = 200
_MOST_UNROUTED = 1000  # of one topic and type


@router.get("/bus")
async def bus(db: Db, tenant: TenantFilter, request: Request) -> Json:
    (counts,) = await db.in_snapshot(lambda connection: fetch_for(tenant, connection, sql.bus_counts))
    holder = request.state.visitor.holder
    withheld = {} if holder.tenant is None else {"workers": None, "has_tenants": None}
    rights = {"may_write": holder.access == "write", "may_sign_out": request.app.state.credentials is not None}
    return Json(dict(counts, **withheld, **rights, actor=holder.name, tenant=holder.tenant))


@router.get("/overview")
async def overview(db: Db, tenant: TenantFilter) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        (counts,) = await fetch_for(tenant, connection, sql.overview_counts)
        return {
            "tasks": json.loads(counts["tasks"]),
            "stuck": await connection.fetch(sql.describe_stuck_tasks, counts["newest_stuck"]),
            "stuck_count": counts["stuck_count"],
            "unserved": await fetch_for(tenant, connection, sql.longest_unserved_agents),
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
async def topic_map(db: Db, own: Tenant, tenant: TenantFilter) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        flows = await fetch_for(tenant, connection, sql.busiest_flows, _MOST_FLOWS + 1)
        topics = [flow["topic"] for flow in flows if flow["topic"]]
        subscriptions = await fetch_for(tenant, connection, sql.subscriptions, topics, _MOST_SUBSCRIPTIONS + 1)
        if tenant is None:
            agents = await connection.fetch(sql.agents)
            unrouted = await connection.fetch(sql.unrouted_groups, _MOST_UNROUTED)
        else:
            named = [each["agent"] for each in subscriptions] + [flow["recipient"] for flow in flows]
            agents = await fetch_for(tenant, connection, sql.agents_of_tenant, named)
            unrouted = await fetch_for(tenant, connection, sql.unrouted_groups_of_tenant)
        # A guess at what was meant could name another tenant's agent or topic.
        reasons = ["No agent takes it."] * len(unrouted) if own else await why_unrouted(connection, unrouted)
        return {
            "flows": flows[:_MOST_FLOWS],
            "subscriptions": subscriptions[:_MOST_SUBSCRIPTIONS],
            "is_cut": len(flows) > _MOST_FLOWS or len(subscriptions) > _MOST_SUBSCRIPTIONS,
            "agents": agents,
            "unrouted": [dict(group) | {"reason": reason} for group, reason in zip(unrouted, reasons, strict=True)],
        }

    return Json(await db.in_snapshot(read))
