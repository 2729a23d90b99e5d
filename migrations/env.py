"""Alembic's entry point, for `alembic upgrade head` and `postbus migrate` alike."""

import asyncio

from alembic import context
from sqlalchemy import Connection

from postbus._db.alchemy import in_transaction
from postbus._db.dsn import Dsn
from postbus._model.errors import PostbusError

PREPARE = (
    # Whoever comes second waits here, and must then see the first one's work.
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SELECT pg_advisory_xact_lock(hashtext('postbus.migrate'), 0)",
    # IF NOT EXISTS would need the right to create schemas even where this one exists.
    "DO $$ BEGIN IF to_regnamespace('postbus') IS NULL THEN CREATE SCHEMA postbus; END IF; END $$",
)


def migrate(connection: Connection | None) -> None:
    context.configure(connection=connection, dialect_name="postgresql", version_table_schema="postbus")
    with context.begin_transaction():
        for statement in PREPARE:
            context.execute(statement)
        context.run_migrations()


if context.is_offline_mode():
    migrate(None)
elif "connection" in context.config.attributes:
    migrate(context.config.attributes["connection"])
else:
    url = context.get_x_argument(as_dictionary=True).get("dsn")
    try:
        asyncio.run(in_transaction(Dsn.resolve(url or context.config.get_main_option("sqlalchemy.url")), migrate))
    except PostbusError as error:
        raise SystemExit(str(error)) from None
