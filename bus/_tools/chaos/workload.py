"""The agents under test. Each message has one handler, and each handler leaves a trace that tells its runs apart.

Add ─► Counter ─ Counted ─► Ledger ─► chaos.entries
Job ─► Planner ─ Part ─► Maker ─ Piece ─► Joiner ─► chaos.receipts, and the task's result
                           └─ Question ─► Oracle
"""

import asyncio
import os
import secrets
from functools import partial

from pydantic import BaseModel
from sqlalchemy import column, table

from postbus import Agent, Bus, Context, Message, Reject, Retry, handler
from postbus._tools.chaos.journal import Journal

_RETRY = Retry(attempts=5, delay=0.05)
_ENTRY = table("entries", *map(column, ("message_id", "number", "previous", "pid")), schema="chaos").insert()
_RECEIPT = table("receipts", column("message_id"), schema="chaos").insert()


class Scripted(Message):
    pause: float = 0  # how long its handler works
    fails: int = 0  # how many attempts raise, after they have made their effects


class Add(Scripted):
    label: str
    is_rejected: bool = False


class Counted(Scripted):
    number: int
    previous: str | None
    pid: int


class Job(Scripted):
    label: str
    parts: int
    nap: float


class Part(Scripted):
    index: int
    of: int


class Question(Scripted):
    pass


class Piece(Scripted):
    of: int
    value: str


class Tally(BaseModel):
    count: int = 0
    last: str | None = None

    def advance(self, message_id: str) -> dict[str, object]:
        """Returns which state this run started from, and where it ran."""
        previous, self.last = self.last, message_id
        self.count += 1
        return {"number": self.count, "previous": previous, "pid": os.getpid()}


class Pieces(BaseModel):
    values: list[str] = []


def _fail_as_told(message: Scripted, ctx: Context) -> None:
    if ctx.attempt <= message.fails:
        raise RuntimeError("This attempt fails as told.")


async def _work(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return secrets.token_hex(8)


class Counter(Agent[Tally]):
    @handler(retry=_RETRY)
    async def on_add(self, message: Add, ctx: Context) -> None:
        trace = self.state.advance(ctx.message_id)
        ctx.publish(Counted.model_validate({"pause": message.pause / 2, "fails": message.fails, **trace}))
        await asyncio.sleep(message.pause)
        _fail_as_told(message, ctx)
        if message.is_rejected:
            raise Reject("This message is rejected as told.")


class Ledger(Agent[Tally]):
    @handler(retry=_RETRY)
    async def on_counted(self, message: Counted, ctx: Context) -> None:
        await asyncio.sleep(message.pause / 2)
        session = await ctx.session()
        await session.execute(_ENTRY, {"message_id": ctx.message_id, **self.state.advance(ctx.message_id)})
        await asyncio.sleep(message.pause / 2)
        _fail_as_told(message, ctx)


class Stepping(Agent):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def step(self, ctx: Context, name: str, seconds: float) -> str:
        """Each execution of the step makes another value, so a second value shows that it ran again."""
        value = await ctx.step(name, _work, seconds)
        self._journal.write("step", message_id=ctx.message_id, name=name, value=value)
        return value


class Planner(Stepping):
    @handler(retry=_RETRY)
    async def on_job(self, message: Job, ctx: Context) -> None:
        first, *rest = (
            Part(index=index, of=message.parts, pause=message.pause, fails=message.fails * (index % 2))
            for index in range(message.parts)
        )
        await asyncio.gather(*(self.step(ctx, f"plan-{n}", message.pause * n) for n in range(3)))
        ctx.publish(first)
        await ctx.flush()
        await ctx.sleep(message.nap)
        for part in rest:
            ctx.publish(part)
        _fail_as_told(message, ctx)


class Oracle(Agent):
    @handler(retry=_RETRY)
    async def on_question(self, message: Question, ctx: Context) -> str:
        _fail_as_told(message, ctx)
        return await _work(message.pause)


class Maker(Stepping):
    @handler(retry=_RETRY)
    async def on_part(self, message: Part, ctx: Context) -> None:
        made = await self.step(ctx, "make", message.pause)
        answer = await ctx.ask(Question(pause=message.pause, fails=message.fails), to=Oracle)
        polished = await self.step(ctx, "polish", message.pause)
        ctx.publish(Piece(of=message.of, value=f"{made} {answer} {polished}", fails=message.fails))
        _fail_as_told(message, ctx)


class Joiner(Agent[Pieces], per="task"):
    @handler(retry=_RETRY)
    async def on_piece(self, message: Piece, ctx: Context) -> None:
        self.state.values.append(message.value)
        await (await ctx.session()).execute(_RECEIPT, {"message_id": ctx.message_id})
        if len(self.state.values) == message.of:
            ctx.complete(self.state.values)
        _fail_as_told(message, ctx)


def worker_bus(url: str, journal: Journal) -> Bus:
    agents = [Counter, Ledger, partial(Planner, journal), Oracle, partial(Maker, journal), Joiner]
    return Bus(url, agents=agents, max_sessions=3, drain_timeout=0.2)  # type: ignore[arg-type]
