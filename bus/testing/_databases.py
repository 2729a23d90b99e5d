"""Scratch databases: one migrated template for the session, and a copy of it for each test."""

import asyncio
import os
import secrets
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import asyncpg

from postbus._db import schema
from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Dsn
from postbus._db.statements import Statements
from postbus._model.errors import PostbusError
from postbus._tools.embedded import Server
from postbus._tools.urls import changed_url

sql = Statements(__file__)

T = TypeVar("T")
FreshDatabase = Callable[[], AbstractContextManager[str]]  # yields the URL of a copy of the template


def run_on_thread(work: Coroutine[Any, Any, T]) -> T:
    """Runs the work on an event loop of its own, and leaves that of the test, or of its plugin, alone."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


@contextmanager
def scratch_databases() -> Iterator[FreshDatabase]:
    template = _new_name()
    with server_for_tests() as server, _database(server, template, "template0") as url:
        run_on_thread(schema.migrate(Dsn.resolve(url)))
        yield lambda: _database(server, _new_name(), template)


@contextmanager
def server_for_tests() -> Iterator[str]:
    """Yields POSTBUS_TEST_DSN, or else the URL of an embedded server that ends with the block."""
    if url := os.environ.get("POSTBUS_TEST_DSN"):
        yield url
        return
    with tempfile.TemporaryDirectory(prefix="postbus-test-") as home:
        server = Server(Path(home))
        try:
            url = server.start()
            for statement in (sql.disable_fsync, sql.reload_settings):
                run_on_thread(_execute(Dsn.resolve(url), statement))
            yield url
        finally:
            server.stop(immediate=True)


@contextmanager
def _database(url: str, name: str, template: str) -> Iterator[str]:
    server = Dsn.resolve(url)
    try:
        run_on_thread(_execute(server, f"CREATE DATABASE {name} TEMPLATE {template} ENCODING 'UTF8'"))
    except asyncpg.InsufficientPrivilegeError:
        raise PostbusError(f"This role may not create databases at {server.place}. Give it CREATEDB.") from None
    try:
        yield changed_url(server.url, database=name)
    finally:
        run_on_thread(_execute(server, f"DROP DATABASE {name} WITH (FORCE)"))


def _new_name() -> str:
    return f"postbus_scratch_{secrets.token_hex(6)}"


async def _execute(server: Dsn, statement: str) -> None:
    async with Database(server, 1) as db:
        await db.fetch_once(statement, deadline=LONG_DEADLINE)
