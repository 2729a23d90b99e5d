"""Helpers for tests of long jobs: a one-handler agent, and notes and gates shared with worker processes."""

import asyncio
import inspect
import os
from pathlib import Path

from postbus import Agent, Context, Message, Retry, handler
from tests.support import until

QUICK_RETRY = Retry(attempts=3, delay=0.01)


class Go(Message):
    n: int = 0


class Note(Message):
    text: str


def job(function, *, retry=QUICK_RETRY, timeout=3600, **keywords):
    """An agent named Job, with no state, that handles Go by calling `function(ctx)`."""

    class Job(Agent, **keywords):
        if inspect.iscoroutinefunction(function):

            @handler(retry=retry, timeout=timeout)
            async def on_go(self, message: Go, ctx: Context):
                return await function(ctx)

        else:

            @handler(retry=retry, timeout=timeout)
            def on_go(self, message: Go, ctx: Context):
                return function(ctx)

    return Job


async def until_suspended(sql, count=1):
    await sql.until_count("pending WHERE status = 'waiting' AND worker IS NULL", count)


async def dead_letter(sql):
    return await until(lambda: sql.row("SELECT * FROM postbus.dead_letters"))


async def notes_sent(sql):
    return await sql.column("SELECT payload ->> 'text' FROM postbus.messages WHERE type = 'Note' ORDER BY 1")


class Trace:
    """What handlers in other processes did, kept in files so that no crash or rollback hides it."""

    def __init__(self, folder=None):
        self._folder = Path(folder or os.environ["TEST_FOLDER"])
        self._file = self._folder / "trace"
        self._file.touch()

    def add(self, line):
        with self._file.open("a") as file:
            file.write(f"{line}\n")

    def lines(self, prefix=""):
        return [line for line in self._file.read_text().splitlines() if line.startswith(prefix)]

    async def until(self, prefix, count=1):
        await until(lambda: len(self.lines(prefix)) >= count)

    def open(self, gate):
        (self._folder / f"gate-{gate}").touch()

    async def at(self, gate):
        while not (self._folder / f"gate-{gate}").exists():
            await asyncio.sleep(0.02)
