"""Helpers for tests: scratch databases, waiting on conditions, and real worker processes."""

import asyncio
import inspect
import json
import os
import signal
import sys
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from time import monotonic
from urllib.parse import urlsplit

import asyncpg

from tests.support import forks

ROOT = Path(__file__).parents[2]


@asynccontextmanager
async def connected(dsn):
    """Yields an `Sql` on a new connection."""
    connection = await asyncpg.connect(dsn)
    try:
        yield await Sql.on(connection)
    finally:
        connection.terminate()


async def _as_admin(statement):
    async with connected(os.environ["POSTBUS_TEST_DSN"]) as admin:
        await admin.execute(statement)


async def create_database(template="template0"):
    name = f"postbus_test_{uuid.uuid4().hex[:12]}"
    await _as_admin(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
    return name, urlsplit(os.environ["POSTBUS_TEST_DSN"])._replace(path=f"/{name}").geturl()


async def drop_database(name):
    await _as_admin(f"DROP DATABASE {name} WITH (FORCE)")


async def until(condition, timeout=30):
    """Returns the first true value of a plain or async function."""
    deadline = monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert monotonic() < deadline, f"never came true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)


class Sql:
    """A connection of the test's own, which reads jsonb as Python values."""

    def __init__(self, connection):
        self.connection = connection
        self.execute = connection.execute
        self.value = connection.fetchval
        self.row = connection.fetchrow

    @classmethod
    async def on(cls, connection):
        await connection.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
        return cls(connection)

    async def rows(self, query, *args):
        return [tuple(row) for row in await self.connection.fetch(query, *args)]

    async def column(self, query, *args):
        return [row[0] for row in await self.connection.fetch(query, *args)]

    async def count(self, view):
        """`view` may go on with a WHERE clause."""
        return await self.value(f"SELECT count(*) FROM postbus.{view}")

    async def until_count(self, view, count, timeout=30):
        deadline = monotonic() + timeout
        while (found := await self.count(view)) != count:
            assert monotonic() < deadline, f"postbus.{view} has {found} rows, not {count}"
            await asyncio.sleep(0.01)

    async def until_status(self, task, status, timeout=30):
        await self.until_count(f"tasks WHERE task_id = '{task.id}' AND status = '{status}'", 1, timeout)

    async def skip(self, seconds):
        """Sets the bus's clock that far ahead of the real one."""
        await self.execute(
            "CREATE OR REPLACE FUNCTION postbus._skipped() RETURNS interval LANGUAGE sql STABLE "
            f"AS $$ SELECT interval '{seconds} seconds' $$"
        )


@asynccontextmanager
async def running(bus):
    """Opens the bus and runs it as a worker in this process."""
    async with bus:
        worker = asyncio.create_task(bus.run())
        try:
            yield bus
        finally:
            worker.cancel()
            with suppress(asyncio.CancelledError):
                await worker


class Workers:
    """Starts worker processes, and kills those that are left when the test ends."""

    def __init__(self, dsn, folder):
        self.dsn = dsn
        self.folder = folder
        self._log = folder / "workers.log"
        self._processes = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.kill_all()
        print(self.log(), end="")  # pytest shows it when the test fails

    async def start(self, app, *options, dsn=None, env=None, preload=(), fresh=False):
        """Runs `postbus worker APP`, with APP like "tests.apps.counter:bus". It does not wait for it."""
        return await self.python(
            "-m", "postbus", "worker", app, *options, dsn=dsn, env=env, preload=preload, fresh=fresh
        )

    async def python(self, *arguments, dsn=None, env=None, preload=(), fresh=False):
        """The process is forked, as tests/support/forks.py describes, unless it must be a `fresh` interpreter."""
        env = {"POSTBUS_DSN": dsn or self.dsn, "TEST_FOLDER": str(self.folder)} | (env or {})
        with self._log.open("ab") as log:
            if fresh:
                process = await asyncio.create_subprocess_exec(
                    sys.executable,
                    *arguments,
                    cwd=ROOT,
                    env=os.environ | env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            else:
                process = await forks.python(*arguments, env=env, stdout=log, stderr=log, preload=preload)
        self._processes.append(process)
        return process

    async def kill_all(self):
        while self._processes:
            process = self._processes.pop()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    def log(self):
        return self._log.read_text() if self._log.exists() else ""
