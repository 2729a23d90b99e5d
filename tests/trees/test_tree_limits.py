"""Budgets, deadlines, pauses, cancels and failures reach a task's descendants, and outlast its outcome."""

import pytest

from postbus import Agent, Budget, Bus, Context, PostbusError, TaskTimedOut, handler
from tests.support.jobs import Go, Note, job
from tests.support.trees import Part, child, forever, start_parts, statuses, witness


def spender(calls, steps=10):
    async def work(ctx, n=0):
        async def call():
            calls.append(ctx.task_id)
            ctx.spend(tokens=100)

        for step in range(steps):
            await ctx.step(f"call-{step}", call)

    return work


async def three_generations(ctx, n):
    if n == 0:
        ctx.start(Part(n=1), to="Child", task_id="grandchild")
        return "done"
    return await forever(ctx)


async def test_children_spend_their_ancestors_budget_also_after_the_parent_has_completed(dsn, sql):
    calls = []

    async def lead(ctx):
        start_parts(ctx, 3)
        ctx.start(Part(), to="Child", task_id="free", detached=True)
        ctx.complete()

    async with Bus(dsn, agents=[job(lead), child(spender(calls))]) as bus:
        task = await bus.start(Go(), task_id="p", budget=Budget(tokens=500))
        await bus.run_until_idle()
        paused = dict.fromkeys(("c0", "c1", "c2"), "paused")
        assert await statuses(sql) == {"p": "completed", "free": "completed", **paused}
        assert 5 <= len(calls) - 10 <= 7  # each of the others may have had a step under way
        with pytest.raises(PostbusError, match="ancestor 'p'"):
            await bus.task("c0").resume()
        assert await task.set_budget(Budget(tokens=10_000))
        await bus.run_until_idle()
    tokens = dict(await sql.rows("SELECT task_id, tokens FROM postbus.tasks WHERE status = 'completed'"))
    assert (tokens, len(calls)) == ({"p": 3000, "c0": 1000, "c1": 1000, "c2": 1000, "free": 1000}, 40)


async def test_a_budget_of_messages_counts_those_of_children(dsn, sql):
    async def part(ctx, n):
        for _ in range(3):
            ctx.publish(Note(text=""))

    async def lead(ctx):
        await ctx.join(start_parts(ctx, 2))
        ctx.complete()

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="p", budget=Budget(messages=8))
        await bus.run_until_idle()
        assert await task.status() == "paused"
        await task.set_budget(Budget(messages=9))
        await bus.run_until_idle()
        assert await task.status() == "completed"


async def test_a_childs_unpriced_model_pauses_a_tree_with_a_cost_limit_until_it_has_a_price(dsn, sql):
    async def part(ctx, n):
        await ctx.step("call", lambda: ctx.spend(model="m", input_tokens=1_000_000))
        await ctx.step("next", lambda: None)

    async def lead(ctx):
        await ctx.join(start_parts(ctx, 2))
        ctx.complete()

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="p", budget=Budget(cost=100))
        await bus.run_until_idle()
        assert await task.status() == "paused"
        await bus.set_price("m", input=2, output=0)
        await bus.run_until_idle()
    assert await sql.rows("SELECT status, cost FROM postbus.tasks WHERE task_id = 'p'") == [("completed", 4)]


@pytest.mark.parametrize(
    ("how", "own", "others", "words"),
    [
        ("cancel", "cancelled", "cancelled", "Its ancestor 'p' was cancelled."),
        ("deadline", "timed_out", "timed_out", "The deadline of its ancestor 'p' passed"),
        ("fail", "failed", "cancelled", "Its ancestor 'p' failed."),
    ],
)
async def test_an_ending_reaches_descendants_through_a_child_that_has_completed(dsn, sql, how, own, others, words):
    seen = []

    async def lead(ctx):
        start_parts(ctx, 2)
        ctx.start(Part(n=1), to="Child", task_id="free", detached=True)
        await ctx.flush()
        await ctx.wait_for("fail")
        ctx.fail("no")

    async with Bus(dsn, agents=[job(lead), child(three_generations), witness(seen)]) as bus:
        task = await bus.start(Go(), task_id="p", deadline=600)
        await bus.run_until_idle()
        await {"cancel": task.cancel, "deadline": lambda: sql.skip(600), "fail": lambda: task.signal("fail")}[how]()
        await bus.run_until_idle()
    assert await statuses(sql) == {"p": own, "c0": "completed", "c1": others, "grandchild": others, "free": "waiting"}
    assert await sql.column("SELECT task_id FROM postbus.pending") == ["free"]
    assert words in (await sql.column("SELECT error FROM postbus.tasks WHERE task_id = 'grandchild'"))[0]
    event = "TaskTimedOut" if how == "deadline" else "TaskCancelled"
    assert sorted(seen) == [(event, task_id) for task_id in ("c1", "grandchild", "p")[: 2 if how == "fail" else 3]]
    assert await sql.count("_tasks WHERE ending IS NOT NULL") == 0


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_what_is_outstanding_of_a_completed_task_can_still_be_stopped(dsn, sql, how):
    async def lead(ctx):
        start_parts(ctx, 1)
        ctx.send(Part(), to="Child")
        ctx.complete("early")

    async with Bus(dsn, agents=[job(lead), child(forever)]) as bus:
        task = await bus.start(Go(), task_id="p", deadline=600)
        await bus.run_until_idle()
        assert await task.pause()
        assert await sql.column("SELECT status FROM postbus.pending") == ["paused", "paused"]
        assert await task.cancel() if how == "cancel" else await sql.skip(600) is None
        await bus.run_until_idle()
        assert (await task.result(0), await sql.count("pending")) == ("early", 0)
        assert not await task.cancel()
        assert not await task.pause()


async def test_a_deadline_that_passes_after_all_is_done_bars_no_later_message(dsn, sql):
    async def lead(ctx):
        ctx.complete()

    async with Bus(dsn, agents=[job(lead)]) as bus:
        await bus.start(Go(), task_id="p", deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
        await bus.publish(Go(), task_id="p")
        await bus.run_until_idle()
    assert await sql.count("handled") == 2


async def test_a_child_that_is_started_as_its_parent_fails_never_runs_but_one_started_after_does(dsn, sql):
    ran = []

    async def lead(ctx):
        start_parts(ctx, 1)
        ctx.fail("no")
        ctx.start(Part(n=7), to="Child", task_id="escalation")

    async def part(ctx, n):
        ran.append(n)

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        await bus.start(Go(), task_id="p")
        await bus.run_until_idle()
    assert (await statuses(sql), ran) == ({"p": "failed", "c0": "cancelled", "escalation": "completed"}, [7])


async def test_what_a_time_out_sets_going_runs_until_it_is_cancelled(dsn, sql):
    class Watchdog(Agent):
        @handler
        async def on_timeout(self, message: TaskTimedOut, ctx: Context) -> None:
            start_parts(ctx, 1)
            await ctx.flush()
            await forever(ctx)

    async with Bus(dsn, agents=[job(spender([])), child(forever), Watchdog]) as bus:
        task = await bus.start(Go(), task_id="p", deadline=600, budget=Budget(tokens=100))
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
        assert await sql.column("SELECT agent FROM postbus.pending ORDER BY 1") == ["Child", "Watchdog"]
        assert await task.cancel()
        await bus.run_until_idle()
    assert await sql.column("SELECT agent FROM postbus.pending") == ["Child"]


async def test_a_parent_with_open_children_is_not_stalled_until_they_end(dsn, sql):
    async def lead(ctx):
        start_parts(ctx, 1)

    async with Bus(dsn, agents=[job(lead), child(lambda ctx, n: ctx.wait_for("go"))]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert (await task.status(), await sql.count("messages WHERE type = 'TaskStalled'")) == ("waiting", 0)
        assert await sql.column("SELECT status FROM postbus._open_task_statuses") == ["waiting", "waiting"]
        await bus.task("c0").signal("go")
        await bus.run_until_idle()
        assert (await task.status(), await sql.count("messages WHERE type = 'TaskStalled'")) == ("stalled", 1)


@pytest.mark.parametrize("wait", ["ask", "result", "join"])
async def test_a_time_out_stands_still_in_overlapping_pauses(dsn, sql, wait):
    async def part(ctx, n):
        if n:
            return await forever(ctx)
        try:
            if wait == "ask":
                await ctx.ask(Part(n=1), to="Child", timeout=100)
            elif wait == "result":
                await ctx.result(ctx.start(Part(n=1), to="Child"), timeout=100)
            else:
                await ctx.join([ctx.start(Part(n=1), to="Child")], timeout=100)
        except TimeoutError:
            pass

    async def lead(ctx):
        start_parts(ctx, 1)

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        parent, waiter = await bus.start(Go()), bus.task("c0")
        await bus.run_until_idle()
        changes = (parent.pause, 500), (waiter.pause, 1000), (parent.resume, 1500), (waiter.resume, 1540)
        for change, seconds in changes:
            await change()
            await sql.skip(seconds)
            await bus.run_until_idle()
        assert await waiter.status() == "waiting"
        await sql.skip(1600)
        await bus.run_until_idle()
        assert await waiter.status() == "completed"


async def test_a_start_gives_its_limits_and_parent_to_a_task_that_a_message_opened(dsn, sql):
    calls = []

    async def lead(ctx):
        start_parts(ctx, 1)

    async with Bus(dsn, agents=[job(lead), child(spender(calls))]) as bus:
        for task_id in ("p", "c0"):
            await bus.publish(Note(text=""), task_id=task_id)
        await bus.start(Go(), task_id="p", budget=Budget(tokens=200), deadline=600)
        await bus.run_until_idle()
        assert (await statuses(sql), len(calls)) == ({"p": "paused", "c0": "paused"}, 2)
        await sql.skip(600)
        await bus.run_until_idle()
    assert await statuses(sql) == {"p": "timed_out", "c0": "timed_out"}


async def test_a_tree_past_its_depth_is_a_dead_letter_that_names_the_remedy(dsn, sql):
    async def part(ctx, n):
        ctx.start(Part(n=n + 1), to="Child")

    async with Bus(dsn, agents=[child(part)]) as bus:
        await bus.start(Part(), to="Child")
        await bus.run_until_idle()
    (error,) = await sql.column("SELECT error FROM postbus.dead_letters")
    assert "detached=True" in error
    assert await sql.count("tasks") == 51
