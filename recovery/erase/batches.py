"""What one transaction of an erase deletes."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._operations import audit

sql = Statements(__file__)

_THINNED = 5000

# The tables whose rows go by their tenant alone, and what each counts as.
TABLES = {
    "_states": "states",
    "_chat_entries": "chat_entries",
    "memories": "memories",
    "_chat_hubs": None,
    "_chat_hub_calls": None,
    "_usage": None,
    "_task_log": None,
    "_tenant_starts": None,
}


class InUse(Exception):
    """Another transaction has these rows, or has changed them."""


@dataclass(frozen=True)
class Batch:
    """Each method that takes keys returns those that need another transaction, or raises InUse."""

    connection: Connection
    tenant: str
    counts: Counter[str]  # of the whole erase

    async def deliveries(self, ids: list[int]) -> list[int]:
        if not await self._thin_out(deliveries=ids):
            return ids
        await self.connection.execute(sql.delete_deliveries, ids)
        return []

    async def messages(self, ids: list[str]) -> list[str]:
        ids = list(await self.connection.fetchval(sql.own_messages, ids, self.tenant))
        if not await self._thin_out(messages=ids):
            return ids
        await self.connection.execute(sql.hold_off_routing)
        self.counts["messages"] += await self.connection.fetchval(sql.delete_messages, ids)
        return []

    async def rows(self, places: list[Any], table: str) -> list[Any]:
        if table == "_chat_hubs":
            await self.connection.execute(sql.unsubscribe_hubs, self.tenant, places)
        if not (deleted := await self.connection.fetchval(sql.delete_rows, table, self.tenant, places)):
            raise InUse
        if name := TABLES[table]:
            self.counts[name] += deleted
        return places if deleted < len(places) else []  # so that the next try tells of rows that have moved

    async def tasks(self, ids: list[str]) -> list[str]:
        ids = list(await self.connection.fetchval(sql.own_tasks, ids, self.tenant))
        if not await self._thin_out(tasks=ids):
            return ids
        await self.connection.execute(sql.hold_off_routing)
        locked = await self.connection.fetchval(sql.lock_tasks, ids)
        if ids and not locked:
            raise InUse
        self.counts["messages"] += await self.connection.fetchval(sql.delete_tasks, locked)
        self.counts["tasks"] += len(locked)
        await self.connection.execute(sql.end_joins, locked)
        return list(set(ids) - set(locked))

    async def finish(self, most: int) -> bool:
        """Deletes the work that came during the erase, and frees the name. False if there are `most` rows or more.

        What its one snapshot does not see stays whole, and is a new tenant's.
        """
        connection = self.connection
        await connection.execute(sql.hold_off_routing)
        await connection.execute(sql.allow_a_pass)
        ((deliveries, messages, tasks),) = await connection.fetch(sql.find_work, self.tenant, most)
        if most in map(len, (deliveries, messages, tasks)):
            return False
        await connection.execute(sql.yield_locks_and_use_indexes)
        if await self.deliveries(deliveries) or await self.messages(messages) or await self.tasks(tasks):
            raise InUse
        await connection.execute(sql.drop_void_chores)
        await connection.execute(
            sql.end, self.tenant, audit.actor(), json.dumps({"tenant": self.tenant, **+self.counts})
        )
        return True

    async def _thin_out(
        self, deliveries: list[int] | None = None, messages: list[str] | None = None, tasks: list[str] | None = None
    ) -> bool:
        return bool(await self.connection.fetchval(sql.thin_out, deliveries, messages, tasks, _THINNED))
