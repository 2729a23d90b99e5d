"""Runs one statement in a transaction that belongs to the caller, whatever its driver."""

import inspect
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import asyncpg

from postbus._db.database import sqlstate
from postbus._db.schema import missing_schema
from postbus._model.errors import InvalidInput
from postbus._model.rows import MessageRow


class Statement(NamedTuple):
    """SQL with a `{}` for each argument. Arguments are text, which every driver binds the same way."""

    sql: str
    args: tuple[str, ...]

    def numbered(self, mark: str) -> str:
        return self.sql.format(*(mark.format(n + 1) for n in range(len(self.args))))


def publishing(rows: list[MessageRow]) -> Statement:
    return Statement(
        "SELECT postbus._relay(array(SELECT m FROM json_populate_recordset("
        "CAST(NULL AS postbus._message), CAST(CAST({} AS text) AS json)) m), true) IS NULL",
        (json.dumps([row._asdict() for row in rows], ensure_ascii=False),),
    )


def signalling(task_id: str, name: str, value: str, id: str) -> Statement:
    return Statement("SELECT postbus._signal({}, {}, {}, {})", (task_id, name, value, id))


@contextmanager
def _naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if sqlstate(error) in ("3F000", "42704", "42883"):  # no such schema, type or function
            raise missing_schema("the session's connection") from None
        raise


def _is_sqlalchemy(session: object) -> bool:
    return any(kind.__module__.startswith("sqlalchemy.") for kind in type(session).__mro__) and hasattr(
        session, "scalar"
    )


def _scalar(session: Any, statement: Statement) -> Any:
    from sqlalchemy import text

    values = {f"p{n + 1}": value for n, value in enumerate(statement.args)}
    return session.scalar(text(statement.numbered(":p{}")), values)


async def run_in(session: Any, statement: Statement) -> Any:
    with _naming_the_remedy():
        if isinstance(session, asyncpg.Connection):  # a pool's proxy passes this test too
            return await session.fetchval(statement.numbered("${}"), *statement.args)
        if _is_sqlalchemy(session):
            value = _scalar(session, statement)
            return await value if inspect.isawaitable(value) else value
    raise InvalidInput(
        f"session is a {type(session).__name__}. Pass a SQLAlchemy session or connection, or an asyncpg connection."
    )


def run_blocking_in(session: Any, statement: Statement) -> Any:
    with _naming_the_remedy():
        if _is_sqlalchemy(session) and not inspect.iscoroutinefunction(session.scalar):
            return _scalar(session, statement)
        if hasattr(session, "cursor") and not inspect.iscoroutinefunction(getattr(session, "execute", None)):
            with closing(session.cursor()) as cursor:
                cursor.execute(statement.numbered("%s") + " AS value", statement.args)
                row = cursor.fetchone()
                return row["value"] if isinstance(row, dict) else row[0]
    raise InvalidInput(
        f"session is a {type(session).__name__}. In blocking code pass a SQLAlchemy Session or Connection, or a "
        "psycopg or Django connection; in async code use the bus itself, not bus.blocking."
    )
