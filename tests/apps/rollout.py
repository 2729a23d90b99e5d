"""Two versions of a user's code, for one version of Postbus. The later one has a field, a step and an agent more."""

import os

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler

IS_LATER = os.environ.get("APP_VERSION") == "2"


class Tick(Message):
    n: int
    if IS_LATER:
        region: str = "home"


class Order(Message):
    pass


class Audit(Message):
    pass


class Seen(BaseModel):
    ticks: list[int] = []


class Tally(Agent[Seen]):
    @handler
    async def on_tick(self, message: Tick, ctx: Context) -> None:
        self.state.ticks.append(await ctx.step("read", lambda: message.n))


class Clerk(Agent):
    @handler
    async def on_order(self, message: Order, ctx: Context) -> None:
        began = await ctx.step("begin", os.getpid)
        await ctx.wait_for("go")
        ctx.complete([began, await ctx.step("end", os.getpid) if IS_LATER else os.getpid()])


class Auditor(Agent):
    @handler
    async def on_audit(self, message: Audit, ctx: Context) -> None:
        ctx.complete(os.getpid())


bus = Bus(agents=[Tally, Clerk, *([Auditor] if IS_LATER else [])])
