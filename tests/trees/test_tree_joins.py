"""ctx.result and ctx.join, and tasks that are started for one agent."""

import asyncio

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, InvalidInput, Reject, TaskFailed, handler
from postbus.recovery.replay.deliveries import replay
from tests.support import running
from tests.support.jobs import Go, job
from tests.support.trees import Part, child, forever, start_parts, statuses


async def double(ctx, n):
    return n * 2


async def dead_error(bus, sql):
    await bus.run_until_idle()
    (error,) = await sql.column("SELECT error FROM postbus.dead_letters")
    return error


async def test_a_task_for_one_agent_completes_with_its_return_value_unless_it_ended_otherwise(dsn):
    async def work(ctx, n):
        if n == 1:
            ctx.fail("no")
        if n == 2:
            ctx.complete("explicit")
        return {"n": n} if n else None

    agent = child(work)
    async with Bus(dsn, agents=[agent]) as bus:
        tasks = [await bus.start(Part(n=n), to=agent) for n in range(4)]
        await bus.run_until_idle()
        assert [await tasks[n].result(0) for n in (0, 2, 3)] == [None, "explicit", {"n": 3}]
        with pytest.raises(TaskFailed, match="no"):
            await tasks[1].result(0)
        with pytest.raises(InvalidInput, match="not both"):
            await bus.start(Part(), to=agent, topic="t")


async def test_a_task_for_one_agent_completes_after_its_payload_was_corrected(dsn):
    async def work(ctx, n):
        if n < 0:
            raise Reject("negative")
        return n

    async with Bus(dsn, agents=[child(work)]) as bus:
        task = await bus.start(Part(n=-1), to="Child", task_id="t")
        await bus.run_until_idle()
        await replay((await bus._ready()).db, message_id="postbus.start:t", payload='{"n": 4}')
        await bus.run_until_idle()
        assert await task.result(0) == 4


async def test_a_task_for_an_agent_that_nobody_declares_fails_and_names_a_near_one(dsn, sql):
    async with Bus(dsn, agents=[child(double)]) as bus:
        task = await bus.start(Part(), to="Chlid")
        await bus.run_until_idle()
        await sql.skip(11)
        await bus.run_until_idle()
        with pytest.raises(TaskFailed, match="Child"):
            await task.result(0)


async def test_a_join_gives_results_and_failures_by_id_and_wakes_its_handler_once(dsn, sql):
    runs = []

    async def part(ctx, n):
        await ctx.wait_for("go")
        if n == 1:
            ctx.fail("no good")
        if n == 2:
            raise Reject("broken")
        return n

    async def lead(ctx):
        runs.append(1)
        joined = await ctx.join(start_parts(ctx, 5), returns=int)
        ctx.complete([joined.results, {id: str(error) for id, error in joined.failures.items()}, joined.pending])

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="p")
        await bus.run_until_idle()
        await bus.task("c3").cancel()
        for n in (4, 2, 1, 0):
            assert await task.status() == "waiting"
            await bus.task(f"c{n}").signal("go")
            await bus.run_until_idle()
        results, failures, pending = await task.result(0)
    assert list(results.items()) == [("c0", 0), ("c4", 4)]
    assert failures == {
        "c1": "Task 'c1' failed: no good",
        "c2": "Task 'c2' failed: Child: Reject: broken",
        "c3": "Task 'c3' was cancelled",
    }
    assert (pending, len(runs)) == ([], 2)
    assert await sql.count("tasks WHERE parent_id = 'p'") == 5
    assert await sql.count("_awaited") == 0


@pytest.mark.parametrize("limit", [{"at_least": 2}, {"timeout": 600}])
async def test_a_join_takes_what_has_come_and_the_rest_can_be_cancelled(dsn, sql, limit):
    async def part(ctx, n):
        return n if n < 2 else await forever(ctx)

    async def lead(ctx):
        joined = await ctx.join(start_parts(ctx, 4), **limit)
        stopped = [await ctx.cancel(task_id) for task_id in ("c0", *joined.pending)]
        await ctx.sleep(60)
        ctx.complete([joined.results, joined.pending, stopped])

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="p")
        for round in (1, 2, 3):
            await bus.run_until_idle()
            await sql.skip(600 * round)
        assert await task.result(0) == [{"c0": 0, "c1": 1}, ["c2", "c3"], [False, True, True]]
    assert await sql.count("audit WHERE action = 'cancelled'") == 2
    assert await sql.count("pending") == 0


async def test_results_under_gather_each_find_their_task(dsn):
    async def lead(ctx):
        async def one(n):
            return await ctx.result(ctx.start(Part(n=n), to="Child"))

        first = await asyncio.gather(*map(one, range(5)))
        second = await asyncio.gather(*[ctx.result(task_id) for task_id in start_parts(ctx, 3)])
        ctx.complete([first, second])

    async with running(Bus(dsn, agents=[job(lead), child(double)])) as bus:
        assert await (await bus.start(Go())).result(30) == [[0, 2, 4, 6, 8], [0, 2, 4]]


async def test_result_raises_for_a_failure_and_a_time_out_and_neither_is_retried(dsn, sql):
    async def part(ctx, n):
        return ctx.fail("no") if n == 0 else await forever(ctx)

    async def lead(ctx):
        failing, hanging = start_parts(ctx, 2)
        with pytest.raises(TimeoutError, match="c1"):
            await ctx.result(hanging, timeout=0)
        await ctx.result(failing)

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        await bus.start(Go())
        assert await dead_error(bus, sql) == "TaskFailed: Task 'c0' failed: no"
    assert await sql.count("failures") == 1


@pytest.mark.parametrize(
    ("target", "words"), [("c0", "cannot wait for itself"), ("p", "its ancestor 'p'"), ("x", "no task 'x'")]
)
async def test_a_wait_that_could_never_end_is_refused(dsn, sql, target, words):
    async def lead(ctx):
        start_parts(ctx, 1)

    async with Bus(dsn, agents=[job(lead), child(lambda ctx, n: ctx.result(target))]) as bus:
        await bus.start(Go(), task_id="p")
        assert words in await dead_error(bus, sql)


async def test_siblings_that_wait_for_each_other_are_refused(dsn, sql):
    async def lead(ctx):
        start_parts(ctx, 2)

    async def part(ctx, n):
        await ctx.join([f"c{1 - n}"])

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        await bus.start(Go())
        assert "Wait cycle" in await dead_error(bus, sql)


class Nothing(BaseModel):
    pass


async def test_a_child_that_needs_the_mailbox_of_its_waiting_parent_is_refused(dsn, sql):
    class Lead(Agent[Nothing], per="key"):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            await ctx.result(ctx.start(Part(), to="Lead"))

        @handler
        async def on_part(self, message: Part, ctx: Context) -> None: ...

    async with Bus(dsn, agents=[Lead]) as bus:
        await bus.start(Go())
        assert "another key=" in await dead_error(bus, sql)


async def test_a_child_that_asks_its_waiting_parent_is_refused(dsn, sql):
    class Lead(Agent[Nothing], per="key"):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            await ctx.join(start_parts(ctx, 1)) if ctx.task_id == "p" else None

    async def part(ctx, n):
        await ctx.wait_for("go")
        await ctx.ask(Go(), to=Lead)

    async with Bus(dsn, agents=[Lead, child(part)]) as bus:
        await bus.start(Go(), task_id="p")
        await bus.run_until_idle()
        await bus.task("c0").signal("go")
        assert "Wait cycle" in await dead_error(bus, sql)


async def test_a_child_that_is_replayed_before_the_join_ends_is_waited_for_again(dsn, sql):
    broken = {0}

    async def part(ctx, n):
        if n in broken:
            raise Reject("broken")
        await ctx.wait_for("go")
        return n

    async def lead(ctx):
        ctx.complete((await ctx.join(start_parts(ctx, 2))).results)

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="p")
        await bus.run_until_idle()
        broken.clear()
        await bus.task("c0").replay()
        for task_id in ("c1", "c0"):
            assert (await statuses(sql))["p"] != "completed"
            await bus.task(task_id).signal("go")
            await bus.run_until_idle()
        assert await task.result(0) == {"c0": 0, "c1": 1}


async def test_a_loop_of_joins_loses_no_time_in_a_pause_and_ends_when_none_is_left(dsn, sql):
    async def lead(ctx):
        results, pending, time_left = {}, start_parts(ctx, 3), 600
        while pending and time_left:
            joined = await ctx.join(pending, at_least=1, timeout=time_left)
            results, pending, time_left = results | joined.results, joined.pending, joined.time_left
        ctx.complete([results, pending])

    async with Bus(dsn, agents=[job(lead), child(lambda ctx, n: ctx.wait_for("go"))]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.pause()
        await sql.skip(5000)
        await task.resume()
        for n, lead_time in ((0, 5200), (1, 5400)):
            await sql.skip(lead_time)
            await bus.task(f"c{n}").signal("go", n)
            await bus.run_until_idle()
        assert await task.status() == "waiting"
        await sql.skip(5600)
        await bus.run_until_idle()
        assert await task.result(0) == [{"c0": 0, "c1": 1}, ["c2"]]


async def test_a_loop_that_joins_the_whole_list_again_is_refused(dsn, sql):
    async def part(ctx, n):
        return await forever(ctx) if n else 0

    async def lead(ctx):
        children = start_parts(ctx, 2)
        while (await ctx.join(children, at_least=1)).pending:
            pass

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        await bus.start(Go())
        assert "join what is `pending`" in await dead_error(bus, sql)
