"""A job for two releases of Postbus to share. Run as a module, it is the command line of the later one."""

import os

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler


class Tick(Message):
    n: int


class Order(Message):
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
        ctx.complete([began, os.getpid()])


bus = Bus(agents=[Tally, Clerk])

if __name__ == "__main__":
    from postbus import migrations
    from postbus._db import schema
    from postbus._tools.cli import main

    migrations.__file__ = os.path.join(os.environ["TEST_FOLDER"], "migrations", "__init__.py")
    schema.REQUIRED = "9000"
    main()
