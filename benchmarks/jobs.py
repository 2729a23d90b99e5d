"""The messages and agents that the parts share. Worker processes import the buses at the end."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler
from postbus.agents.coordinator import Coordinator, Joined

DEFAULT, TUNED = 100, 500  # concurrency
PARTS = 5  # of a whole task

Agents = list[Callable[[], Agent[Any]]]


class Work(Message):
    """About 200 bytes of JSON."""

    id: int
    body: str = "x" * 160
    hops: int = 0
    steps: int = 0
    sleep: float = 0


class Count(BaseModel):
    seen: int = 0


async def no_op() -> int:
    return 1


async def perform(message: Work, ctx: Context) -> None:
    if message.sleep:
        await asyncio.sleep(message.sleep)
    for number in range(message.steps):
        await ctx.step(f"step{number}", no_op)
    if message.hops:
        ctx.send(message.model_copy(update={"hops": message.hops - 1}), to=ctx.agent)


class Plain(Agent):
    def __init__(self, note: Callable[[], None] = lambda: None) -> None:
        self.note = note

    @handler
    async def on_work(self, message: Work, ctx: Context) -> None:
        self.note()
        await perform(message, ctx)


class Keyed(Agent[Count]):
    def __init__(self, note: Callable[[], None] = lambda: None) -> None:
        self.note = note

    @handler
    async def on_work(self, message: Work, ctx: Context) -> None:
        self.note()
        self.state.seen += 1
        await perform(message, ctx)


class Job(Message):
    parts: int


class Piece(Message):
    number: int


class Part(Message):
    number: int


class Solver(Agent):
    @handler
    async def on_piece(self, message: Piece, ctx: Context) -> None:
        ctx.publish(Part(number=message.number))


class Tally(BaseModel):
    missing: int = 0
    total: int = 0


class Counter(Agent[Tally], per="task"):
    @handler
    async def on_job(self, message: Job, ctx: Context) -> None:
        self.state.missing = message.parts
        for number in range(message.parts):
            ctx.publish(Piece(number=number))

    @handler
    async def on_part(self, message: Part, ctx: Context) -> None:
        self.state.missing -= 1
        self.state.total += message.number
        if not self.state.missing:
            ctx.complete(self.state.total)


class Joiner(Coordinator[Part]):
    @handler
    async def on_job(self, message: Job, ctx: Context) -> None:
        await self.expect(ctx, message.parts)
        for number in range(message.parts):
            ctx.publish(Piece(number=number))

    async def joined(self, result: Joined[Part], ctx: Context) -> None:
        ctx.complete(sum(part.number for part in result.parts))


class Child(Agent):
    @handler
    async def on_piece(self, message: Piece, ctx: Context) -> int:
        return message.number


class HungChild(Agent, name="Child"):
    @handler
    async def on_piece(self, message: Piece, ctx: Context) -> None:
        await ctx.wait_for("never")


class Parent(Agent):
    @handler
    async def on_job(self, message: Job, ctx: Context) -> None:
        children = [ctx.start(Piece(number=number), to="Child") for number in range(message.parts)]
        ctx.complete(sum((await ctx.join(children, returns=int)).results.values()))


def result_of(parts: int) -> int:
    return sum(range(parts))


async def publish_all(bus: Bus, messages: Iterable[Work], *, topic: str | None = None, batch: int = 1000) -> None:
    """Publishes each message with a key of its own."""
    listed = list(messages)
    for first in range(0, len(listed), batch):
        await bus.publish_many(listed[first : first + batch], topic=topic, key=lambda work: str(work.id))


JOINS: dict[str, Agents] = {"counted": [Counter, Solver], "coordinated": [Joiner, Solver]}

plain = Bus(agents=[Plain])
counted = Bus(agents=JOINS["counted"])
coordinated = Bus(agents=JOINS["coordinated"])
joined = Bus(agents=[Parent, Child])
hung = Bus(agents=[Parent, HungChild])
