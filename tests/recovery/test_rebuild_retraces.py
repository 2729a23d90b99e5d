"""A rebuild retraces each handled message as a worker would, or is refused."""

import asyncio
from itertools import count

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Retry, handler
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus.recovery.rebuild.instances import rebuild
from tests.support.jobs import Go


class Log(BaseModel):
    lines: list[str] = []


def keeper(code):
    class Keeper(Agent[Log], per="task"):
        @handler
        async def on_go(self, message: Go, ctx: Context):
            self.state.lines = [str(each) for each in await code(ctx)]

    return Keeper


async def handle(dsn, code, *signals):
    async with Bus(dsn, agents=[keeper(code)], version="one") as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        for name in signals:
            await task.signal(name, name)
            await bus.run_until_idle()
        return (await bus.export_state("Keeper"))["t"]["lines"]


async def rebuilt(dsn, code, version="one"):
    agents = Bus(agents=[keeper(code)])._declared
    async with Database(Dsn.resolve(dsn)) as db:
        (result,) = [each async for each in rebuild(db, agents, agents["Keeper"], "t", version=version, check=True)]
    return result


async def test_races_errors_values_and_waits_in_steps_come_out_the_same(dsn):
    calls = count()

    async def down() -> None:
        raise ConnectionError(f"call {next(calls)}")

    async def code(ctx):
        async def approve() -> str:
            return f"{await ctx.wait_for('approval')} at {ctx.now()}"

        lines = [ctx.now(), ctx.uuid(), ctx.random.random()]
        rivals = [asyncio.create_task(ctx.wait_for(name)) for name in ("first", "second", "never")]
        for arrival in asyncio.as_completed(rivals):
            lines.append(await arrival)
            if len(lines) == 5:
                break
        rivals[-1].cancel()
        lines.append(await ctx.step("approve", approve))
        try:  # nothing durable follows, and the error is stored all the same
            await ctx.step("down", down, retry=Retry(attempts=2, delay=0.001))
        except ConnectionError as error:
            lines.append(error)
        return [*lines, ctx.now()]

    lines = await handle(dsn, code, "second", "first", "approval")
    assert (lines[3:5], lines[6]) == (["second", "first"], "call 1")

    for version in ("one", "two"):
        result = await rebuilt(dsn, code, version)
        assert (result.refusal, result.derived) == (None, result.stored)
    assert next(calls) == 2


async def test_a_handler_that_strays_is_refused(dsn):
    def code(name, argument):
        async def run(ctx):
            return [await ctx.step(name, str, argument)] if name else []

        return run

    await handle(dsn, code("a", 1))

    for strayed, version, said in (
        (code("a", 2), "one", "came to it with other arguments)"),
        (code(None, 1), "one", "left it out and ended)"),
        (code("b", 1), "two", "the same under a new name)"),
    ):
        refusal = (await rebuilt(dsn, strayed, version)).refusal
        assert "it strays from its stored steps (" in refusal
        assert said in refusal
        assert "--keep-steps" not in refusal


async def test_a_timer_that_ran_out_before_a_result_does_so_again(dsn):
    async def code(ctx):
        released = asyncio.Event()
        step = asyncio.create_task(ctx.step("slow", released.wait))
        done, _ = await asyncio.wait([step], timeout=0.01)
        released.set()
        return [len(done), await step]

    assert await handle(dsn, code) == ["0", "True"]
    result = await rebuilt(dsn, code)
    assert (result.refusal, result.derived) == (None, result.stored)
