"""Prune takes a tree whole, or leaves it whole."""

from datetime import timedelta

import pytest

from postbus import Bus, Reject
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus.recovery.prune import passes
from tests.support.jobs import Go, job
from tests.support.trees import Part, Undo, child, forever, start_parts, statuses, witness

ORPHANS = "_tasks t WHERE parent_id > '' AND NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = t.parent_id)"


def prune(db, **options):
    return passes.prune(db, timedelta(0), **options)


@pytest.fixture
async def db(dsn):
    async with Database(Dsn.resolve(dsn), 2) as db:
        yield db


async def leave_children(ctx):
    start_parts(ctx, 3)
    ctx.complete()


@pytest.fixture(params=["at once", "in parts"])
def _either_way(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr(passes, "_TASKS_A_BATCH", 2)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(("how", "reason"), [("wait", "unfinished"), ("die", "dead_letters")])
async def test_one_grandchild_keeps_the_whole_tree(dsn, sql, db, how, reason):
    async def part(ctx, n):
        if n == 1:
            ctx.start(Part(n=9), to="Child", task_id="deep")
        if n == 9:
            if how == "die":
                raise Reject("broken")
            await forever(ctx)

    async with Bus(dsn, agents=[job(leave_children), child(part)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
        pruned = await prune(db)
        assert (pruned.tasks, pruned.kept_tasks) == (0, {reason: 5})
        await bus.task("deep").cancel()
        await bus.run_until_idle()
    await sql.execute("INSERT INTO postbus._progress VALUES ('deep', now(), '1')")
    assert (await prune(db, dry_run=True)).tasks == (await prune(db)).tasks == 5
    assert await sql.count("tasks") == await sql.count("messages") == await sql.count("_progress") == 0


@pytest.mark.usefixtures("_either_way")
async def test_a_locked_child_is_left_with_its_ancestors(dsn, sql, db, monkeypatch):
    async def part(ctx, n):
        pass

    monkeypatch.setattr(passes, "_PAUSES", (0,))
    async with Bus(dsn, agents=[job(leave_children), child(part)]) as bus:
        await bus.start(Go(), task_id="top")
        await bus.run_until_idle()
    async with sql.connection.transaction():
        await sql.execute("SELECT FROM postbus._tasks WHERE task_id = 'c0' FOR SHARE")
        pruned = await prune(db)
    assert {"top", "c0"} <= set(left := await statuses(sql))
    assert (pruned.tasks, pruned.kept_tasks) == (4 - len(left), {"busy": len(left)})
    await prune(db)
    assert await statuses(sql) == {}


async def test_a_task_that_a_join_has_counted_stays_until_the_join_has_read_it(dsn, sql, db):
    async def lead(ctx):
        ctx.complete((await ctx.join(["c0", "c1"])).results)

    async def part(ctx, n):
        return await ctx.wait_for("go") if n else "early"

    async with Bus(dsn, agents=[job(lead), child(part)]) as bus:
        _, late = [await bus.start(Part(n=n), to="Child", task_id=f"c{n}") for n in range(2)]
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert (await prune(db)).kept_tasks == {"in_use": 1, "unfinished": 2}
        await late.signal("go", "late")
        await bus.run_until_idle()
        assert await task.result() == {"c0": "early", "c1": "late"}
    assert (await prune(db)).tasks == 3
    assert await sql.count("_joins") == 0


@pytest.mark.parametrize("undo", ["dead_letters", "unrouted", "handled", "none"])
async def test_an_undo_keeps_its_tree_until_it_is_handled_and_a_time_out_while_it_can_be_reopened(dsn, sql, db, undo):
    async def lead(ctx):
        await ctx.step("own", lambda: None, undo=None if undo == "none" else Undo(what="own"))
        await ctx.join(start_parts(ctx, 1))

    async def part(ctx, n):
        await ctx.step("charge", lambda: None, undo=None if undo == "none" else Undo(what="charge"))
        await forever(ctx)

    async def on_undo(ctx, what):
        if undo == "dead_letters":
            raise Reject("The bank is closed.")

    async with Bus(dsn, agents=[job(lead), child(part), *[witness([], on_undo)] * (undo != "unrouted")]) as bus:
        await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
    reason = {"handled": None, "none": "timed_out"}.get(undo, undo)
    if reason:
        assert (await prune(db)).kept_tasks == {reason: 2}
    assert (await prune(db, **{reason: True} if reason else {})).tasks == 2
    assert await sql.count("_undos") == 0


async def test_a_task_whose_undo_the_sweeper_has_yet_to_publish_stays(dsn, sql, db):
    async def lead(ctx):
        await ctx.step("charge", lambda: None, undo=Undo(what="charge"))

    async with Bus(dsn, agents=[job(lead)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
    assert await sql.count("pending") == 0
    assert (await prune(db, dead_letters=True, timed_out=True, unrouted=True)).kept_tasks == {"unfinished": 1}


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_a_tree_with_more_tasks_than_postgres_has_locks_goes_with_no_orphan_on_the_way(sql, db):
    await sql.execute("""
        INSERT INTO postbus._tasks (task_id, key, created_at, finished_at, outcome, parent_id, ancestors)
        SELECT 't' || n, '', now(), now(), 'completed', line[cardinality(line)], line
        FROM generate_series(0, 30000) n, LATERAL (
            SELECT CASE WHEN n > 100 THEN ARRAY['t0', 't' || n % 100 + 1] WHEN n > 0 THEN '{t0}' END AS line) l
    """)
    left = []

    async def look(_):
        if (count := await sql.count("_tasks")) not in left:
            left.append(count)
            assert await sql.count(ORPHANS) == 0

    assert (await prune(db, on_batch=look)).tasks == 30001
    assert len(left) > 100
