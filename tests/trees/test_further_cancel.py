"""A further cancel stops what a task's end set going, but never its TaskCancelled or an undo."""

import pytest

from postbus import Agent, Bus, Context, TaskCancelled, handler
from tests.support.jobs import Go, job
from tests.support.trees import Part, Undo, child, forever, start_parts, witness


class Mourner(Agent):
    @handler
    async def on_cancelled(self, message: TaskCancelled, ctx: Context) -> None:
        ctx.send(Part(), to="Child")


async def reserve(ctx):
    await ctx.step("reserve", lambda: None, undo=Undo(what="reserve"))
    await forever(ctx)


async def cancel(bus, task):
    await task.cancel()
    await bus.run_until_idle()


@pytest.mark.parametrize("pause", ["by hand", "for a loop"])
async def test_what_task_cancelled_set_going_is_stopped_once_the_task_is_paused(dsn, sql, pause):
    seen, cleaned = [], []

    async def part(ctx, n):
        try:
            await forever(ctx)
        finally:
            await ctx.step("clean", cleaned.append, n)

    async with Bus(dsn, agents=[job(reserve), Mourner, child(part), witness(seen)]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        await cancel(bus, task)
        await cancel(bus, task)
        assert await sql.column("SELECT type FROM postbus.pending") == ["Part"]
        if pause == "by hand":
            await task.pause()
        else:
            assert await sql.value("SELECT postbus._pause_loop('t', '{Part}', 1, 'a loop')")
        await cancel(bus, task)
    assert (await sql.count("pending"), cleaned) == (0, [0])
    assert sorted(seen, key=str) == [("TaskCancelled", "t"), "reserve"]
    assert await sql.count("messages WHERE type = 'TaskCancelled'") == 1
    assert await sql.rows("SELECT ending, paused_at FROM postbus._tasks") == [(None, None)]


async def test_so_is_what_commits_with_a_failure(dsn, sql):
    async def lead(ctx):
        await ctx.step("reserve", lambda: None, undo=Undo(what="reserve"))
        ctx.send(Part(), to="Child")
        ctx.fail("no")

    async with Bus(dsn, agents=[job(lead), child(forever), witness([])]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.pause()
        await cancel(bus, task)
    assert await sql.count("pending") == 0


async def test_so_is_what_the_end_of_a_child_set_going(dsn, sql):
    async def lead(ctx):
        await ctx.join(start_parts(ctx, 1))

    async with Bus(dsn, agents=[job(lead), Mourner, child(forever)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await cancel(bus, task)
        assert await sql.count("pending") == 2
        await task.pause()
        await cancel(bus, task)
    assert await sql.count("pending") == 0


@pytest.mark.parametrize("slow", [Undo, TaskCancelled])
async def test_an_undo_and_task_cancelled_outlast_a_pause_and_a_further_cancel(dsn, sql, slow):
    done = []

    class Desk(Agent):
        @handler
        async def on_end(self, message: Undo | TaskCancelled, ctx: Context) -> None:
            if isinstance(message, slow):
                await ctx.sleep(60)
                done.append(type(message))

    async with Bus(dsn, agents=[job(reserve), Desk]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await cancel(bus, task)
        await task.pause()
        await cancel(bus, task)
        await task.resume()
        await sql.skip(60)
        await bus.run_until_idle()
    assert done == [slow]
