"""A clean-up that is left out or fails is a dead letter, which a replay mends."""

import asyncio

import pytest

from postbus import Agent, Bus, Context, Message, Reject, handler
from postbus._engine import cancelling
from postbus._engine.retrace import gate
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Part, child, forever


def renting(did, name="rent", size=1, **options):
    async def work(ctx):
        await ctx.step(name, str, size, **options)
        try:
            ctx.complete(await ctx.wait_for("finished"))
        finally:
            await ctx.step("back", lambda: did.append("back"))

    return job(work)


async def suspend_and_cancel(dsn, agent):
    async with Bus(dsn, agents=[agent], version="old") as bus:
        task = await bus.start(Go(), task_id="job")
        await bus.run_until_idle()
        await task.cancel()


async def run(dsn, agent, version="new", **replay):
    async with Bus(dsn, agents=[agent], version=version) as bus:
        if replay:
            await bus.task("job").replay(**replay)
        await bus.run_until_idle()


async def test_a_handler_that_strays_cleans_up_once_its_steps_are_kept(dsn, sql):
    await suspend_and_cancel(dsn, renting(did := []))
    await run(dsn, renting(did, size=2), "old")
    assert (did, "Diverged" in await sql.value("SELECT error FROM postbus.dead_letters")) == ([], True)
    await run(dsn, renting(did, size=2), "old", keep_steps=True)
    assert (did, await sql.count("dead_letters"), await sql.count("pending")) == (["back"], 0, 0)


async def test_a_renamed_step_is_a_dead_letter_until_the_clean_up_is_reached(dsn, sql):
    await suspend_and_cancel(dsn, renting(did := []))
    for replay in ({}, {"keep_steps": True}):
        await run(dsn, renting(did, "hire"), **replay)
        assert "did not come to step 'rent'" in await sql.value("SELECT error FROM postbus.dead_letters")
    await run(dsn, renting(did, "hire", was="rent"), keep_steps=True)
    assert (did, await sql.count("dead_letters")) == (["back"], 0)


async def test_a_handler_with_no_clean_up_may_stray(dsn, sql):
    def plain(name):
        async def work(ctx):
            await ctx.step(name, int)
            await forever(ctx)

        return job(work)

    await suspend_and_cancel(dsn, plain("rent"))
    await run(dsn, plain("hire"))
    assert (await sql.count("dead_letters"), await sql.count("withdrawn")) == (0, 1)


async def test_an_unreadable_payload_is_a_dead_letter_of_the_clean_up(dsn, sql):
    class Go(Message):
        machine: str

    class Job(Agent):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            try:
                await forever(ctx)
            finally:
                await ctx.step("back", int)

    await suspend_and_cancel(dsn, renting(did := []))
    await run(dsn, Job)
    assert "clean-up" in await sql.value("SELECT error FROM postbus.dead_letters")
    await run(dsn, renting(did), keep_steps=True)
    assert did == ["back"]


async def test_a_replay_runs_the_rest_of_a_clean_up_and_the_task_stays_cancelled(dsn, sql):
    did, is_closed = [], [True]

    def give_back():
        if is_closed:
            raise Reject("The lab is closed.")
        did.append("back")

    async def work(ctx):
        try:
            await forever(ctx)
            await ctx.step("ship", lambda: did.append("ship"))
        finally:
            await ctx.step("wipe", lambda: did.append("wipe"))
            await ctx.step("back", give_back)

    await suspend_and_cancel(dsn, job(work))
    await run(dsn, job(work), "old")
    assert "The lab is closed" in (await dead_letter(sql))["error"]
    is_closed.clear()
    await run(dsn, job(work), "old", keep_steps=False)
    assert (did, await sql.count("dead_letters"), await sql.count("pending")) == (["wipe", "back"], 0, 0)
    assert await sql.column("SELECT status FROM postbus.tasks") == ["cancelled"]


@pytest.mark.parametrize("is_marked", [False, True])
async def test_a_task_that_is_reopened_before_a_worker_saw_its_time_out_goes_on(dsn, sql, is_marked):
    async with Bus(dsn, agents=[renting(did := [])]) as bus:
        task = await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await sql.execute("SELECT postbus._halt_tasks(ARRAY[$1], 'timed_out', $1)", task.id)
        while is_marked and await sql.value("SELECT postbus._halt_batch(NULL)"):
            pass
        assert await sql.count("_deliveries WHERE stopping") == is_marked
        await task.replay(deadline=600)
        await bus.run_until_idle()
        assert did == []
        await task.signal("finished", 3)
        await bus.run_until_idle()
        assert (await task.result(0), did) == (3, ["back"])


async def test_a_clean_up_after_a_join_retraces_its_timer_and_shows_progress(dsn, sql, monkeypatch):
    for module in (gate, cancelling):  # so that it runs out of time if it waits for the timer before its cancellation
        monkeypatch.setattr(module, "PATIENCE", 600)
    did, is_closed = [], [True]

    async def hang():
        did.append("asked nicely")
        await asyncio.Event().wait()

    def force():
        if is_closed:
            raise Reject("The lab is closed.")
        did.append("forced")

    async def work(ctx):
        try:
            await asyncio.gather(ctx.join([ctx.start(Part(), to="Child")]), ctx.sleep(3600))
        finally:
            try:
                await asyncio.wait_for(ctx.step("ask nicely", hang), 0.05)
            except TimeoutError:
                await ctx.step("note", int)
                ctx.progress("closed" if is_closed else "forcing")
                await ctx.step("force", force)

    async with Bus(dsn, agents=[job(work), child(forever)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
        is_closed.clear()
        await task.replay()
        await bus.run_until_idle()
    assert (did, await sql.count("dead_letters")) == (["asked nicely", "forced"], 0)
    assert await sql.value("SELECT progress #>> '{}' FROM postbus.tasks WHERE parent_id IS NULL") == "forcing"
