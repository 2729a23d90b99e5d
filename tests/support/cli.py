"""Calls the command line in this process. Tests import the fixtures `cli` and `bus` from here."""

import asyncio
import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from postbus import Bus
from postbus._tools.cli import main
from tests.apps.repair_shop import AGENTS


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, dsn):
        self.dsn = dsn

    async def run(self, name, *arguments):
        def call():
            out, err = io.StringIO(), io.StringIO()
            with redirect_stdout(out), redirect_stderr(err):
                try:
                    main([name, *(["--dsn", self.dsn] if self.dsn else []), *map(str, arguments)])
                except SystemExit as end:
                    return Result(end.code, out.getvalue(), err.getvalue())

        return await asyncio.to_thread(call)

    async def ok(self, *arguments):
        result = await self.run(*arguments)
        assert result.status == 0, result
        return result.out

    async def json(self, name, *arguments):
        return json.loads(await self.ok(name, "--json", *arguments))

    async def fails(self, *arguments, status=1):
        result = await self.run(*arguments)
        assert result.status == status, result
        assert result.out == ""
        return result.err

    async def follow(self, command, **blanks):
        """Runs a suggested command, with its words in capitals filled in."""
        program, *words = shlex.split(command)
        assert program == "postbus"
        return await self.ok(*(blanks.get(word, word) for word in words))


@pytest.fixture(name="cli")
def cli_fixture(dsn):
    return Cli(dsn)


@pytest.fixture(name="bus")
async def bus_fixture(dsn, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    async with Bus(dsn, agents=AGENTS) as bus:
        yield bus


async def finished(bus, task):
    await bus.run_until_idle()
    return await task.result(timeout=5)
