"""SQLAlchemy engines, for migrations and for handlers' own SQL."""

from collections.abc import Callable

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from postbus._storage.dsn import Dsn


def make_engine(dsn: Dsn, size: int) -> AsyncEngine:
    # asyncpg reads the URL itself: SQLAlchemy would pass sslmode as an unknown keyword. Bound values
    # are often prompts, so they stay out of errors.
    return create_async_engine(
        "postgresql+asyncpg://",
        async_creator=dsn.connect,
        isolation_level="READ COMMITTED",
        hide_parameters=True,
        pool_size=size,
        max_overflow=-1,
    )


async def in_transaction(dsn: Dsn, work: Callable[[Connection], None]) -> None:
    engine = make_engine(dsn, 1)
    try:
        async with engine.begin() as connection:
            await connection.run_sync(work)
    finally:
        await engine.dispose()
