"""What the doctor's checks share: a way to ask that works through a pooler, and the form of an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import asyncpg

from postbus._db.dsn import Connection, Dsn
from postbus.recovery.doctor.subscriptions import Code

_DEADLINE = 60
_NAMED = 10


@dataclass(frozen=True)
class Verdict:
    level: Literal["ok", "note", "skipped", "warning", "error"]
    text: str
    remedy: str | None = None


@dataclass(frozen=True)
class Patient:
    dsn: Dsn
    connection: Connection
    targets: Sequence[str]  # the MODULE:BUS arguments, and what they declare
    code: Code
    transaction_age: timedelta

    async def fetch(self, sql: str, *args: object) -> list[asyncpg.Record]:
        """An unnamed statement in a transaction of its own, which is all that a transaction pooler can keep."""
        async with self.connection.transaction(readonly=True):
            await self.connection.execute("SET LOCAL jit = off", timeout=_DEADLINE)
            statement = await self.connection.prepare(sql, name="", timeout=_DEADLINE)
            return await statement.fetch(*args, timeout=_DEADLINE)

    async def value(self, sql: str) -> Any:
        return (await self.fetch(sql))[0][0]


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more
