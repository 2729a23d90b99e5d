"""One server for the whole run, and a migrated database of its own for each test."""

import asyncio
import os
from contextlib import ExitStack

import pytest

from postbus import Bus
from tests.support import Workers, connected, create_database, drop_database
from tests.support.scene import staged
from tests.support.server import postgres_server

_resources = ExitStack()


def pytest_sessionstart(session):
    # Under xdist the controller comes first, and its workers inherit the URL.
    if not hasattr(session.config, "workerinput"):
        os.environ["POSTBUS_TEST_DSN"] = _resources.enter_context(postgres_server())
    os.environ.pop("POSTBUS_DSN", None)
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"


def pytest_unconfigure():
    _resources.close()


@pytest.fixture(scope="session")
def template():
    async def create():
        name, url = await create_database()
        await Bus(url).migrate()
        return name

    name = asyncio.run(create())
    yield name
    asyncio.run(drop_database(name))


@pytest.fixture
async def empty_dsn():
    name, url = await create_database()
    yield url
    await drop_database(name)


@pytest.fixture
async def dsn(template):
    name, url = await create_database(template)
    yield url
    await drop_database(name)


@pytest.fixture
async def sql(dsn):
    async with connected(dsn) as sql:
        yield sql


@pytest.fixture
async def workers(dsn, tmp_path):
    async with Workers(dsn, tmp_path) as started:
        yield started


@pytest.fixture
async def scene(dsn, tmp_path):
    async with staged(dsn, tmp_path) as scene:
        yield scene
