"""Checks and upgrades the schema's version."""

import asyncio
import threading

from postbus._db.database import Database, sqlstate
from postbus._db.dsn import Dsn
from postbus._model.errors import PostbusError, SchemaError

# The revision that this code needs. A newer one is fine: revisions only add what old workers ignore.
REQUIRED = "0002"

# Alembic keeps its context in module globals, so a process runs one migration at a time.
_alembic = threading.Lock()


async def revision(db: Database) -> str | None:
    if await db.value("SELECT to_regclass('postbus.alembic_version') IS NULL"):
        return None
    found: str | None = await db.value("SELECT version_num FROM postbus.alembic_version")
    return found


def missing_schema(place: str, found: str | None = None) -> SchemaError:
    has = f"revision {found} of the Postbus schema, and this version needs {REQUIRED}"
    return SchemaError(
        f"Postgres at {place} has {has if found else 'no Postbus schema'}. "
        "Run `postbus migrate`, or `await bus.migrate()`."
    )


async def require(db: Database) -> None:
    found = await revision(db)
    if found is None or found < REQUIRED:
        raise missing_schema(db.dsn.place, found)


async def migrate(dsn: Dsn) -> tuple[str | None, str]:
    """Returns the revision before and after."""
    async with Database(dsn, 1) as db:
        before = await revision(db)
        version, encoding = (
            await db.fetch("SELECT current_setting('server_version_num')::int, current_setting('server_encoding')")
        )[0]
    if before is not None and before >= REQUIRED:
        return before, before
    if version < 150000:
        raise SchemaError(f"Postgres at {dsn.place} is version {version // 10000}. Upgrade it to 15 or later.")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise SchemaError(
            f"Postgres at {dsn.place} stores {encoding}, which cannot hold every message. "
            "Use a database created with ENCODING 'UTF8'."
        )
    try:
        await asyncio.to_thread(_upgrade, dsn)
    except Exception as error:
        if sqlstate(error) != "42501":
            raise
        raise PostbusError(
            f"This role may not create the schema `postbus` at {dsn.place}. "
            "Grant it CREATE on the database, or migrate as the database's owner."
        ) from None
    return before, REQUIRED


def _upgrade(dsn: Dsn) -> None:
    from postbus import migrations
    from postbus._db.alchemy import in_transaction

    with _alembic:
        asyncio.run(in_transaction(dsn, migrations.upgrade))
