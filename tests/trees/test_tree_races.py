"""Orders of events in a tree that are rare by themselves, each staged."""

import asyncio

import asyncpg

from postbus import Budget, Bus, Reject
from tests.support import connected, running, until
from tests.support.jobs import Go, job, until_suspended
from tests.support.trees import Part, Undo, child, forever, start_parts, witness

_STALLED = "SELECT task_id FROM postbus.messages WHERE type = 'TaskStalled' ORDER BY 1"


async def test_what_a_child_spends_in_a_late_clean_up_holds_up_no_undo(dsn, sql):
    seen, parent_has_stopped = [], asyncio.Event()

    async def part(ctx, n):
        async def give_back():
            await parent_has_stopped.wait()
            ctx.spend(tokens=500)

        await ctx.step("rent", lambda: None, undo=Undo(what="rent"))
        try:
            await forever(ctx)
        finally:
            await ctx.step("give back", give_back)

    async def lead(ctx):
        await ctx.join(start_parts(ctx, 1))

    async with running(Bus(dsn, agents=[job(lead), child(part), witness(seen)])) as bus:
        task = await bus.start(Go(), task_id="root", budget=Budget(tokens=100))
        await until_suspended(sql, 2)
        await task.cancel()
        await until(lambda: ("TaskCancelled", "root") in seen)
        parent_has_stopped.set()
        await until(lambda: "rent" in seen, 10)
    assert await sql.value("SELECT tokens FROM postbus.tasks WHERE task_id = 'root'") == 500


async def test_the_view_calls_an_undo_due_that_will_go_out_after_a_failed_clean_up(dsn, sql):
    def refuse():
        raise Reject("no")

    async def part(ctx, n):
        for what in ("first", "second"):
            await ctx.step(what, lambda: None, undo=Undo(what=what))
        try:
            await forever(ctx)
        finally:
            await ctx.step("clean", refuse)

    async def lead(ctx):
        ctx.send(Part(), to="Child")
        ctx.complete()

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert await sql.column("SELECT status FROM postbus.undos ORDER BY position") == ["due", "unrouted"]


async def test_a_transaction_sets_no_limits_for_a_start_that_another_stored_meanwhile(dsn, sql):
    async with Bus(dsn) as bus, connected(dsn) as other:
        await other.execute("BEGIN")
        await bus.start(Go(), task_id="t", budget=Budget(tokens=100))
        await other.execute("""SELECT postbus._start_late('t', '{"tokens": 999}'); COMMIT""")
    assert await sql.value("SELECT max_tokens FROM postbus._tasks") == 100


async def test_a_late_start_sets_its_limits_from_within_a_savepoint(dsn, sql):
    async with Bus(dsn) as bus:
        await bus.publish(Part(), task_id="t")
        own = await asyncpg.connect(dsn)
        try:
            async with own.transaction(), own.transaction():
                await bus.start(Go(), task_id="t", budget=Budget(tokens=100), session=own)
        finally:
            own.terminate()
    assert await sql.value("SELECT max_tokens FROM postbus._tasks") == 100


async def test_a_late_start_in_an_open_transaction_holds_up_no_other_task(dsn, sql):
    async with Bus(dsn) as bus:
        for task_id in ("held", "other"):
            await bus.publish(Part(), task_id=task_id)
        own = await asyncpg.connect(dsn)
        try:
            async with own.transaction():
                await bus.start(Go(), task_id="held", budget=Budget(tokens=100), session=own)
                await sql.execute("INSERT INTO postbus._stall_checks (task_id) VALUES ('held'), ('other')")
                # The sweeper rests after a batch that takes nothing.
                assert [await sql.value("SELECT postbus._check_tasks()") for _ in range(2)] == [1, 0]
                assert await sql.column(_STALLED) == ["other"]
        finally:
            own.terminate()
    await sql.execute("SELECT postbus._check_tasks()")
    assert await sql.column(_STALLED) == ["held", "other"]
