"""No command that explain offers repeats or strands an effect without a word."""

import asyncio

import pytest

from postbus import Bus, InvalidInput
from postbus._engine import cancelling
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, child, forever, start_parts, witness


def down():
    raise ConnectionError


async def finding(task, kind):
    return next(each for each in (await task.explain()).findings if each.kind == kind)


def verbs(found):
    return [each.split()[1] for each in found.commands]


@pytest.mark.parametrize("refund", ["undo", "clean-up", None])
async def test_a_fallback_that_was_cut_short_ships_no_refunded_order(dsn, sql, monkeypatch, refund):
    monkeypatch.setattr(cancelling, "LEEWAY", 0)
    did, begun, is_up = [], asyncio.Event(), asyncio.Event()

    async def ship():
        begun.set()
        await is_up.wait()
        did.append("ship")

    async def order(ctx):
        await ctx.step("charge", str, undo=Undo(what="refund") if refund == "undo" else None)
        try:
            try:
                await ctx.step("shipA", down)
            except Exception:
                await ctx.step("shipB", ship)
        except BaseException:
            if refund == "clean-up":
                await ctx.step("refund", did.append, "refund")
            raise

    async with Bus(dsn, agents=[job(order), witness(seen := [])]) as bus, running(bus):
        task = await bus.start(Go())
        await begun.wait()
        await task.cancel()
        await dead_letter(sql)
        if refund == "undo":
            await sql.until_count("undos WHERE status = 'done'", 1)
        is_up.set()
        dead = await finding(task, "dead_letter")
        assert dead.text.startswith("Job was stopped in a fallback for Go")
        if refund:
            said = "The undo of 'charge' has run" if refund == "undo" else "has cleaned up with 'refund'"
            assert said in dead.text
            assert verbs(dead) == ["discard"]
            with pytest.raises(InvalidInput, match=f"{said}.* --repeat shipB"):
                await task.replay()
            assert (await task.replay(dry_run=True)).needs == ("repeat",)
            assert "ship" not in did
            await task.replay(repeat=["shipB"])
        else:
            assert verbs(dead) == ["discard", "replay"]
            await Cli(dsn).follow(dead.commands[1])
        await until(lambda: "ship" in did)
        await sql.until_count("withdrawn", 1)
    assert (did + seen).count("refund") == bool(refund)


@pytest.mark.parametrize(
    ("undone", "said"),
    [
        ([], "No undo has taken back the finished steps 'charge', 'ship'."),
        (["charge"], "The undo of 'charge' has run. But no undo has taken back the finished step 'ship'."),
        (["charge", "ship"], None),
    ],
)
async def test_a_new_start_is_offered_only_if_no_finished_step_stands(dsn, undone, said):
    async def part(ctx, n):
        for name in ("charge", "ship"):
            await ctx.step(name, str, undo=Undo(what=name) if name in undone else None)
        await forever(ctx)

    async def order(ctx):
        await ctx.join(start_parts(ctx, 1))

    async def on_undo(ctx, what):
        await ctx.step("take back", str)

    async with Bus(dsn, agents=[job(order), child(part), witness([], on_undo)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
        ending = await finding(task, "cancelled")
    assert verbs(ending) == (["show"] if said else ["publish"])
    assert (said or "To do the job again") in ending.text


async def test_a_clean_up_is_not_taken_to_have_undone_all_before_it(dsn):
    async def order(ctx):
        await ctx.step("charge", str)
        try:
            await forever(ctx)
        finally:
            await ctx.step("close", str)

    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
        ending = await finding(task, "cancelled")
    assert "whether the clean-up with 'close' took back 'charge'" in ending.text
    assert verbs(ending) == ["show"]


async def test_refused_advice_is_marked_and_a_fork_is_offered_once(dsn, sql):
    carrier = [down]

    async def order(ctx):
        try:
            await ctx.step("charge", str, ctx.idempotency_key("charge"))
            await ctx.step("ship", lambda: carrier[0]())
        except BaseException:
            await ctx.step("refund", str)
            raise
        ctx.complete(None)

    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go(), task_id="t")
        async with running(bus):
            await dead_letter(sql)
        dead = await finding(task, "dead_letter")
        assert "The replay with --from-step 'ship' that the error advises is refused" in dead.text
        with pytest.raises(InvalidInput):
            await task.replay(from_step="ship")
        assert "postbus fork t --from-step charge" in dead.text

        carrier[0] = str
        notes = (await Cli(dsn).json("fork", "t", "--from-step", "charge"))["notes"]
        assert [note.startswith("Task 't' has failed with a dead letter") for note in notes] == [True]
        await bus.run_until_idle()
        fork_id = await sql.value("SELECT task_id FROM postbus.tasks WHERE task_id <> 't'")
        dead = await finding(task, "dead_letter")
        assert f"{fork_id!r} (completed)" in dead.text
        assert "postbus fork" not in dead.text
        assert verbs(dead) == ["explain", "discard"]

        await task.cancel()
        await bus.run_until_idle()
        assert (await finding(task, "cancelled")).commands == (f"postbus explain {fork_id}",)
        assert "forked already" in (await Cli(dsn).json("fork", "t"))["notes"][-1]


async def test_a_cancel_is_offered_where_a_discard_would_leave_an_undo_stored(dsn, sql):
    async def order(ctx):
        await ctx.step("charge", str, undo=Undo(what="refund"))
        down()

    async with Bus(dsn, agents=[job(order), witness(seen := [])]) as bus:
        task = await bus.start(Go(), task_id="t")
        async with running(bus):
            await dead_letter(sql)
        dead = await finding(task, "dead_letter")
        assert dead.commands == ("postbus replay t", "postbus cancel t")
        assert "The undo of 'charge' is stored" in dead.text
        assert dead.text.endswith("or cancel the task:")

        await Cli(dsn).ok("discard", "t")
        idle = await finding(task, "idle")
        assert "The undo of 'charge' is stored" in idle.text
        await Cli(dsn).follow(idle.commands[0])
        await bus.run_until_idle()
    assert "refund" in seen
