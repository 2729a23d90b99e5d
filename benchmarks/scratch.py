"""Scratch servers, databases and processes for the benchmarks."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import psutil

from postbus import Bus

HERE = Path(__file__).parent


@asynccontextmanager
async def connected(dsn: str) -> AsyncIterator["asyncpg.Connection[Any]"]:
    connection = await asyncpg.connect(dsn)
    try:
        yield connection
    finally:
        await connection.close()


async def value(dsn: str, query: str) -> Any:
    async with connected(dsn) as connection:
        return await connection.fetchval(query)


async def until(dsn: str, query: str, wanted: object, *workers: psutil.Process, every: float = 0.1) -> None:
    """Polls until the query gives `wanted`. The part's time limit ends a wait in vain."""
    async with connected(dsn) as connection:
        while await connection.fetchval(query) != wanted:
            if not all(worker.is_running() for worker in workers):
                raise RuntimeError("A worker process ended; its log is above.")
            await asyncio.sleep(every)


@contextmanager
def scratch_server() -> Iterator[str]:
    """An embedded server, durable as by default, with room for the connections of 32 workers."""
    with tempfile.TemporaryDirectory(prefix="postbus-bench-") as home:
        os.chmod(home, 0o711)  # under root, Postgres runs as another user

        def db(command: str) -> str:
            arguments = [sys.executable, "-m", "postbus", "db", command]
            return subprocess.check_output(arguments, env=os.environ | {"POSTBUS_HOME": home}, text=True).strip()

        try:
            asyncio.run(value(db("url"), "ALTER SYSTEM SET max_connections = 300"))
            db("stop")
            yield db("url")
        finally:
            db("stop")


@asynccontextmanager
async def empty_database(dsn: str) -> AsyncIterator[str]:
    name = f"postbus_benchmark_{uuid.uuid4().hex[:12]}"
    await value(dsn, f"CREATE DATABASE {name}")
    try:
        parts = urlsplit(dsn)
        yield f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}".removesuffix("?")
    finally:
        await value(dsn, f"DROP DATABASE {name} WITH (FORCE)")


@asynccontextmanager
async def scratch_database(dsn: str) -> AsyncIterator[str]:
    async with empty_database(dsn) as scratch:
        await Bus(scratch).migrate()
        yield scratch


@asynccontextmanager
async def python(*arguments: str, grace: float = 0, **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    """A child that ends with the block. With `grace` it is interrupted first, so that it can drop its database."""
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=HERE, **options)
    try:
        yield process
    finally:
        if grace and process.returncode is None:
            process.send_signal(signal.SIGINT)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), grace)
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def worker_process(dsn: str, module: str, *options: str, bus: str = "bus") -> AsyncIterator[psutil.Process]:
    command = ("-m", "postbus", "worker", f"{module}:{bus}", "--log-level", "warning", *options)
    async with python(*command, env=os.environ | {"POSTBUS_DSN": dsn}) as process:
        yield psutil.Process(process.pid)


async def until_started(dsn: str, *workers: psutil.Process) -> None:
    await until(dsn, "SELECT count(*) FROM postbus.workers", len(workers), *workers)


async def connections(dsn: str) -> int:
    query = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    """
    return int(await value(dsn, query))
