"""Reads that take several statements, and must see each delivery in exactly one table."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection

T = TypeVar("T")


async def in_snapshot(db: Database, read: Callable[[Connection], Awaitable[T]]) -> T:
    async def attempt() -> T:
        async with (
            db.connection(LONG_DEADLINE) as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            await connection.execute("SET LOCAL jit = off")  # compiling would take longer than these reads
            return await read(connection)

    return await db.retrying(attempt)
