"""What routes are given: the database, and ids from the path."""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar
from urllib.parse import quote, unquote

from fastapi import Depends, Request
from starlette.convertors import Convertor, register_url_convertor

from postbus._db.database import Database, retrying_transient

T = TypeVar("T")

_OUTAGE_LIMIT = 3.0  # seconds


class ServingDatabase(Database):
    """Gives up on an outage soon, since a client is better off with a 503 than with a minute's silence."""

    async def retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        async def attempt() -> T:
            return await call()

        return await retrying_transient(_OUTAGE_LIMIT if self._reached else 0)(attempt)


async def _database(request: Request) -> Database:
    db: Database = request.app.state.db
    return db


Db = Annotated[Database, Depends(_database)]


class _Id(Convertor[str]):
    """Routes see the path still encoded, so that a %2F in an id does not end it."""

    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value, errors="surrogateescape")


register_url_convertor("id", _Id())


def take_id_from_query(request: Request) -> None:
    """/api/tasks/-/pause?id=.. names the task "..". Clients and proxies drop that from a path, even when encoded."""
    if "id" in request.query_params:
        given = request.query_params["id"]
        request.scope["path_params"] = {name: given if id == "-" else id for name, id in request.path_params.items()}


def path_of(collection: str, id: str) -> str:
    is_lost_in_path = id in (".", "..") or "\n" in id  # Starlette's Mount matches no line break
    return f"/api/{collection}/{'-?id=' if is_lost_in_path else ''}{quote(id, safe='')}"
