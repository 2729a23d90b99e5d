"""What changes behind a transaction pooler, where each transaction may get another server connection."""

from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg

from postbus._model.errors import InvalidInput

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection


class PooledConnection(Connection):
    __slots__ = ()

    async def _introspect_types(self, *args: Any) -> Any:
        # To look up a type, asyncpg turns JIT off for the session and then on again. Outside a
        # transaction those two statements would reach different sessions, which others use too.
        look_up = super()._introspect_types  # type: ignore[misc]
        if self.is_in_transaction():
            return await look_up(*args)
        await self.execute("BEGIN")
        found = await look_up(*args)
        await self.execute("ROLLBACK")
        return found


def check_for_pooler(error: BaseException) -> None:
    """Raises the remedy if the error says that one of the driver's prepared statements is in another session."""
    error = getattr(error, "orig", error)
    if getattr(error, "sqlstate", None) in ("26000", "42P05") and "__asyncpg_" in str(error):
        raise InvalidInput(
            "A pooler in transaction mode, such as PgBouncer, seems to stand before the database: it mixed up "
            "prepared statements. Add pooler=transaction to the parameters of the database URL."
        ) from None
