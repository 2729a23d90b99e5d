"""Undo messages go out the last first, each after the one before is handled."""

import pytest

from postbus import Budget, Bus, Reject
from tests.support.jobs import Go, Note, job
from tests.support.trees import Part, Undo, child, forever, start_parts, witness


def nothing():
    pass


async def order(ctx):
    for what in ("reserve", "charge"):
        await ctx.step(what, nothing, undo=Undo(what=what))
    match await ctx.wait_for("end"):
        case "fail":
            ctx.fail("no")
        case "die":
            raise Reject("broken")
        case _:
            ctx.complete()


def undone(seen):
    return [each for each in seen if isinstance(each, str)]


@pytest.mark.parametrize("how", ["cancel", "deadline", "fail", "die", "complete"])
async def test_a_cancel_a_time_out_and_a_failure_undo_but_a_dead_letter_and_a_completion_do_not(dsn, sql, how):
    seen = []
    async with Bus(dsn, agents=[job(order), witness(seen)]) as bus:
        task = await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await (task.cancel() if how == "cancel" else sql.skip(600) if how == "deadline" else task.signal("end", how))
        await bus.run_until_idle()
        if how != "die":
            await task.cancel()
            await bus.run_until_idle()
    assert undone(seen) == ([] if how in ("die", "complete") else ["charge", "reserve"])


async def test_an_undo_that_is_a_dead_letter_holds_those_after_it(dsn, sql):
    async def on_undo(ctx, what):
        raise Reject("The bank is closed.")

    async with Bus(dsn, agents=[job(order), witness([], on_undo)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert await sql.column("SELECT payload ->> 'what' FROM postbus.messages WHERE type = 'Undo'") == ["charge"]
    assert await sql.count("dead_letters") == 1


async def test_an_undo_that_nobody_handles_holds_those_after_it_until_somebody_does(dsn, sql):
    seen = []
    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert await sql.count("unrouted") == 1
    async with Bus(dsn, agents=[witness(seen)]) as bus:
        await bus.run_until_idle()
    assert undone(seen) == ["charge", "reserve"]


async def test_children_are_undone_before_their_parent_although_the_budget_is_spent(dsn, sql):
    seen = []

    async def part(ctx, n):
        await ctx.step("call", lambda: ctx.spend(tokens=500), undo=Undo(what="child"))
        await forever(ctx)

    async def lead(ctx):
        await ctx.step("own", nothing, undo=Undo(what="parent"))
        await ctx.join(start_parts(ctx, 1))

    async def on_undo(ctx, what):
        await ctx.sleep(60 if what == "child" else 0)

    async with Bus(dsn, agents=[job(lead), child(part), witness(seen, on_undo)]) as bus:
        task = await bus.start(Go(), budget=Budget(tokens=100))
        await bus.run_until_idle()
        assert await task.status() == "paused"
        await task.cancel()
        await bus.run_until_idle()
        assert undone(seen) == []
        await sql.skip(60)
        await bus.run_until_idle()
    assert undone(seen) == ["child", "parent"]


async def test_a_failure_with_something_to_undo_stops_the_other_handlers_but_not_its_own_messages(dsn, sql):
    seen, heard = [], []

    async def part(ctx, n):
        if n == 0:
            await ctx.wait_for("fraud")
            ctx.send(Part(n=1), to="Child")
            ctx.fail("fraud")
        else:
            heard.append(n)

    async def lead(ctx):
        ctx.send(Part(), to="Child")
        await ctx.flush()
        await order(ctx)
        ctx.publish(Note(text=""))

    async with Bus(dsn, agents=[job(lead), child(part), witness(seen)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.signal("fraud")
        await bus.run_until_idle()
    assert (undone(seen), heard) == (["charge", "reserve"], [1])
    assert await sql.column("SELECT reason FROM postbus.withdrawn") == ["failed"]


async def test_a_step_with_an_undo_does_not_begin_in_a_task_that_has_failed(dsn, sql):
    charged = []

    async def part(ctx, n):
        await ctx.step("charge", lambda: charged.append(n), undo=Undo(what="charge"))

    async def lead(ctx):
        ctx.send(Part(), to="Child")
        ctx.fail("no")

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    assert (charged, await sql.column("SELECT reason FROM postbus.withdrawn")) == ([], ["failed"])
