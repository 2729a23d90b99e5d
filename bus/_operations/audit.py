"""Who is acting, and the record of what they did. Answers and signals are their own record."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import psutil

from postbus._db.dsn import Connection
from postbus._db.statements import Statements

sql = Statements(__file__)

_actor: ContextVar[str | None] = ContextVar("postbus_actor", default=None)


def actor() -> str:
    return _actor.get() or _system_user()


@contextmanager
def acting_as(name: str | None) -> Iterator[None]:
    token = _actor.set(name or _actor.get())
    try:
        yield
    finally:
        _actor.reset(token)


async def record(connection: Connection, action: str, details: Mapping[str | None, Mapping[str, Any]]) -> None:
    """Call it in the action's transaction. `details` is by task, with None for what has no task.

    Details with no task must name their `tenant`, if they have one: an erase finds them by that.
    """
    texts = [
        json.dumps({name: value for name, value in each.items() if value is not None}, default=str)
        for each in details.values()
    ]
    tenant = details.get(None, {}).get("tenant") or ""
    await connection.execute(sql.record_actions, actor(), action, list(details), texts, tenant)


async def tenants_of(connection: Connection, message_ids: list[str]) -> dict[str, str | None]:
    return {row["id"]: row["tenant"] for row in await connection.fetch(sql.tenants_of_messages, message_ids)}


@cache
def _system_user() -> str:
    return psutil.Process().username()
