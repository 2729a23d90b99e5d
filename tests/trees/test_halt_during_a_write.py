"""A step whose result is being stored when the halt comes hands it to the handler, however long the step took."""

import asyncio
from functools import partial

from postbus import Bus
from tests.support import running, until
from tests.support.jobs import Go, job


async def test_what_a_long_step_rented_is_given_back(dsn, sql):
    is_storing, given_back = asyncio.Event(), []

    async def send_after_the_halt(journal, send, write):
        if write.name == "rent":
            journal._progress_at -= 60  # as if the step, or an outage after it, had taken a minute
            is_storing.set()
            await until(lambda: journal.halt and journal.halt.is_due)
        return await send(write)

    async def rent():
        return "machine"

    async def give_back(machine):
        given_back.append(machine)

    async def body(ctx):
        journal = ctx._run.journal
        journal.send = partial(send_after_the_halt, journal, journal.send)
        machine = await ctx.step("rent", rent)
        try:
            await ctx.wait_for("finished")
        finally:
            await ctx.step("give back", give_back, machine)

    async with running(Bus(dsn, agents=[job(body)])) as bus:
        task = await bus.start(Go())
        await is_storing.wait()
        await task.cancel()
        await sql.until_count("pending", 0)
    assert given_back == ["machine"]
