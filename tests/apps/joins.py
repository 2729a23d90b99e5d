"""A router, two makers of parts and a coordinator, for worker processes."""

import os
from pathlib import Path

from postbus import Agent, Bus, Intervention, Message, Reject, handler
from postbus.agents.coordinator import Coordinator
from postbus.agents.router import Router
from tests.support import until
from tests.support.kills import note


class Job(Message, name="joins.Job"):
    kinds: list[str]


class Order(Message, name="joins.Order"):
    kind: str


class Piece(Message, name="joins.Piece"):
    kind: str


class Sorter(Router[Order], topic="orders"):
    def route(self, message, ctx):
        return "bad" if message.kind == "bad" else "good"


class Maker(Agent):
    @handler(topic="orders.good")
    async def make(self, message: Order, ctx):
        ctx.publish(Piece(kind=message.kind))

    @handler(topic="orders.bad")
    async def spoil(self, message: Order, ctx):
        raise Reject("spoilt")


class Loud(Intervention):
    async def on_publish(self, message, envelope):
        return Piece(kind=message.kind.upper()) if isinstance(message, Piece) else message


class Narrator(Agent):
    @handler(topic="speak")
    async def speak(self, message: Order, ctx):
        ctx.stream(f"I am {os.getpid()}")
        await until(lambda: (Path(os.environ["TEST_FOLDER"]) / "go").exists())
        ctx.complete()


class Assembler(Coordinator[Piece]):
    @handler
    async def on_job(self, message: Job, ctx):
        await self.expect(ctx, len(message.kinds), on_failure="skip", timeout=600)
        for kind in message.kinds:
            ctx.publish(Order(kind=kind), topic="orders")

    async def joined(self, result, ctx):
        await ctx.step("assemble", note, "assembled")
        ctx.complete([sorted(part.kind for part in result.parts), [failure.error for failure in result.failures]])


bus = Bus(agents=[Sorter, Maker, Narrator, Assembler], interventions=[Loud()])
