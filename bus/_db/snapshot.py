"""Reads that take several statements, and must see each delivery in exactly one table."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements

T = TypeVar("T")
sql = Statements(__file__)


async def in_snapshot(db: Database, read: Callable[[Connection], Awaitable[T]]) -> T:
    async def attempt() -> T:
        async with (
            db.connection(LONG_DEADLINE) as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            await connection.execute(sql.skip_jit)
            return await read(connection)

    return await db.retrying(attempt)
