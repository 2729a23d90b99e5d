"""A branch that is slow outside steps keeps its place in the order."""

import asyncio

from postbus import Bus
from tests.support.jobs import Go, job


async def test_a_branch_that_works_for_longer_than_the_gates_patience_still_comes_first(dsn, monkeypatch):
    monkeypatch.setattr("postbus._engine.retrace.gate.PATIENCE", 0.05)

    async def work(ctx):
        order, first_is_done = [], asyncio.Event()

        async def slow():
            await asyncio.sleep(0.4 * (ctx.attempt - 1))
            order.append(await ctx.step("slow", lambda: "slow"))
            first_is_done.set()

        async def quick():
            if ctx.attempt == 1:
                await first_is_done.wait()
            order.append(await ctx.step("quick", lambda: "quick"))

        await asyncio.gather(slow(), quick())
        if ctx.attempt == 1:
            raise RuntimeError("again")
        ctx.complete(order)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert await task.result(0) == ["slow", "quick"]
