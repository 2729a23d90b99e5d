"""Explain follows a tree down to the cause, and its commands act on the task that has it."""

import pytest

from postbus import Budget, Bus, Reject
from tests.support import until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.trees import Part, Undo, child, forever, start_parts, statuses, witness


def nothing():
    pass


async def found(task, kind):
    return [each for each in (await task.explain()).findings if each.kind == kind]


async def replays(task):
    findings = (await task.explain()).findings
    return [line for each in findings for line in each.commands if line.startswith("postbus replay")]


def joining(count):
    async def lead(ctx):
        ctx.complete(len((await ctx.join(start_parts(ctx, count))).results))

    return job(lead)


async def order(ctx, n=0):
    for what in ("reserve", "charge"):
        await ctx.step(what, nothing, undo=Undo(what=what))
    await forever(ctx)


async def refuse(ctx, what):
    raise Reject("The bank is closed.")


async def test_a_join_names_its_tasks_and_a_dead_letter_two_levels_down_is_mended(dsn, cli):
    broken = [True]

    async def part(ctx, n):
        if n == 0:
            return await ctx.result(ctx.start(Part(n=9), to="Child", task_id="deep"))
        if n == 9:
            ctx.send(Part(n=8), to="Child")
            await ctx.flush()
            await forever(ctx)
        if n == 8 and broken:
            raise Reject("broken")
        return n

    async with Bus(dsn, agents=[joining(3), child(part)]) as bus:
        task = await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        (join, *_), (dead,), (wait,) = [await found(task, kind) for kind in ("join", "dead_letter", "signal")]
        assert "1 waiting, 2 completed" in join.text
        assert "Yet to end: 'c0'." in join.text
        assert (join.task_id, dead.task_id) == (None, "deep")
        assert dead.text.startswith("In 'deep', which descends from its child 'c0':\nChild failed on Part")
        broken.clear()
        await cli.follow(dead.commands[0])
        await cli.follow(wait.commands[0], JSON="1")
        await bus.run_until_idle()
        assert await task.result() == 3
        assert [each.kind for each in (await task.explain()).findings] == ["completed"]


async def test_children_that_stall_are_unrouted_or_lack_a_worker_are_each_explained_once(dsn, cli):
    async def part(ctx, n):
        return n

    async def lead(ctx):
        ids = [ctx.start(Part(), task_id=f"plain{n}") for n in range(12)]
        ids += [ctx.start(Part(), topic="Prat", task_id="lost"), ctx.start(Undo(what=""), task_id="unserved")]
        await ctx.join(ids)

    async with Bus(dsn, agents=[witness([])]) as other:
        await other.run_until_idle()
    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        findings = {(each.task_id, each.kind): each for each in (await task.explain()).findings}
    assert {key for key in findings if key[0]} == {
        *[("plain0", "idle"), ("lost", "unrouted"), ("lost", "idle"), ("unserved", "no_worker")]
    }
    assert "one of 12 tasks" in findings["plain0", "idle"].text
    assert "without to=" in findings["plain0", "idle"].text
    assert "without to=" not in findings["lost", "idle"].text
    assert "--task lost" in findings["lost", "unrouted"].commands[0]


async def test_a_completed_task_with_a_spent_budget_is_the_cause_for_itself_and_its_children(dsn, sql, cli):
    async def lead(ctx):
        ctx.spend(tokens=150)
        start_parts(ctx, 3)
        ctx.complete()

    async def part(ctx, n):
        return n

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="top", budget=Budget(tokens=100))
        await bus.run_until_idle()
        (own,), (inherited,) = await found(task, "budget"), await found(bus.task("c1"), "budget")
        assert "3 paused" in (await found(task, "children"))[0].text
        assert (own.task_id, inherited.task_id) == (None, "top")
        assert own.commands == inherited.commands == ("postbus budget top --tokens 300",)
        await cli.follow(inherited.commands[0])
        await bus.run_until_idle()
    assert set((await statuses(sql)).values()) == {"completed"}


async def test_a_pause_is_traced_up_to_an_ancestor_and_down_to_a_child(dsn, cli):
    async with Bus(dsn, agents=[joining(2), child(forever)]) as bus:
        task = await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        await task.pause()
        await bus.task("c1").pause()
        for each in (task, bus.task("c1")):
            commands = {finding.commands for finding in await found(each, "paused")}
            assert commands == {("postbus resume top",), ("postbus resume c1",)}
        assert len(await found(task, "paused")) == 2


async def test_a_child_that_an_ancestor_ended_gets_the_remedy_of_that_ancestor(dsn, sql):
    async with Bus(dsn, agents=[joining(1), child(forever)]) as bus:
        await bus.start(Go(), task_id="top", deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
        (ending,) = await found(bus.task("c0"), "timed_out")
    assert (ending.task_id, ending.commands) == ("top", ("postbus replay top --deadline 1h", "postbus explain top"))


@pytest.mark.parametrize("owner", ["parent", "child"])
@pytest.mark.parametrize("is_handled", [True, False])
async def test_no_replay_is_offered_once_an_undo_is_due_or_done(dsn, sql, owner, is_handled):
    async def lead(ctx):
        ctx.send(Part(n=1), to="Child")
        start_parts(ctx, 1)
        await ctx.flush()
        await (order if owner == "parent" else forever)(ctx)

    async def part(ctx, n):
        if n == 1:
            raise Reject("broken")
        await (order if owner == "child" else forever)(ctx)

    async with Bus(dsn, agents=[job(lead), child(part), *[witness([])] * is_handled]) as bus:
        task = await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        assert await replays(task)
        await sql.skip(600)
        await bus.run_until_idle()
        assert await sql.count("dead_letters") == 1
        assert await replays(task) == await replays(bus.task("c0")) == []
        (ending,) = await found(task, "timed_out")
    assert "cannot be reopened" in ending.text
    assert bool(ending.commands) == is_handled


async def test_a_dead_undo_is_named_with_what_it_holds_up_and_a_discard_lets_that_go_on(dsn, sql, cli):
    async def lead(ctx):
        await ctx.step("own", nothing, undo=Undo(what="own"))
        await ctx.join(start_parts(ctx, 1))

    async def on_undo(ctx, what):
        if what == "charge":
            await refuse(ctx, what)

    seen = []
    async with Bus(dsn, agents=[job(lead), child(order), witness(seen, on_undo)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert await found(task, "undo") == []
        await task.cancel()
        await bus.run_until_idle()
        (own, below), (dead,) = await found(task, "undo"), await found(task, "dead_letter")
        assert "held up until its children" in own.text
        assert "which undoes step 'charge', is a dead letter. It holds up the undo of 'reserve'." in below.text
        assert dead.commands[0].startswith("postbus replay --message postbus.undo:")
        assert "--deadline" not in dead.commands[0]
        standing = "SELECT status FROM postbus.undos ORDER BY position DESC"
        assert await sql.column(standing) == ["dead", "due", "due"]
        await cli.follow(dead.commands[-1])
        await bus.run_until_idle()
        assert await sql.column(standing) == ["discarded", "done", "done"]
        assert "2 undo messages: 1 handled, 1 discarded" in (await found(bus.task("c0"), "undo"))[0].text


async def test_an_undo_with_a_corrected_payload_is_followed_to_its_end(dsn, sql, cli):
    async def on_undo(ctx, what):
        if what == "charge":
            await refuse(ctx, what)

    async with Bus(dsn, agents=[job(order), witness([], on_undo)]) as bus:
        await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
        dead = await sql.value("SELECT message_id FROM postbus.undos WHERE status = 'dead'")
        await cli.ok("replay", "--message", dead, "--payload", '{"what": "mended"}')
        status, message_id = await sql.row("SELECT status, message_id FROM postbus.undos WHERE step = 'charge'")
        assert (status, message_id) == ("published", await sql.value("SELECT message_id FROM postbus.pending"))
        await bus.run_until_idle()
    assert await sql.column("SELECT status FROM postbus.undos") == ["done", "done"]


async def test_a_clean_up_and_an_undo_that_nobody_takes_ask_for_a_worker(dsn, sql):
    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        kinds = [each.kind for each in (await task.explain()).findings]
        assert kinds == ["cancelled", "undo", "no_worker", "clean_up"]
        assert "begins once its handlers have stopped" in (await found(task, "undo"))[0].text
        await bus.run_until_idle()
        (undo,), (unrouted,) = await found(task, "undo"), await found(task, "unrouted")
    assert "is unrouted" in undo.text
    assert undo.commands == unrouted.commands == ("postbus worker MODULE:BUS",)


async def test_a_dead_clean_up_is_replayed_by_itself(dsn, sql):
    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        await task.cancel()
        await sql.execute("SELECT postbus._end_unfinished(d, 'dead', NULL, 'OSError', NULL) FROM postbus._deliveries d")
        (dead,) = await found(task, "dead_letter")
    assert dead.text.startswith("Job failed to clean up after Go")
    assert dead.commands[0] == "postbus replay --message postbus.start:top --agent Job"


async def test_a_budget_after_a_halt_counts_from_the_halt(dsn, sql, cli):
    async def lead(ctx):
        await ctx.step("call", lambda: ctx.spend(tokens=90))
        await order(ctx)

    async def on_undo(ctx, what):
        ctx.spend(tokens=120)

    seen = []
    async with Bus(dsn, agents=[job(lead), witness(seen, on_undo)]) as bus:
        task = await bus.start(Go(), task_id="top", budget=Budget(tokens=100))
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
        (budget,) = await found(task, "budget")
        assert "tokens 120 of 100 since it was stopped" in budget.text
        assert (await cli.json("budget", "top"))["tokens"] == {"spent": 210, "limit": 100, "forgiven": 90}
        await cli.follow(budget.commands[0])
        await bus.run_until_idle()
    assert "reserve" in seen


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_one_stuck_child_of_ten_thousand_is_found_in_few_words(dsn, sql, cli):
    async with Bus(dsn, agents=[child(forever)]) as other:
        await other.run_until_idle()
    async with Bus(dsn, agents=[joining(10_000)]) as bus:
        task = await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        await until(lambda: sql.count("steps WHERE kind = 'join'"))
        await bus.task("c7777").pause()
    explained, shown = await cli.ok("explain", task.id), await cli.ok("show", task.id)
    assert "postbus resume c7777" in explained
    assert "one of 9,999 tasks" in explained
    assert "10,000 children: 1 paused, 9,999 running\n  c7777  paused" in shown
    assert len(explained) + len(shown) < 5000
