"""A job that cleans up in `finally`, in two branches, and has a step to undo."""

import asyncio

from postbus import Agent, Bus, Context, handler
from tests.support.jobs import Go
from tests.support.kills import note
from tests.support.trees import Undo


async def call(name, stamp=""):
    note(name)
    return name


async def use(ctx, machine):
    await ctx.step(f"rent {machine}", call, f"rent {machine}")
    try:
        await ctx.wait_for(machine)
        await ctx.step(f"ship {machine}", call, "ship")
    finally:
        await ctx.step(f"back {machine}", call, f"back {machine}", str(ctx.uuid()))


class Laboratory(Agent):
    @handler
    async def on_go(self, message: Go, ctx: Context):
        await ctx.step("charge", call, "charge", undo=Undo(what="charge"))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(use(ctx, "a"))
                group.create_task(use(ctx, "b"))
        finally:
            await ctx.sleep(0.01)
            await ctx.step("lock", call, "lock", str(ctx.now()))

    @handler
    async def on_undo(self, message: Undo, ctx: Context):
        await ctx.step("refund", call, f"refund {ctx.undoing.status} {ctx.undoing.result}")


bus = Bus(agents=[Laboratory], version="1")
