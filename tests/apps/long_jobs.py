"""Agents that stop at gates, so that a test can kill, cancel or pause them at a known point."""

import asyncio
import os

from pydantic import BaseModel

from postbus import Agent, AskFailed, Bus, Context, Message, Rate, Schedule, TaskTimedOut, handler
from tests.support.jobs import Go, Note, Trace


async def gated(name):
    trace = Trace()
    trace.add(f"begin {name}")
    try:
        await trace.at(name)
    except asyncio.CancelledError:
        trace.add(f"cancelled {name}")
        raise
    trace.add(f"end {name}")
    return name


class Gatherer(Agent):
    @handler(topic="gather")
    async def on_go(self, message: Go, ctx: Context):
        async def call(name):
            Trace().add(f"key {name} {ctx.idempotency_key(name)}")
            return await gated(name)

        results = await asyncio.gather(*(ctx.step(name, call, name) for name in "abc"))
        ctx.complete({"results": results, "attempt": ctx.attempt})


class Payer(Agent):
    @handler(topic="pay")
    async def on_go(self, message: Go, ctx: Context):
        def check(name):
            return "found" if Trace().lines(f"begin {name}") else None

        ctx.complete(await ctx.step("pay", gated, ctx.task_id, once=True, check=check if message.n else None))


class Callee(Agent):
    @handler
    async def on_note(self, message: Note, ctx: Context) -> str:
        return await gated(message.text)


class Caller(Agent):
    @handler(topic="call")
    async def on_go(self, message: Go, ctx: Context):
        replies = await asyncio.gather(*(ctx.ask(Note(text=text), to=Callee) for text in ("first", "second")))
        await gated("caller")
        ctx.complete(replies)


class Count(BaseModel):
    count: int = 0


class Cross(Message):
    other: str


class Crossing(Agent[Count]):
    @handler
    async def on_cross(self, message: Cross, ctx: Context):
        await ctx.step("meet", gated, "cross")
        try:
            ctx.complete(await ctx.ask(Note(text="hello"), to=message.other, key="k"))
        except AskFailed as error:
            ctx.complete(str(error))

    @handler(topic="unused")
    async def on_note(self, message: Note, ctx: Context) -> str:
        return "answered"


class Left(Crossing):
    pass


class Right(Crossing):
    pass


class Approver(Agent):
    @handler(topic="approve")
    async def on_go(self, message: Go, ctx: Context):
        seen = []
        for _ in range(3):
            try:
                seen.append(await ctx.wait_for("vote", timeout=0.05))
            except TimeoutError:
                seen.append("timed out")
        await ctx.step("think", gated, "think")
        await ctx.sleep(3600)
        ctx.complete([*seen, await ctx.wait_for("vote")])


class Pipeline(Agent[Count]):
    @handler(topic="pipeline")
    async def on_go(self, message: Go, ctx: Context):
        async def call(name):
            await gated(name)
            ctx.spend(tokens=100)

        self.state.count += 1
        await ctx.step("one", call, f"{ctx.task_id}-one")
        await ctx.step("two", call, f"{ctx.task_id}-two")
        ctx.publish(Note(text=ctx.task_id), topic="finished")
        ctx.complete(self.state.count)

    @handler
    async def on_timeout(self, message: TaskTimedOut, ctx: Context):
        Trace().add(f"timed out {message.task_id}")


class Narrow(Agent, concurrency=3):
    @handler(topic="narrow")
    async def on_go(self, message: Go, ctx: Context):
        Trace().add(f"narrow {os.getpid()}")
        await Trace().at("narrow")


class Metered(Agent, rate=Rate(5, per=3600)):
    @handler(topic="metered")
    async def on_go(self, message: Go, ctx: Context):
        Trace().add(f"metered {message.n}")


class Witness(Agent):
    """Its answer shows that a worker has looked for work since the request was sent."""

    @handler(topic="witness")
    async def on_go(self, message: Go, ctx: Context) -> int:
        return os.getpid()


AGENTS = [Gatherer, Payer, Callee, Caller, Left, Right, Approver, Pipeline, Narrow, Metered, Witness]
bus = Bus(agents=AGENTS)
scheduled = Bus(schedules=[Schedule("second", "* * * * * *", lambda tick: Go(n=int(tick.timestamp())))])
