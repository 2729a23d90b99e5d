"""What `ctx.undoing` tells the handler of an undo message, and how `undo=` goes with a step's other options."""

import asyncio
from contextlib import suppress

import pytest

from postbus import Bus, Reject, Retry, Undoing
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._engine import cancelling
from postbus.recovery.replay.deliveries import replay
from tests.recovery.test_rebuild_retraces import keeper, rebuilt
from tests.support import running, until
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, child, forever, start_parts, witness


def noting(undone):
    async def on_undo(ctx, what):
        undone.append(ctx.undoing)

    return witness([], on_undo)


async def cancelled(dsn, undone, *versions, reruns=True):
    """Runs each version of the handler in turn, and then cancels the task."""
    for number, work in enumerate(versions):
        async with Bus(dsn, agents=[job(work), noting(undone)], version=str(number)) as bus:
            task = bus.task("t") if number else await bus.start(Go(), task_id="t")
            if number and reruns:
                await task.signal("deployed")
            if reruns or not number:
                await bus.run_until_idle()
            if work is versions[-1]:
                await task.cancel()
                await bus.run_until_idle()


@pytest.mark.parametrize("once", [False, True])
async def test_it_tells_a_step_that_is_done_from_one_that_failed_and_one_that_was_cut_short(dsn, once, monkeypatch):
    monkeypatch.setattr(cancelling, "LEEWAY", 0.05)
    undone, keys = [], {}

    async def work(ctx):
        async def call(name):
            keys[name] = ctx.idempotency_key(name)
            if name == "bad":
                raise ValueError
            return {"id": 7} if name == "good" else await asyncio.Event().wait()

        assert ctx.undoing is None
        for name in ("good", "bad", "slow"):
            with suppress(ValueError):
                await ctx.step(name, call, name, once=once, undo=Undo(what=name))

    async with running(Bus(dsn, agents=[job(work), noting(undone)])) as bus:
        task = await bus.start(Go())
        await until(lambda: "slow" in keys)
        await task.cancel()
        await until(lambda: len(undone) == 3)
    assert undone == [
        Undoing("slow", "unknown", None, keys["slow"]),
        Undoing("bad", "unknown" if once else "failed", None, keys["bad"]),
        Undoing("good", "done", {"id": 7}, keys["good"]),
    ]


async def test_nested_steps_are_undone_from_the_inside_and_attempts_only_once(dsn):
    undone, tries = [], []

    async def work(ctx):
        async def outer():
            await ctx.step("inner", int, undo=Undo(what="inner"))
            tries.append(1)
            return 1 // (len(tries) - 1)

        await ctx.step("outer", outer, retry=Retry(attempts=2, delay=0.01), undo=Undo(what="outer"))
        await forever(ctx)

    await cancelled(dsn, undone, work)
    assert [(each.name, each.result) for each in undone] == [("inner", 0), ("outer", 1)]


@pytest.mark.parametrize("reruns", [True, False])
async def test_a_stored_step_that_a_deploy_renames_or_gives_an_undo_is_undone_once_and_in_its_place(dsn, reruns):
    undone, keys = [], []

    async def old(ctx):
        await ctx.step("reserve", int)
        await ctx.step("pay", lambda: keys.append(ctx.idempotency_key("pay")), undo=Undo(what="pay"))
        await ctx.wait_for("deployed")

    async def new(ctx):
        await ctx.step("reserve", int, undo=Undo(what="reserve"))
        await ctx.step("charge", int, was="pay", returns=object, undo=Undo(what="pay"))
        await ctx.wait_for("deployed")
        await forever(ctx)

    await cancelled(dsn, undone, old, new, reruns=reruns)
    assert [(each.name, each.status) for each in undone] == [("pay", "done"), ("reserve", "done")]
    assert [undone[0].idempotency_key] == keys


async def test_it_is_the_same_after_a_replay_with_a_corrected_payload(dsn, sql):
    undone = []

    async def on_undo(ctx, what):
        undone.append(ctx.undoing)
        if what != "right":
            raise Reject("No such account.")

    async def work(ctx):
        await ctx.step("charge", lambda: "c1", undo=Undo(what="wrong"))
        await forever(ctx)

    async with Bus(dsn, agents=[job(work), witness([], on_undo)]) as bus:
        await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        for what in ("wrong again", "right"):
            await bus.run_until_idle()
            async with Database(Dsn.resolve(dsn)) as db:
                await replay(db, message_id=(await dead_letter(sql))["message_id"], payload=f'{{"what": "{what}"}}')
        await bus.run_until_idle()
    assert undone == [Undoing("charge", "done", "c1", undone[0].idempotency_key)] * 3


@pytest.mark.parametrize("undo", [print, Undo, {"what": "x"}])
async def test_an_undo_that_is_no_message_is_a_dead_letter_before_the_step_runs(dsn, sql, undo):
    ran = []

    async def work(ctx):
        await ctx.step("charge", lambda: ran.append(1), undo=undo)

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    assert "Pass an instance of a postbus.Message" in (await dead_letter(sql))["error"] and not ran


async def test_verify_and_a_rebuild_retrace_joins_cancels_and_undos(dsn):
    async def part(ctx, n):
        return await forever(ctx) if n else "found"

    async def lead(ctx):
        await ctx.step("charge", int, undo=Undo(what="charge"))
        joined = await ctx.join(start_parts(ctx, 2), at_least=1)
        was_running = await ctx.cancel(*joined.pending)
        await ctx.wait_for("end")
        return [joined.results, was_running]

    agents = [keeper(lead), child(part)]
    async with Bus(dsn, agents=agents, version="one") as bus:
        task = await bus.start(Go(), task_id="t")
        for _ in ("in the join", "after it"):
            async with Bus(dsn, agents=agents[:1], version="one") as lead_alone:
                await lead_alone.run_until_idle()
            for version in ("one", "two"):
                found = await Bus(dsn, agents=agents, version=version).verify()
                assert (found.stops, found.unsure) == ((), ()) and found.checked
            await bus.run_until_idle()
        await task.signal("end")
        await bus.run_until_idle()
        assert (await bus.export_state("Keeper"))["t"]["lines"] == ["{'c0': 'found'}", "True"]
    for version in ("one", "two"):
        result = await rebuilt(dsn, lead, version)
        assert (result.refusal, result.derived) == (None, result.stored)
