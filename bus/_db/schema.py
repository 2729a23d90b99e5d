"""Checks and upgrades the schema's revision."""

import asyncio
import threading

from tenacity import AsyncRetrying, retry_if_exception

from postbus._db.database import Database, sqlstate
from postbus._db.dsn import Dsn
from postbus._db.statements import REVISION, Statements
from postbus._model.errors import PostbusError, SchemaError

sql = Statements(__file__)

# Alembic keeps its context in module globals, so a process runs one migration at a time.
_alembic = threading.Lock()


async def revision(db: Database) -> str | None:
    found: str | None = await db.value(sql.revision) if await db.value(sql.has_version_table) else None
    return found


def misfit(place: str, found: str | None) -> SchemaError:
    has = f"revision {found} of the Postbus schema, and this version needs {REVISION}" if found else "no Postbus schema"
    remedy = "Run `postbus migrate`, or `await bus.migrate()`."
    if found and found > REVISION:
        remedy = "Upgrade Postbus here."
    elif found:
        remedy += " First stop the earlier version's processes, and take a backup."
    return SchemaError(f"Postgres at {place} has {has}. {remedy}")


async def require(db: Database) -> None:
    if (found := await revision(db)) != REVISION:
        raise misfit(db.dsn.place, found)


async def migrate_unasked(dsn: Dsn, may_upgrade: bool) -> bool:
    """Creates the schema. Upgrades one only if no worker would be stopped by that, and returns whether it did."""
    async with Database(dsn, 1) as db:
        found = await revision(db)
        if found and (found >= REVISION or not may_upgrade or await db.value(sql.has_workers)):
            return False
    await migrate(dsn)
    return found is not None


async def migrate(dsn: Dsn) -> tuple[str | None, str]:
    """Returns the revision before and after."""
    async with Database(dsn, 1) as db:
        before = await revision(db)
        ((version, encoding),) = await db.fetch(sql.server_version_and_encoding)
    if before == REVISION:
        return before, REVISION
    if before is not None and before > REVISION:
        raise misfit(dsn.place, before)
    if version < 150000:
        raise SchemaError(f"Postgres at {dsn.place} is version {version // 10000}. Upgrade it to 15 or later.")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise SchemaError(
            f"Postgres at {dsn.place} stores {encoding}, which cannot hold every message. "
            "Use a database created with ENCODING 'UTF8'."
        )
    try:
        # Processes that still run may deadlock with the migration, which then starts again.
        retrying = AsyncRetrying(retry=retry_if_exception(lambda error: sqlstate(error) == "40P01"))
        await retrying(asyncio.to_thread, _upgrade, dsn)
    except Exception as error:
        if sqlstate(error) != "42501":
            raise
        raise PostbusError(
            f"This role may not create the schema `postbus` at {dsn.place}. "
            "Grant it CREATE on the database, or migrate as the database's owner."
        ) from None
    return before, REVISION


def _upgrade(dsn: Dsn) -> None:
    from postbus import migrations  # SQLAlchemy and Alembic are slow to import
    from postbus._db.alchemy import in_transaction

    with _alembic:
        asyncio.run(in_transaction(dsn, migrations.upgrade))
