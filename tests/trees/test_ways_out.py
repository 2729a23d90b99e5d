"""What `explain` and `discard` say of a tree is true, and leads somewhere."""

import asyncio

import pytest

from postbus import Agent, Bus, Reject, handler
from tests.support import running
from tests.support.cli import Cli
from tests.support.forking import Calls, settled
from tests.support.jobs import Go, Note, job
from tests.support.trees import Part, Undo, child, forever, start_parts, statuses, witness


async def finding(task, kind):
    (found,) = (each for each in (await task.explain()).findings if each.kind == kind)
    return found


async def test_a_dead_parent_whose_children_run_on_is_offered_a_cancel(dsn, sql):
    async def work(ctx):
        start_parts(ctx, 1)
        await ctx.flush()
        raise Reject("A bug.")

    async with Bus(dsn, agents=[job(work), child(forever)]) as bus:
        found = await finding(await settled(bus, bus.start(Go(), task_id="t")), "children")
        assert "clean-ups" in found.text
        await settled(bus, Cli(dsn).follow(found.commands[-1]))
    assert await statuses(sql) == {"t": "cancelled", "c0": "cancelled"}


@pytest.mark.parametrize("end", ["complete", "fail"])
async def test_a_wait_that_outlives_its_task_is_offered_a_cancel_before_a_discard(dsn, end):
    calls = Calls()

    async def work(ctx):
        await calls.step(ctx, "charge")
        try:
            await ctx.approve("Ship?")
        finally:
            await calls.step(ctx, "refund")

    class Checker(Agent):
        @handler
        async def on_note(self, message: Note, ctx):
            getattr(ctx, end)("enough")

    async with Bus(dsn, agents=[job(work), Checker]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        await settled(bus, bus.publish(Note(text=""), task_id="t"))
        preview = await Cli(dsn).ok("discard", "t", "--pending", "--dry-run")
        assert "runs no clean-up and no undo" in preview
        assert "postbus cancel t" in preview
        await settled(bus, Cli(dsn).follow((await finding(task, "signal")).commands[0]))
    assert calls == {"charge": 1, "refund": 1}


async def test_a_deploy_that_edits_a_started_childs_message_is_offered_what_works(dsn):
    def bus_of(n):
        async def work(ctx):
            return await ctx.result(ctx.start(Part(n=n), to="Child"))

        async def part(ctx, n):
            await ctx.wait_for("go")
            return n

        return Bus(dsn, agents=[job(work), child(part)], version=str(n))

    async with bus_of(1) as bus:
        await settled(bus, bus.start(Go(), to="Job", task_id="t"))
    async with bus_of(2) as bus:
        ((child_id,),) = await bus.fetch("SELECT task_id FROM postbus.tasks WHERE parent_id = 't'")
        await settled(bus, bus.task(child_id).signal("go"))
        found = await finding(bus.task("t"), "diverged")
        assert "--from-step" not in found.text + "".join(found.commands)
        assert "postbus fork t" in found.text
        await settled(bus, Cli(dsn).follow(found.commands[0]))
        assert await bus.task("t").result(0) == 1


async def test_a_dead_child_is_said_to_reopen_with_its_timed_out_parent(dsn, sql):
    async def work(ctx):
        start_parts(ctx, 1)
        await ctx.flush()
        await forever(ctx)

    async def part(ctx, n):
        raise Reject("A bug.")

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t", deadline=600))
        await settled(bus, sql.skip(600))
        assert "a new deadline reopens its ancestor 't'" in (await finding(task, "dead_letter")).text


async def test_children_with_nothing_to_run_are_not_said_to_go_on(dsn):
    async def work(ctx):
        await ctx.join(start_parts(ctx, 1))

    async def part(ctx, n):
        raise Reject("A bug.")

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        found = await finding(await settled(bus, bus.start(Go(), to="Job")), "children")
    assert "None of them has anything left to run" in found.text


async def test_the_undos_of_completed_children_are_said_to_stay_unpublished(dsn):
    seen = []

    async def work(ctx):
        await ctx.join(start_parts(ctx, 1))
        await forever(ctx)

    async def part(ctx, n):
        await ctx.step("charge", int, undo=Undo(what="refund"))

    async with Bus(dsn, agents=[job(work), child(part), witness(seen)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.cancel())
        assert "undo messages of 'c0' below it stay unpublished" in (await finding(task, "undo")).text
    assert "refund" not in seen


async def test_explain_names_a_once_step_that_a_cancel_still_waits_for(dsn, sql, monkeypatch):
    monkeypatch.setattr("postbus._engine.cancelling.LEEWAY", 600)
    began, bank = asyncio.Event(), asyncio.Event()

    async def pay():
        began.set()
        await bank.wait()

    async def order(ctx):
        await ctx.step("charge", pay, once=True)

    async def names_the_step():
        return any("may take effect: 'charge'" in each.text for each in (await task.explain()).findings)

    async with running(Bus(dsn, agents=[job(order)])) as bus:
        task = await bus.start(Go())
        await began.wait()
        await task.cancel()
        assert await names_the_step()
        bank.set()
        await sql.until_count("withdrawn", 1)
        assert not await names_the_step()
