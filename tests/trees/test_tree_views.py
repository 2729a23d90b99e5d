"""Show, the lists, the controls and the overview know the tree, on the command line and over HTTP."""

import pytest

from postbus import Budget, Bus, Reject
from tests.docs.test_cookbook import RECIPES
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture, ok, refused  # noqa: F401
from tests.support.trees import Undo, child, forever, start_parts, statuses, witness

PROGRESS = '{"z": "<b>\\u001b[31m", "a": 12345678901234567890}'


async def part(ctx, n):
    await ctx.step("call", lambda: ctx.spend(tokens=10, cost=0.5))
    return await forever(ctx) if n else n


async def lead(ctx):
    await ctx.step("plan", lambda: ctx.spend(tokens=7), undo=Undo(what="plan"))
    await ctx.join(start_parts(ctx, 3), at_least=2)


async def leave_children(ctx):
    start_parts(ctx, 3)
    ctx.complete()


@pytest.fixture
async def tree(dsn, sql):
    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        task = await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        await sql.execute("INSERT INTO postbus._progress VALUES ('c1', now(), $1)", PROGRESS)
        yield task


async def test_show_has_the_parent_children_spending_join_and_undo(tree, cli, api):
    text = await cli.ok("show", "top")
    assert "37 tokens, cost 1.5 with its descendants; 7 tokens, cost 0 by itself" in text
    assert "for 2 of 3 tasks: 2 waiting, 1 completed; yet to end: 'c1', 'c2'" in text
    assert f"3 children: 2 waiting, 1 completed\n  c1  waiting  Part  10 tokens, cost 0.5  {PROGRESS}\n" in text
    assert '  plan  stored  Undo  {"what":"plan"}' in text
    assert "  parent   top\n" in await cli.ok("show", "c1")
    for shown in (await cli.json("show", "top"), ok(await api.get("/api/tasks/top"))):
        assert (shown["tokens"], shown["own_tokens"], shown["parent_id"]) == (37, 7, None)
        assert shown["children"]["counts"] == {"waiting": 2, "completed": 1}
        assert [(undo["step"], undo["status"]) for undo in shown["undos"]] == [("plan", "stored")]
        assert shown["messages"][0]["deliveries"][0]["steps"][-1]["join"]["pending"] == ["c1", "c2"]
    assert (await cli.json("show", "c1"))["progress"]["a"] == 12345678901234567890
    assert PROGRESS in (await api.get("/api/tasks/c1")).text


async def test_the_cookbook_prints_the_tree(tree, sql):
    rows = await sql.rows(RECIPES["A task with its descendants"].replace("job-42", "top"))
    assert [row[:4] for row in rows[:2]] == [("top", "waiting", 37, 7), ("  c0", "completed", 10, 10)]


async def test_lists_have_parents_and_progress_and_filter_by_them(tree, sql, cli, api):
    async def listed(**filters):
        return sorted(task["task_id"] for task in ok(await api.get("/api/tasks", params=filters))["items"])

    assert await listed(roots=True) == [task["task_id"] for task in await cli.json("tasks", "--roots")] == ["top"]
    assert await listed(parent_id="top", status="waiting") == ["c1", "c2"]
    assert PROGRESS in (await api.get("/api/tasks")).text
    assert "not both" in refused(await api.get("/api/tasks?roots=true&parent_id=top"))
    children = await cli.ok("tasks", "--parent", "top")
    assert children.split()[:5] == ["TASK", "STATUS", "CREATED", "PARENT", "PROGRESS"]
    assert PROGRESS in children
    assert "PARENT" not in await cli.ok("tasks", "--roots")
    await tree.pause()
    paused = sorted(id for id, status in (await statuses(sql)).items() if status == "paused")
    assert await listed(status="paused") == paused == ["c1", "c2", "top"]


@pytest.mark.parametrize("how", [["top"], ["--status", "completed", "--yes"]])
async def test_what_a_completed_task_has_outstanding_is_paused_and_cancelled(dsn, sql, cli, how):
    async with Bus(dsn, agents=[job(leave_children), child(part)]) as bus:
        await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
        assert "stays completed, and its outstanding work is paused" in await cli.ok("pause", "top")
        assert "Resumed" in await cli.ok("resume", "top")
        assert await cli.ok("cancel", *how) == "Stopped what was outstanding of task 'top', which stays completed.\n"
        await bus.run_until_idle()
    assert await statuses(sql) == {"top": "completed", "c0": "completed", "c1": "cancelled", "c2": "cancelled"}
    assert "stays completed" in await cli.fails("cancel", "top")
    assert "was outstanding of it was cancelled" in await cli.ok("explain", "top")


async def test_the_overview_lists_the_completed_task_that_pauses_its_children_and_not_them(dsn, api):
    async def overspend(ctx):
        ctx.spend(tokens=100)
        if ctx.task_id == "top":
            start_parts(ctx, 3)
        ctx.complete()

    async with Bus(dsn, agents=[job(overspend), child(part)]) as bus:
        for task_id in ("top", "childless"):
            await bus.start(Go(), task_id=task_id, budget=Budget(tokens=50))
        await bus.run_until_idle()
    stuck = ok(await api.get("/dashboard/overview"))["stuck"]
    assert [(task["task_id"], task["holds_work"], task["over_budget"]) for task in stuck] == [("top", True, True)]


async def test_the_overview_lists_a_cancelled_task_until_its_undo_is_done(tree, dsn, sql, api, cli):
    async def troubles():
        stuck = ok(await api.get("/dashboard/overview"))["stuck"]
        return {task["task_id"]: task["undo"] or task["unserved_agent"] for task in stuck}

    async def refuse(ctx, what):
        raise Reject("The bank is closed.")

    await tree.cancel()
    assert await troubles() == {"top": "Job", "c1": "Child", "c2": "Child"}
    for agents, trouble in (([job(lead), child(part)], "unrouted"), ([witness([], refuse)], "dead")):
        async with Bus(dsn, agents=agents) as bus:
            await bus.run_until_idle()
        assert await troubles() == {"top": trouble}
    await sql.skip(9 * 86400)
    assert await troubles() == {"top": "dead"}
    await cli.ok("discard", "top")
    assert await troubles() == {}
