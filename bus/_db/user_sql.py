"""Users' own statements, on connections apart from the engine's, so that a slow one delays no commit."""

from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import InvalidInput, PostbusError, Reject

sql = Statements(__file__)

_LIMIT = 30  # seconds, as in the statements that begin the transaction


class WriteRefused(InvalidInput, Reject):
    """A retry would fail in the same way."""


async def fetch(
    db: Database,
    statement: str,
    args: tuple[Any, ...],
    *,
    may_write: bool,
    before_commit: Callable[[Connection], Awaitable[None]] | None = None,
) -> list[asyncpg.Record]:
    """`before_commit` may raise to roll a write back."""

    async def run(connection: Connection) -> list[asyncpg.Record]:
        try:
            return await connection.fetch(statement, *args)
        except asyncpg.QueryCanceledError:
            raise PostbusError(
                f"The statement was cancelled, or ran for over {_LIMIT} s. Make it cheaper, or use ctx.session()."
            ) from None

    async def write(connection: Connection) -> list[asyncpg.Record]:
        await connection.execute(sql.limit_user_write)
        rows = await run(connection)
        if before_commit:
            await before_commit(connection)
        return rows

    async def read() -> list[asyncpg.Record]:
        async with db.connection(_LIMIT + 5) as connection:
            await connection.execute(sql.begin_user_read)
            try:
                rows = await run(connection)
            except asyncpg.ReadOnlySQLTransactionError:
                raise WriteRefused(
                    "fetch only reads, except inside a step. To write, use ctx.session() or bus.execute."
                ) from None
            await connection.execute("ROLLBACK")
            return rows

    return await (db.transact(write, _LIMIT + 5) if may_write else db.retrying(read))
