"""Runs one statement in a transaction that belongs to the caller, whatever its driver.

The statement's arguments are text, which every driver binds in the same way, and each is used once and in order.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import asyncpg

from postbus._db.statements import check_for_other_revision
from postbus._model.errors import InvalidInput

_PARAMETER = re.compile(r"\$(\d+)")


@contextmanager
def _naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        check_for_other_revision(error, "the session's connection")
        raise


def _is_sqlalchemy(session: object) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(session).__mro__) and hasattr(
        session, "scalar"
    )


def _scalar(session: Any, statement: str, args: tuple[str, ...]) -> Any:
    from sqlalchemy import text

    values = {f"p{n}": value for n, value in enumerate(args, 1)}
    return session.scalar(text(_PARAMETER.sub(r":p\1", statement)), values)


async def run_in(session: Any, statement: str, *args: str) -> Any:
    with _naming_the_remedy():
        if isinstance(session, asyncpg.Connection):  # a pool's proxy passes this test too
            return await session.fetchval(statement, *args)
        if _is_sqlalchemy(session):
            value = _scalar(session, statement, args)
            return await value if inspect.isawaitable(value) else value
    raise InvalidInput(
        f"session is a {type(session).__name__}. Pass a SQLAlchemy session or connection, or an asyncpg connection."
    )


def run_blocking_in(session: Any, statement: str, *args: str) -> Any:
    """The statement's one column must be named `value`."""
    with _naming_the_remedy():
        if _is_sqlalchemy(session) and not inspect.iscoroutinefunction(session.scalar):
            return _scalar(session, statement, args)
        if hasattr(session, "cursor") and not inspect.iscoroutinefunction(getattr(session, "execute", None)):
            with closing(session.cursor()) as cursor:
                cursor.execute(_PARAMETER.sub("%s", statement), args)
                row = cursor.fetchone()
                return row["value"] if isinstance(row, dict) else row[0]
    raise InvalidInput(
        f"session is a {type(session).__name__}. In blocking code pass a SQLAlchemy Session or Connection, or a "
        "psycopg or Django connection; in async code use the bus itself, not bus.blocking."
    )
