"""What the doctor's checks share: a way to ask that works through a pooler, and the form of an answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import asyncpg

from postbus._db.dsn import Connection, Dsn
from postbus._db.statements import Statements
from postbus.recovery.doctor.subscriptions import Code

sql = Statements(__file__)

_DEADLINE = 60
_NAMED = 10


@dataclass(frozen=True)
class Verdict:
    level: Literal["ok", "note", "skipped", "warning", "error"]
    text: str
    remedy: str | None = None


@dataclass(frozen=True)
class Inspection:
    dsn: Dsn
    connection: Connection
    targets: Sequence[str]  # the MODULE:BUS arguments, and what they declare
    code: Code
    transaction_age: timedelta

    async def fetch(self, statement: str, *args: object) -> list[asyncpg.Record]:
        """Sends an unnamed statement in a transaction of its own, which is all that a transaction pooler can keep."""
        async with self.connection.transaction(readonly=True):
            await self.connection.execute(sql.skip_jit, timeout=_DEADLINE)
            prepared = await self.connection.prepare(statement, name="", timeout=_DEADLINE)
            return await prepared.fetch(*args, timeout=_DEADLINE)

    async def server(self) -> asyncpg.Record:
        return (await self.fetch(sql.server))[0]


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more
