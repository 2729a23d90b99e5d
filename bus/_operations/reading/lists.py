"""What the lists share: their columns and filters for SQLAlchemy Core, running such a query, and pages."""

from typing import Any, NamedTuple

import asyncpg
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    TableClause,
    any_,
    bindparam,
    column,
    func,
    literal_column,
    select,
    table,
)
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements, guarded
from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._operations.reading import patterns

sql = Statements(__file__)
LISTED_BYTES = 64 * 2**10  # a longer payload or result is left out of a list
_DIALECT = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


def _table(name: str, *columns: str) -> TableClause:
    return table(
        name, *(column(each, BigInteger if each == "position" else None) for each in columns), schema="postbus"
    )


_ADDRESS = "topic", "key", "sender", "recipient"
ENVELOPE = "message_id", "task_id", "type", *_ADDRESS, "caused_by", "priority", "published_at"
outbox = _table("outbox", "position", *ENVELOPE, "payload", "tenant")
deliveries = _table("_deliveries", "id", "message_id", "task_id", "state", "tenant")
failures = _table("_failures", "delivery_id", "agent", "error")
withdrawn = _table("_withdrawn", "message_id")
unrouted = _table("_unrouted", "message_id")
tasks = _table("_tasks", "task_id", "created_at", "outcome", "result", "error", "parent_id", "halt", "tenant")
outstanding_tasks = _table("_outstanding_tasks", "task_id")
open_tasks = _table("_open_task_statuses", "task_id", "status")
QUESTION = "wait_id", "task_id", "agent", "key", "name", "prompt", "details", "schema"
waits = _table("_open_waits", "position", *QUESTION, "started_at", "delivery_id", "step", "is_over")


def filter_text(what: str, value: str) -> str:
    return checks.text(what, value, 2 * checks.MAX_ID_BYTES)


def of_tenant(tenant: ColumnElement[str]) -> ColumnElement[bool]:
    """The second half lets any plan use the indexes by tenant, which leave out what has none."""
    return (tenant == bindparam("tenant")) & (tenant != literal_column("''"))


def shown_tenant(tenant: ColumnElement[str]) -> ColumnElement[str]:
    return func.nullif(tenant, literal_column("''")).label("tenant")


def in_any_case(search: str) -> str:
    """A regular expression for that text, as a page would show it."""
    return patterns.regular_expression(filter_text("The search", search))


def searching(search: str) -> dict[str, Any]:
    """The values that `holds_search` takes."""
    return {"pattern": in_any_case(search), "roughly": patterns.rough_likes(search), "search": search}


def holds_search(text: ColumnElement[str]) -> ColumnElement[bool]:
    return func.lower(text.collate("C")).like(any_(bindparam("roughly"))) & text.regexp_match(bindparam("pattern"))


class Page(NamedTuple):
    items: list[dict[str, Any]]
    next_cursor: str | None


class Query:
    """A compiled query. Compiling takes longer than most lists do, so keep one for each set of filters."""

    def __init__(self, query: Select[Any]) -> None:
        compiled = query.compile(dialect=_DIALECT)
        self.text = guarded(compiled.string)
        self._defaults = {name: compiled.params[name] for name in compiled.positiontup or ()}

    def arguments(self, values: dict[str, Any]) -> list[Any]:
        """`values` are by the names of the query's bound parameters."""
        return [values.get(name, default) for name, default in self._defaults.items()]

    async def fetch(self, values: dict[str, Any], connection: Connection) -> list[asyncpg.Record]:
        """Runs in the connection's open transaction, with a plan made for the values."""
        await connection.execute(sql.plan_for_each_value)
        return await connection.fetch(self.text, *self.arguments(values))


class IdLookup:
    """Finds the ids that a filter selects, so that a list can go straight to their rows if they are few."""

    def __init__(self, ids: Select[Any]) -> None:
        self._query = Query(select(func.array(ids.limit(bindparam("few")).scalar_subquery())))

    async def if_fewer_than(self, few: int, db: Database, **values: Any) -> list[str] | None:
        ids: list[str] = await db.value(self._query.text, *self._query.arguments(values | {"few": few}))
        return ids if len(ids) < few else None


def bad_cursor() -> InvalidInput:
    return InvalidInput("The cursor is not from this list. Pass the next_cursor of a page, or leave it out.")
