"""Which deliveries an operator means. Replay and discard share it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.clean_ups import CUT_SHORT
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound, no_such_task
from postbus._operations import audit
from postbus.recovery._results import Selected

sql = Statements(__file__)

_REF = re.compile(r"[0-9]{1,18}\.[0-9]{1,18}")  # the ids of a delivery and of its last failure
_RECORDED = 20


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Every part that is set must hold. `error`, `since` and `until` look at a delivery's last failure.

    The dead letters of `task_ids` include their descendants'. Of cancelled and timed-out tasks, `failed` takes only the
    undos, events and clean-ups. A timedelta is that long ago. `only` holds the refs that a preview gave, so a delivery
    that has failed again since is left out. With `tenant`, the tasks and messages of others are missing.
    """

    task_ids: Sequence[str] = ()
    failed: bool = False
    message_id: str | None = None
    only: Sequence[str] | None = None
    agent: str | None = None
    key: str | None = None
    error: str | None = None
    since: datetime | timedelta | None = None
    until: datetime | timedelta | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        checks.tenant(self.tenant)
        for task_id in self.task_ids:
            checks.text("The task id", task_id)
        # A task's first message has an id that is longer than the task's.
        texts = {"message id": self.message_id, "agent": self.agent, "key": self.key, "error": self.error}
        for name, value in texts.items():
            if value is not None:
                checks.text(f"The {name}", value, 8 * checks.MAX_ID_BYTES)
        for ref in self.only or ():
            if not (isinstance(ref, str) and _REF.fullmatch(ref)):
                raise InvalidInput(
                    f"{ref!r:.50} is not the ref of a delivery. Pass a list of those that a dry run gave."
                )

    @property
    def is_bulk(self) -> bool:
        return self.failed or not (self.task_ids or self.message_id)

    @property
    def is_by_ref(self) -> bool:
        return self.only is not None and self.is_bulk and not self.failed

    @property
    def is_filtered(self) -> bool:
        return any(part is not None for part in (self.agent, self.key, self.error, self.since, self.until))

    async def find(self, connection: Connection, *, pending: bool = False) -> list[asyncpg.Record]:
        """The matching dead letters or, with `pending`, unfinished deliveries that are not running."""
        await connection.execute(sql.plan_for_each_call)
        ids = None if self.only is None else _ids(self.only)
        task_ids = list(self.task_ids) or None
        if task_ids and not pending:
            task_ids = await connection.fetchval(sql.with_descendants, task_ids)
        filters = (task_ids, self.message_id, ids, self.agent, self.key, self.error)
        times = (*_instant_or_age(self.since), *_instant_or_age(self.until))
        rows = await connection.fetch(sql.find_deliveries, pending, *filters, *times, self.failed, self.tenant)
        if self.failed and self.error is None:  # such a block may be shipping what has been refunded
            rows = [row for row in rows if CUT_SHORT not in (row["error"] or "")]
        shown = set(self.only or ())
        return [row for row in rows if self.only is None or row["ref"] in shown]

    async def lock(self, connection: Connection, refs: list[str], *, pending: bool = False) -> list[asyncpg.Record]:
        """Locks what `find` gave, and returns what still matches: a replay or a worker may have taken some since."""
        locked = {id for (id,) in await connection.fetch(sql.lock_deliveries, pending, _ids(refs))}
        return [row for row in await replace(self, only=refs).find(connection, pending=pending) if row["id"] in locked]

    async def named_tasks(self, connection: Connection) -> list[str]:
        """The tasks named outright, or through a message or refs. Raises NotFound for a name that does not exist."""
        if (unknown := await connection.fetchval(sql.first_unknown_task, self.task_ids, self.tenant)) is not None:
            raise no_such_task(unknown)
        named = set(self.task_ids)
        if self.message_id is not None:
            if (row := await connection.fetchrow(sql.task_of_message, self.message_id, self.tenant)) is None:
                raise NotFound(f"There is no message {self.message_id!r}. `postbus show TASK` lists a task's messages.")
            named.add(row["task_id"])
        if self.is_by_ref:
            rows = await self.find(connection)
            named.update(row["task_id"] for row in rows if not (row["after_end"] or row["stopping"]))
        return sorted(named - {None})


def listing(row: asyncpg.Record) -> dict[str, Any]:
    """The fields of a Selected."""
    return {each.name: row[each.name] for each in fields(Selected)}


async def record(
    connection: Connection,
    action: str,
    of_task: Mapping[str | None, list[asyncpg.Record]],
    more: Callable[[str | None], dict[str, Any]] = lambda _: {},
) -> None:
    """Makes a record for each task, and one for each tenant's deliveries with no task. `more` adds to a task's."""
    details: dict[str | None, dict[str, Any]] = {
        task_id: _summary(rows) | more(task_id) for task_id, rows in of_task.items() if task_id is not None
    }
    await audit.record(connection, action, details)
    if loose := of_task.get(None):
        tenants = await audit.tenants_of(connection, [row["message_id"] for row in loose])
        of_tenant: dict[str | None, list[asyncpg.Record]] = {}
        for row in loose:
            of_tenant.setdefault(tenants[row["message_id"]], []).append(row)
        for tenant, rows in of_tenant.items():
            await audit.record(connection, action, {None: _summary(rows) | more(None) | {"tenant": tenant}})


def _summary(rows: Sequence[asyncpg.Record]) -> dict[str, Any]:
    return {
        "deliveries": len(rows),
        "agents": sorted({row["agent"] for row in rows}) or None,
        "messages": list(dict.fromkeys(row["message_id"] for row in rows))[:_RECORDED] or None,
    }


def _ids(refs: Sequence[str]) -> list[int]:
    return [int(ref.partition(".")[0]) for ref in refs]


def _instant_or_age(bound: datetime | timedelta | None) -> tuple[datetime | None, timedelta | None]:
    return (None, bound) if isinstance(bound, timedelta) else (bound, None)


def by_task(rows: Iterable[asyncpg.Record]) -> dict[str | None, list[asyncpg.Record]]:
    grouped: dict[str | None, list[asyncpg.Record]] = {}
    for row in rows:
        grouped.setdefault(row["task_id"], []).append(row)
    return grouped
