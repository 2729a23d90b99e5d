"""What the lists share: pages, and running a query of SQLAlchemy Core."""

from typing import Any, NamedTuple

import asyncpg
from sqlalchemy import ARRAY, BindParameter, Select, Text, literal
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._db.statements import Statements, guarded
from postbus._model.errors import InvalidInput

sql = Statements(__file__)

LISTED_BYTES = 64 * 2**10  # a longer payload or result is left out of a list

_DIALECT = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class Page(NamedTuple):
    items: list[dict[str, Any]]
    next_cursor: str | None


async def fetch(db: Database, query: Select[Any]) -> list[asyncpg.Record]:
    return await in_snapshot(db, lambda connection: fetch_on(connection, query))


async def fetch_on(connection: Connection, query: Select[Any]) -> list[asyncpg.Record]:
    """Runs the query in the connection's open transaction, with a plan made for its values."""
    compiled = query.compile(dialect=_DIALECT)
    values = compiled.params
    await connection.execute(sql.plan_for_each_value)
    return await connection.fetch(guarded(compiled.string), *(values[name] for name in compiled.positiontup or ()))


async def values_if_few(db: Database, query: Select[Any], few: int) -> BindParameter[Any] | None:
    """The texts that a query of one column selects, as an array. None if there are `few` or more."""
    values = [row[0] for row in await fetch(db, query.limit(few))]
    return literal(values, ARRAY(Text)) if len(values) < few else None


def bad_cursor() -> InvalidInput:
    return InvalidInput("The cursor is not from this list. Pass the next_cursor of a page, or leave it out.")
