"""Dead letters, grouped by agent and error, and what the dialog that settles a step shows."""

import hashlib
import re
from collections import defaultdict
from functools import cache
from itertools import islice
from typing import Any

import asyncpg
from fastapi import APIRouter

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.schemas import wanted
from postbus._tools.server.dashboard.filtering import fetch_for
from postbus._tools.server.dashboard.repairs.replays import with_replays
from postbus._tools.server.resources import Db
from postbus._tools.server.responses import Json
from postbus._tools.server.tenancy import Tenant, TenantFilter
from postbus.recovery.replay.selection import Selection
from postbus.recovery.replay.settle import to_settle

router = APIRouter()
sql = Statements(__file__)

_MOST_READ = 10_000
_MOST_GROUPS = 50
_MOST_ERRORS = 200  # of one group
_LISTED = 20
_SHOWN = 2000  # characters of a payload or a result

# A quoted value, or a word with a digit in it. Three digits alone stay, since they may be an HTTP status.
_DETAIL = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|(?![1-5]\d\d(?![\w.-]))[\w.-]*?\d[\w.-]*)""")


@router.get("/dead-letters")
async def dead_letters(db: Db, tenant: TenantFilter) -> Json:
    async def read(connection: Connection) -> dict[str, Any]:
        ((total,),) = await fetch_for(tenant, connection, sql.count_dead_letters)
        grouped = _grouped(await fetch_for(tenant, connection, sql.newest_dead_letters, _MOST_READ))
        largest = sorted(grouped.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]
        letters = await with_replays(connection, (row for _, members in largest for row in members))
        groups = [_described(likeness, [letters[row["id"]] for row in members]) for likeness, members in largest]
        listed = {row["id"]: row for group in groups for row in group["latest"]}
        for delivery_id, steps in await connection.fetch(sql.steps_to_settle, list(listed)):
            listed[delivery_id]["to_settle"] = [{"name": name, "status": status} for name, status in steps]
        return {"groups": groups, "total": total}

    return Json(await db.in_snapshot(read))


@router.get("/settling")
async def settling(db: Db, tenant: Tenant, message_id: str, agent: str, key: str, step: str) -> Json:
    selection = Selection(message_id=message_id, agent=agent, key=key, tenant=tenant)

    async def read(connection: Connection) -> dict[str, Any]:
        found = await to_settle(connection, selection, step)
        message = await connection.fetchrow(sql.message_start, found["message_id"], _SHOWN)
        return {
            **{name: found[name] for name in ("task_id", "ref", "status", "actor", "started_at", "schema")},
            "message": message and dict(message),
            "type": found["schema"] and wanted(found["schema"]),
            "result": found["result"] and found["result"][:_SHOWN],
            "goes_on": found["withdrawn"] in (None, "timed_out"),
        }

    return Json(await db.in_snapshot(read))


def _grouped(letters: list[asyncpg.Record]) -> dict[tuple[str, str], list[asyncpg.Record]]:
    """By their agent, and by their error's first line without its details."""

    @cache
    def pattern(line: str) -> str:
        kind, colon, rest = line.partition(": ")
        return kind + colon + _DETAIL.sub("…", rest) if colon else _DETAIL.sub("…", line)

    groups = defaultdict(list)
    for row in letters:
        groups[row["agent"], pattern(row["error"][:300].partition("\n")[0])].append(row)
    return groups


def _described(likeness: tuple[str, str], members: list[dict[str, Any]]) -> dict[str, Any]:
    """A group is only those whose errors it lists, as its buttons act on all of it."""
    agent, pattern = likeness
    by_error = defaultdict(list)
    for row in members:
        by_error[row["error_digest"]].append(row)
    errors = dict(islice(by_error.items(), _MOST_ERRORS))
    rows = [row for row in members if row["error_digest"] in errors]
    replays: dict[str, dict[str, Any]] = {}
    for row in rows:
        for options in row["replays"]:
            replays.setdefault(repr(options), options | {"refs": []})["refs"].append(row["ref"])
    return {
        "id": hashlib.sha256(repr(likeness).encode()).hexdigest()[:24],
        "agent": agent,
        "error": rows[0]["error"].partition("\n")[0] if len(errors) == 1 else pattern,
        "errors": [{"error": own[0]["error"], "refs": [row["ref"] for row in own]} for own in errors.values()],
        "replays": list(replays.values()),
        "count": len(rows),
        "types": sorted({row["type"] for row in rows}),
        "tasks": len({row["task_id"] for row in rows} - {None}),
        "tenants": sorted({row["tenant"] for row in rows} - {None}),
        "held": sum(row["held"] for row in rows),
        "first_at": rows[-1]["failed_at"],
        "latest": [dict(row, to_settle=[]) for row in rows[:_LISTED]],
    }
