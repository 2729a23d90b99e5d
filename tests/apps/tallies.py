"""Keyed counters, fan-out, failing handlers and SQL, each leaving a record that shows a loss or a double."""

import asyncio
import fcntl
import os
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import text

from postbus import Agent, Bus, Context, Message, Reject, Retry, handler

RETRY = Retry(attempts=3, delay=0.01)


class Beat(Message):
    n: int
    pause: float
    fails: int  # how many attempts
    is_rejected: bool


class Counted(Message):
    n: int


class Tally(BaseModel):
    seen: list[int] = []


@contextmanager
def alone(mailbox):
    """Records it if two handlers are ever inside at once. A killed process drops its lock."""
    folder = Path(os.environ["TEST_FOLDER"])
    with (folder / f"{mailbox}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (folder / f"{mailbox}.overlap").touch()
        yield


async def record(agent, message, ctx):
    await (await ctx.session()).execute(
        text("INSERT INTO records (agent, key, n) VALUES (:agent, :key, :n)"),
        {"agent": agent, "key": ctx.key, "n": message.n},
    )


class Counter(Agent[Tally]):
    @handler(retry=RETRY)
    async def on_beat(self, message: Beat, ctx: Context):
        with alone(f"Counter.{ctx.key}"):
            self.state.seen.append(message.n)
            ctx.publish(Counted(n=message.n))
            await ctx.step("pause", asyncio.sleep, message.pause)
            if message.is_rejected:
                raise Reject("as told")
            if ctx.attempt <= message.fails:
                raise RuntimeError("as told")


class Bookkeeper(Agent[Tally]):
    @handler(retry=RETRY)
    async def on_beat(self, message: Beat, ctx: Context):
        with alone(f"Bookkeeper.{ctx.key}"):
            self.state.seen.append(message.n)
            await record("Bookkeeper", message, ctx)
            if ctx.attempt <= message.fails:
                raise RuntimeError("as told")


class Follower(Agent[Tally]):
    @handler(retry=RETRY)
    async def on_counted(self, message: Counted, ctx: Context):
        with alone(f"Follower.{ctx.key}"):
            self.state.seen.append(message.n)
            await asyncio.sleep(0)


class Auditor(Agent):
    @handler(retry=RETRY)
    async def on_counted(self, message: Counted, ctx: Context):
        await record("Auditor", message, ctx)


bus = Bus(agents=[Counter, Bookkeeper, Follower, Auditor], concurrency=8, max_sessions=3)
