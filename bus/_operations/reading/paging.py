"""What the lists share: conditions, cursors and pages."""

import re
from typing import Any, NamedTuple

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.snapshot import in_snapshot
from postbus._model import checks
from postbus._model.errors import InvalidInput

LISTED_BYTES = 64 * 2**10  # a longer payload or result is left out of a list


class Page(NamedTuple):
    items: list[dict[str, Any]]
    next_cursor: str | None


class Query:
    """Holds only the conditions that are in use, so that the planner sees which they are."""

    def __init__(self) -> None:
        self._conditions = ["true"]
        self._arguments: list[object] = []

    @property
    def condition(self) -> str:
        return " AND ".join(self._conditions)

    def bind(self, value: object) -> str:
        self._arguments.append(value)
        return f"${len(self._arguments)}"

    def where(self, condition: str, *values: object) -> None:
        """`condition` has a {} for each value, or numbers them."""
        self._conditions.append(f"({condition.format(*map(self.bind, values))})")

    async def fetch(self, db: Database, sql: str) -> list[asyncpg.Record]:
        async def read(connection: Connection) -> list[asyncpg.Record]:
            # A rare value and a common one need different plans.
            await connection.execute("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL work_mem = '32MB'")
            return await connection.fetch(sql, *self._arguments)

        return await in_snapshot(db, read)


def filter_text(what: str, value: str) -> str:
    return checks.text(what, value, 2 * checks.MAX_ID_BYTES)


def containing(search: str) -> str:
    """A LIKE pattern in which no character of `search` is special."""
    return "%" + re.sub(r"([\\%_])", r"\\\1", filter_text("The search", search)) + "%"


def bad_cursor() -> InvalidInput:
    return InvalidInput("The cursor is not from this list. Pass the next_cursor of a page, or leave it out.")
