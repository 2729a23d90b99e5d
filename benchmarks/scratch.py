"""Scratch databases and worker processes for the benchmarks."""

import asyncio
import os
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import psutil

from postbus import Bus


async def value(dsn: str, query: str) -> Any:
    connection = await asyncpg.connect(dsn)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


@asynccontextmanager
async def scratch_database(dsn: str) -> AsyncIterator[str]:
    name = f"postbus_benchmark_{uuid.uuid4().hex[:12]}"
    await value(dsn, f"CREATE DATABASE {name}")
    try:
        parts = urlsplit(dsn)
        scratch = f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}"
        await Bus(scratch).migrate()
        yield scratch
    finally:
        await value(dsn, f"DROP DATABASE {name} WITH (FORCE)")


@asynccontextmanager
async def worker_process(dsn: str, module: str) -> AsyncIterator[psutil.Process]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "postbus", "worker", f"{module}:bus"),
        cwd=Path(__file__).parent,
        env=os.environ | {"POSTBUS_DSN": dsn},
    )
    try:
        yield psutil.Process(process.pid)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
