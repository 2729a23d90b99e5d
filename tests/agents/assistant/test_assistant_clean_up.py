"""A tool cleans up when its task is cancelled, and the model is not called again."""

import asyncio

import pytest

from postbus import Bus
from postbus.agents.assistant import current_context, durably
from tests.support import running, until
from tests.support.agent_runs import agent_on
from tests.support.jobs import Go, job, until_suspended
from tests.support.models import Script, call


@pytest.mark.parametrize("is_suspended", [True, False])
async def test_the_finally_of_a_tool_and_then_that_of_the_handler_run_their_steps(dsn, sql, is_suspended):
    did = []

    async def experiment() -> str:
        ctx = current_context()
        await ctx.step("rent", lambda: did.append("rent"))
        try:
            if not is_suspended:
                did.append("working")
                await asyncio.Event().wait()
            return await ctx.wait_for("finished")
        finally:
            await ctx.step("back", lambda: did.append("back"))

    agent = agent_on(Script(call("experiment"), "done").model, experiment)

    async def work(ctx):
        try:
            with durably(ctx, name="a"):
                await agent.run("go")
        finally:
            await ctx.step("lock", lambda: did.append("lock"))

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        task = await bus.start(Go())
        await (until_suspended(sql) if is_suspended else until(lambda: "working" in did))
        stored = await sql.count("steps WHERE kind = 'step'")
        await task.cancel()
        await sql.until_count("withdrawn", 1)
    assert [each for each in did if each != "working"] == ["rent", "back", "lock"]
    assert (await sql.count("steps WHERE kind = 'step'"), await sql.count("failures")) == (stored + 2, 0)
