"""Replay and discard in trees: what reopens, what stays closed, and what runs after a task's end."""

import asyncio

import pytest

from postbus import Agent, Bus, DeliveryFailed, InvalidInput, Reject, TaskFailed, handler
from postbus.recovery.replay.deliveries import replay
from postbus.recovery.replay.discard import discard
from tests.support import until
from tests.support.jobs import Go, Note, job, notes_sent
from tests.support.trees import Part, Undo, child, forever, start_parts, statuses, witness


def nothing():
    pass


def undone(seen):
    return [each for each in seen if isinstance(each, str)]


async def order(ctx, n=0):
    for what in ("reserve", "charge"):
        await ctx.step(what, nothing, undo=Undo(what=what))
    raise Reject("The warehouse is closed.")


async def research(ctx):
    joined = await ctx.join(start_parts(ctx, 3, deadline=600), timeout=650)
    ctx.complete(list(joined.results.values()))


async def finding(ctx, n):
    return n if n == 0 else await ctx.wait_for("go")


async def time_out(bus, sql):
    await bus.run_until_idle()
    await sql.skip(700)
    await bus.run_until_idle()


@pytest.mark.parametrize("in_child", [False, True])
async def test_no_selection_runs_a_dead_letter_of_an_undone_task(dsn, sql, in_child):
    async def parent(ctx):
        start_parts(ctx, 1)

    seen = []
    async with Bus(dsn, agents=[job(parent if in_child else order), child(order), witness(seen)]) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        await time_out(bus, sql)
        db, message_id = await task._db(), await sql.value("SELECT message_id FROM postbus.dead_letters")
        for selection in ({"task_ids": ["t"]}, {"message_id": message_id}):
            for deadline in (None, 3600):
                with pytest.raises(InvalidInput, match=r"not reopened.*undo.*postbus fork t"):
                    await replay(db, deadline=deadline, **selection)
        assert not (await replay(db, failed=True, error="warehouse", deadline=3600)).deliveries
    assert undone(seen) == ["charge", "reserve"]
    assert set((await statuses(sql)).values()) == {"timed_out"}


async def test_a_replay_that_waits_for_a_time_out_sees_that_the_undo_is_about_to_begin(dsn, sql):
    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        await bus.run_until_idle()
        async with (await task._db()).connection(30) as rival, rival.transaction():
            await rival.execute("SELECT postbus._halt_tasks('{t}', 'timed_out', 't')")
            replaying = asyncio.create_task(task.replay(deadline=3600))
            await until(lambda: sql.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        with pytest.raises(InvalidInput, match="about to"):
            await replaying


@pytest.mark.parametrize("how", ["task", "all", "payload", "discard"])
@pytest.mark.parametrize("end", ["cancelled", "timed_out", "failed"])
async def test_a_dead_undo_is_mended_without_reopening_and_the_rest_follow(dsn, sql, how, end):
    seen, closed = [], {"charge"}

    async def on_undo(ctx, what):
        if what in closed:
            raise Reject("The bank is closed.")

    async def work(ctx):
        for what in ("reserve", "charge"):
            await ctx.step(what, nothing, undo=Undo(what=what))
        ctx.fail("no") if end == "failed" else await forever(ctx)

    async with Bus(dsn, agents=[job(work), witness(seen, on_undo)]) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        await bus.run_until_idle()
        await (sql.skip(700) if end == "timed_out" else task.cancel())
        await bus.run_until_idle()
        db, message_id = await task._db(), await sql.value("SELECT message_id FROM postbus.dead_letters")
        closed.clear()
        if how == "discard":
            await discard(db, task_ids=["t"])
        elif how == "payload":
            await replay(db, message_id=message_id, payload='{"what": "cheque"}')
        else:
            assert not (await replay(db, **({"failed": True} if how == "all" else {"task_ids": ["t"]}))).reopened
        await bus.run_until_idle()
        assert await task.status() == end
    assert undone(seen) == [*{"discard": [], "payload": ["cheque"]}.get(how, ["charge"]), "reserve"]


async def test_a_handler_replays_a_dead_undo(dsn, sql):
    seen, failures = [], ["once"]

    async def on_undo(ctx, what):
        if failures:
            raise Reject(failures.pop())

    class Mender(Agent):
        @handler
        async def on_failure(self, message: DeliveryFailed, ctx):
            if message.type == "Undo":
                await ctx.replay(message)

    async with Bus(dsn, agents=[job(order), witness(seen, on_undo), Mender]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert undone(seen) == ["charge", "reserve"]


@pytest.mark.parametrize("payload", [None, '{"n": 2}'])
async def test_a_dead_clean_up_runs_again_in_its_cancelled_task(dsn, sql, payload):
    calls = []

    def release():
        calls.append("release")
        if len(calls) == 1:
            raise Reject("busy")

    async def work(ctx):
        await ctx.step("hold", nothing)
        try:
            await forever(ctx)
        finally:
            await ctx.step("release", release)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
        await replay(await task._db(), message_id="postbus.start:t", payload=payload)
        await bus.run_until_idle()
        assert await task.status() == "cancelled"
    assert calls == ["release", "release"]
    assert await sql.column("SELECT error FROM postbus.dead_letters") == []
    assert await sql.count("pending") == 0


@pytest.mark.parametrize("has_stopped", [True, False])
async def test_a_new_deadline_reopens_the_tree_and_the_join_gets_every_finding(dsn, sql, has_stopped):
    async with Bus(dsn, agents=[job(research), child(finding)]) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        if has_stopped:
            await time_out(bus, sql)
        else:
            await bus.run_until_idle()
            await sql.skip(700)
            await sql.execute("SELECT postbus._time_out_tasks()")
            await sql.execute("SELECT postbus._halt_batch(NULL)")
        with pytest.raises(InvalidInput, match=r"does not go on alone.*postbus replay t --deadline"):
            await bus.task("c1").replay(deadline=3600)
        assert sorted((await task.replay(deadline=3600)).reopened) == ["c1", "c2", "t"]
        await bus.run_until_idle()
        for n in (1, 2):
            await bus.task(f"c{n}").signal("go", n)
        await bus.run_until_idle()
        assert await task.result(0) == [0, 1, 2]


async def test_a_handler_that_is_stopping_bars_reopening_and_its_clean_up_is_replayed_with_no_step_stored(dsn, sql):
    calls, may_go_on = [], asyncio.Event()

    async def release():
        calls.append("release")
        await may_go_on.wait()
        if calls.count("release") == 1:
            raise Reject("busy")

    async def work(ctx):
        try:
            calls.append("begun")
            await asyncio.Event().wait()
        finally:
            await ctx.step("release", release)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), deadline=600)
        working = asyncio.create_task(bus.run_until_idle())
        await until(lambda: calls)
        await sql.skip(700)
        await until(lambda: "release" in calls)
        with pytest.raises(InvalidInput, match="still stopping"):
            await task.replay(deadline=3600)
        may_go_on.set()
        await working
        await task.replay()
        await bus.run_until_idle()
        assert await task.status() == "timed_out"
    assert calls.count("release") == 2


async def test_a_completed_task_gets_back_what_its_deadline_withdrew_and_stays_completed(dsn, sql):
    async def work(ctx):
        ctx.start(Part(n=1), to="Child", task_id="c")
        ctx.complete("early")

    async with Bus(dsn, agents=[job(work), child(finding)]) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        await time_out(bus, sql)
        await task.replay(deadline=3600)
        await bus.task("c").signal("go", 5)
        await bus.run_until_idle()
        assert [await task.result(0), await bus.task("c").result(0)] == ["early", 5]


async def test_the_children_of_a_failed_task_stay_cancelled_when_it_is_reopened(dsn, sql):
    failures = ["once"]

    class Audit(Agent):
        @handler
        async def on_go(self, message: Go, ctx):
            if failures:
                raise Reject(failures.pop())

    async def work(ctx):
        start_parts(ctx, 1)
        ctx.fail("no")

    async with Bus(dsn, agents=[job(work), child(forever), Audit]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        done = await task.replay()
    assert done.reopened == ("t",)
    assert "stay cancelled" in done.notes[0]
    assert (await statuses(sql))["c0"] == "cancelled"


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_parent_waits_again_for_its_replayed_child_unless_it_went_on(dsn, sql, goes_on):
    broken = True

    async def part(ctx, n):
        if broken:
            raise Reject("broken")
        return "found"

    async def parent(ctx):
        try:
            ctx.complete(await ctx.result(start_parts(ctx, 1)[0]))
        except TaskFailed:
            if goes_on:
                await ctx.step("tell", nothing)
            raise

    async with Bus(dsn, agents=[job(parent), child(part)]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        broken = False
        done = await task.replay()
        await bus.run_until_idle()
    assert len(done.deliveries) == 2
    assert any("--from-step 'join:result#1'" in note for note in done.notes) == goes_on
    assert await statuses(sql) == {"t": "failed" if goes_on else "completed", "c0": "completed"}


async def test_a_join_that_was_refused_is_looked_at_afresh(dsn, sql):
    async def parent(ctx):
        ctx.complete(await ctx.result("other"))

    async with Bus(dsn, agents=[job(parent), child(finding)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await bus.start(Part(), to="Child", task_id="other")
        await task.replay()
        await bus.run_until_idle()
        assert await task.result(0) == 0


@pytest.mark.parametrize("options", [{"from_step": "plan"}, {"payload": '{"n": 1}'}])
@pytest.mark.parametrize("plans", [[0, 0], [0, 1]])
async def test_a_handler_that_runs_anew_keeps_its_child_or_stops(dsn, sql, options, plans):
    left = list(plans)

    async def parent(ctx):
        result = await ctx.result(ctx.start(Part(n=await ctx.step("plan", lambda: left.pop(0))), to="Child"))
        if left:
            raise Reject("broken")
        ctx.publish(Note(text=str(result)))

    async with Bus(dsn, agents=[job(parent), child(finding)]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        await replay(await task._db(), message_id="postbus.start:t", **options)
        await bus.run_until_idle()
    assert await sql.count("tasks") == 2
    assert await notes_sent(sql) == ([] if plans[1] else ["0"])
    assert await sql.count("dead_letters WHERE error LIKE 'Diverged%'") == plans[1]


@pytest.mark.parametrize(
    ("once", "second", "expected"), [(False, "a", ["a2"]), (False, "b", ["b2", "a1"]), (True, "a", ["a2", "a1"])]
)
async def test_a_step_that_runs_anew_has_one_undo_for_each_effect(dsn, sql, once, second, expected):
    seen, runs, what = [], [], "a"

    def charge():
        runs.append(what)
        return len(runs)

    async def on_undo(ctx, what):
        seen.append(f"{what}{ctx.undoing.result}")

    async def work(ctx):
        await ctx.step("charge", charge, once=once, undo=Undo(what=what))
        raise Reject("broken")

    async with Bus(dsn, agents=[job(work), witness([], on_undo)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        what = second
        await task.replay(from_step="charge", repeat=["charge"] * once)
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert seen == expected
