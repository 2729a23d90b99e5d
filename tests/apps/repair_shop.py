"""Agents that fail, hang or wait on demand. Files in TEST_FOLDER are their switches and their record."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from postbus import Agent, Bus, Message, Reject, Retry, handler


class Bench:
    @property
    def folder(self):
        return Path(os.environ["TEST_FOLDER"])

    def set(self, *switches):
        for switch in switches:
            (self.folder / switch).touch()

    def clear(self, *switches):
        for switch in switches:
            (self.folder / switch).unlink()

    def is_set(self, switch):
        return (self.folder / switch).exists()

    def calls(self):
        return (self.folder / "calls").read_text().split() if self.is_set("calls") else []

    async def work(self, name):
        """Records the call, then hangs or fails if a switch says so. Returns how often it has been called."""
        with (self.folder / "calls").open("a") as calls:
            print(name, file=calls)
        while self.is_set(f"hang-{name}"):
            await asyncio.sleep(0.01)
        if self.is_set(f"break-{name}"):
            raise Reject(f"{name} is 100% broken")
        return self.calls().count(name)


bench = Bench()


class Job(Message):
    parts: list[str]


class Part(Message):
    name: str


class Made(Message):
    name: str


class Essay(Message):
    pass


class Invoice(Message):
    pass


class Question(Message):
    number: int | str


class Square(Message):
    number: int | str


class Approval(Message):
    timeout: float | None = None


class Progress(BaseModel):
    missing: list[str] = []


class Coordinator(Agent[Progress], per="task"):
    @handler
    async def on_job(self, message: Job, ctx):
        self.state.missing = list(message.parts)
        for name in message.parts:
            ctx.publish(Part(name=name))

    @handler
    async def on_made(self, message: Made, ctx):
        self.state.missing.remove(message.name)
        if not self.state.missing:
            ctx.complete("assembled")


class Maker(Agent):
    @handler
    async def on_part(self, message: Part, ctx):
        await bench.work(message.name)
        ctx.publish(Made(name=message.name))


class Writer(Agent):
    @handler
    async def on_essay(self, message: Essay, ctx):
        results = [await ctx.step(name, bench.work, name) for name in ("outline", "draft", "polish")]
        if bench.is_set("strict") and results[1] == 1:
            raise Reject("the first draft is no good")
        ctx.complete(results)


class Cashier(Agent):
    @handler
    async def on_invoice(self, message: Invoice, ctx):
        await ctx.step("quote", bench.work, "quote")
        ctx.complete(await ctx.step("pay", bench.work, "pay", once=True))


class Asker(Agent):
    @handler(retry=Retry(attempts=1))
    async def on_question(self, message: Question, ctx):
        number = int(message.number) if bench.is_set("convert") else message.number
        ctx.complete(await ctx.ask(Square(number=number), to="Squarer", timeout=60))


class Squarer(Agent):
    @handler(retry=Retry(attempts=1))
    async def on_square(self, message: Square, ctx) -> int:
        await bench.work("square")
        return message.number**2


class Approver(Agent):
    @handler(retry=Retry(attempts=1))
    async def on_approval(self, message: Approval, ctx):
        await ctx.step("prepare", bench.work, "prepare")
        ctx.complete(await ctx.wait_for("verdict", timeout=message.timeout))


AGENTS = [Coordinator, Maker, Writer, Cashier, Asker, Squarer, Approver]
bus = Bus(agents=AGENTS)
