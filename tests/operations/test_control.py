"""How tasks end, and what deadlines, cancel, pause and resume do to them."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from postbus import (
    Agent,
    Bus,
    Context,
    InvalidInput,
    NotFound,
    Reject,
    Retry,
    TaskFailed,
    TaskStalled,
    TaskTimedOut,
    handler,
)
from tests.apps import long_jobs
from tests.support import running
from tests.support.jobs import Go, Note, Trace, job, notes_sent, until_suspended

APP = "tests.apps.long_jobs:bus"


class Seen(BaseModel):
    texts: list[str] = []


class Desk(Agent[Seen]):
    @handler
    async def on_note(self, message: Note, ctx: Context):
        self.state.texts.append(message.text)
        if message.text == "wait":
            await ctx.wait_for("go")


async def desk(sql):
    return await sql.value("SELECT state -> 'texts' FROM postbus.agent_states WHERE agent = 'Desk'")


async def nothing(ctx):
    pass


async def test_the_first_outcome_wins_and_outstanding_deliveries_still_run(dsn, sql):
    async def work(ctx):
        if ctx.sender is None:
            ctx.publish(Go())
            ctx.publish(Note(text="afterwards"))
        if (ctx.task_id == "completed") == (ctx.sender is None):
            ctx.complete("the result")
            ctx.fail("too late")
        else:
            ctx.fail("the reason")
            ctx.complete("too late")

    async with Bus(dsn, agents=[job(work), Desk]) as bus:
        completed, failed = [await bus.start(Go(), task_id=id, key="k", deadline=60) for id in ("completed", "failed")]
        await bus.run_until_idle()
        assert [await completed.cancel(), await completed.pause(), await failed.cancel()] == [False] * 3
        await sql.skip(61)
        await bus.run_until_idle()
        assert await completed.result(30) == "the result"
        with pytest.raises(TaskFailed) as failure:
            await failed.result(30)
    assert (failure.value.status, failure.value.error) == ("failed", "the reason")
    assert await desk(sql) == ["afterwards", "afterwards"]
    assert await sql.count("messages WHERE sender = 'postbus'") == 0
    assert await sql.count("tasks WHERE finished_at IS NULL") == 0


async def test_the_outcome_of_a_failed_attempt_does_not_count(dsn):
    async def work(ctx):
        ctx.complete(ctx.attempt)
        if ctx.attempt == 1:
            raise RuntimeError("after complete")

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        assert await (await bus.start(Go())).result(30) == 2


async def test_each_status_means_what_it_says(dsn, sql):
    async def work(ctx):
        if ctx.task_id == "retrying":
            raise RuntimeError("later")
        if ctx.task_id == "delayed":
            ctx.publish(Go(), delay=3600)
        if ctx.task_id == "asking":
            await ctx.ask(Note(text="wait"), to=Desk)
        if ctx.task_id == "dead beside a wait" and ctx.sender is None:
            ctx.publish(Go())
            ctx.publish(Note(text="wait"))
        elif ctx.task_id.startswith("dead"):
            raise Reject("no")

    expected = {
        "retrying": "running",
        "delayed": "waiting",
        "asking": "waiting",
        "dead beside a wait": "waiting",
        "dead": "failed",
        "idle": "stalled",
    }
    async with Bus(dsn, agents=[job(work, retry=Retry(delay=3600)), Desk]) as bus:
        tasks = [await bus.start(Go(), task_id=id) for id in expected]
        assert {await task.status() for task in tasks} == {"running"}
        async with running(bus):
            await until_suspended(sql, 3)
            await sql.until_count("failures", 3)
            await sql.until_count("messages WHERE type = 'TaskStalled'", 1)
        assert {task.id: await task.status() for task in tasks} == expected
        with pytest.raises(TimeoutError, match="still stalled"):
            await bus.task("idle").result(0.05)
        with pytest.raises(TaskFailed, match="Job: Reject: no"):
            await bus.task("dead").result(30)


async def test_an_unknown_task_is_named_by_every_control(dsn):
    async with Bus(dsn) as bus:
        task = bus.task("typo")
        for call in (task.status, task.result, task.cancel, task.pause, task.resume):
            with pytest.raises(NotFound, match="no task 'typo'"):
                await call()


@pytest.mark.parametrize("ending", ["cancelled", "timed_out"])
async def test_ending_a_task_withdraws_its_deliveries_and_frees_their_mailboxes(dsn, sql, ending):
    async with Bus(dsn, agents=[Desk]) as bus:
        task = await bus.start(Note(text="wait"), key="k", deadline=timedelta(hours=1))
        await bus.publish(Note(text="parked"), key="k", task_id=task.id)
        await bus.publish(Note(text="delayed"), key="k", task_id=task.id, delay=86400)
        await bus.publish(Note(text="someone else's"), key="k")
        await bus.run_until_idle()
        await (task.cancel() if ending == "cancelled" else sql.skip(3601))
        await bus.run_until_idle()
        await bus.publish(Note(text="late"), key="k", task_id=task.id)
        await task.signal("go")
        await bus.run_until_idle()
        with pytest.raises(TaskFailed) as failure:
            await task.result(30)
    assert failure.value.status == ending
    assert await desk(sql) == ["someone else's"]
    assert await sql.column("SELECT reason FROM postbus.withdrawn") == 4 * [ending]
    assert await sql.column("SELECT status FROM postbus.steps") == ["abandoned"]


async def test_a_handler_that_ignores_its_cancellation_commits_nothing(dsn, sql):
    ignored = asyncio.Event()

    async def work(ctx):
        ctx.publish(Note(text="never"))
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            ignored.set()

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        task = await bus.start(Go())
        await sql.until_count("pending WHERE status = 'running'", 1)
        assert await task.cancel()
        await asyncio.wait_for(ignored.wait(), 30)
    assert await sql.count("handled") == 0
    assert await notes_sent(sql) == []


async def test_a_handler_that_ends_between_the_cancel_and_the_withdrawal_commits_nothing(dsn, sql):
    proceed = asyncio.Event()

    async def work(ctx):
        ctx.publish(Note(text="never"))
        await proceed.wait()

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        task = await bus.start(Go())
        await sql.until_count("pending WHERE status = 'running'", 1)
        await sql.execute("SELECT pg_advisory_lock(hashtext('postbus.task'), hashtext($1))", task.id)
        cancelling = asyncio.create_task(task.cancel())
        await sql.until_status(task, "cancelled")
        proceed.set()
        await sql.until_count("pending", 0)
        await sql.execute("SELECT pg_advisory_unlock_all()")
        await cancelling
    assert await notes_sent(sql) == []
    assert await sql.count("withdrawn") == 1


async def test_a_deadline_that_passed_while_no_worker_ran_starts_nothing(dsn, sql):
    started = []

    async def work(ctx):
        started.append(ctx.task_id)
        ctx.complete()

    async with Bus(dsn, agents=[job(work)]) as bus:
        late = await bus.start(Go(), deadline=60)
        await sql.skip(86400)
        timely = await bus.start(Go())
        async with sql.connection.transaction():  # holds the sweeper back, so that the claim comes first
            await sql.execute("SELECT FROM postbus._tasks WHERE task_id = $1 FOR KEY SHARE", late.id)
            async with running(bus):
                await timely.result(30)
        await bus.run_until_idle()
        assert await late.status() == "timed_out"
    assert started == [timely.id]


async def test_a_deadline_may_be_an_instant_if_it_has_a_time_zone(dsn, sql):
    instant = datetime(2040, 1, 1, tzinfo=UTC)
    async with Bus(dsn) as bus:
        await bus.start(Go(), deadline=instant)
        with pytest.raises(InvalidInput, match="no time zone"):
            await bus.start(Go(), deadline=instant.replace(tzinfo=None))
    assert await sql.column("SELECT deadline FROM postbus.tasks") == [instant]


async def test_a_time_out_is_published_once_and_a_coordinator_can_act_on_it(dsn, sql):
    class Coordinator(Agent[Seen], per="task"):
        @handler
        async def on_go(self, message: Go, ctx: Context):
            self.state.texts.append(ctx.task_id)
            ctx.send(Note(text="wait"), to=Desk)

        @handler
        async def on_timeout(self, message: TaskTimedOut, ctx: Context):
            ctx.send(Note(text=f"{message.task_id} had {self.state.texts}"), to=Desk, key="reports")

    agents = [Coordinator, Desk]
    async with running(Bus(dsn, agents=agents)), running(Bus(dsn, agents=agents)) as bus:
        tasks = [await bus.start(Go(), task_id=f"t{n}", deadline=3600) for n in range(10)]
        await until_suspended(sql, 10)
        await sql.skip(3601)
        await sql.until_count("handled WHERE key = 'reports'", 10)
        await bus.run_until_idle()
        assert {await task.status() for task in tasks} == {"timed_out"}
    assert sorted(await desk(sql)) == [f"t{n} had ['t{n}']" for n in range(10)]
    assert await sql.count("messages WHERE sender = 'postbus'") == 10


async def test_a_stall_is_published_once_and_a_coordinator_can_act_on_it(dsn, sql):
    class Coordinator(Agent[Seen], per="task"):
        @handler
        async def on_stall(self, message: TaskStalled, ctx: Context):
            if message.task_id == "rescued":
                ctx.complete("with what there is")
            else:
                ctx.publish(Go())

    async def fan_out(ctx):
        for _ in range(20 if ctx.sender is None else 0):
            ctx.publish(Go())

    agents = [Coordinator, job(fan_out)]
    async with running(Bus(dsn, agents=agents)), running(Bus(dsn, agents=agents)) as bus:
        rescued, hopeless = [await bus.start(Go(), task_id=id) for id in ("rescued", "hopeless")]
        assert await rescued.result(30) == "with what there is"
        await sql.until_count("handled WHERE task_id = 'hopeless'", 23)
        await bus.run_until_idle()
        assert await hopeless.status() == "stalled"
    stalls = await sql.column("SELECT task_id FROM postbus.messages WHERE type = 'TaskStalled' ORDER BY 1")
    assert stalls == ["hopeless", "rescued"]


async def test_a_task_whose_last_message_nobody_takes_is_reported_as_stalled(dsn, sql):
    async def work(ctx):
        ctx.publish(Note(text="for nobody"))

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert await task.status() == "stalled"
    assert await sql.count("messages WHERE type = 'TaskStalled'") == 1
    assert await sql.column("SELECT type FROM postbus.unrouted") == ["Note"]


async def test_a_paused_tasks_unstarted_deliveries_block_nobody_and_keep_their_order(dsn, sql):
    async with Bus(dsn, agents=[Desk]) as bus:
        task = await bus.start(Note(text="paused 1"), key="k")
        await bus.publish_many([Note(text="paused 2"), Note(text="paused 3")], key="k", task_id=task.id)
        await bus.publish(Note(text="other"), key="k")
        assert await task.pause()
        await bus.run_until_idle()
        assert await task.status() == "paused"
        assert await desk(sql) == ["other"]
        assert await sql.column("SELECT status FROM postbus.pending") == 3 * ["paused"]
        assert [await task.resume(), await task.resume()] == [True, False]
        await bus.run_until_idle()
    assert await desk(sql) == ["other", "paused 1", "paused 2", "paused 3"]


async def test_a_signal_to_a_paused_task_is_taken_when_it_resumes(dsn, sql):
    async with Bus(dsn, agents=[Desk]) as bus:
        task = await bus.start(Note(text="wait"))
        await bus.run_until_idle()
        await task.pause()
        await task.signal("go")
        await bus.run_until_idle()
        assert await desk(sql) is None
        await task.resume()
        await bus.run_until_idle()
    assert await desk(sql) == ["wait"]


async def test_a_paused_task_can_be_cancelled_and_can_time_out(dsn, sql):
    async with Bus(dsn, agents=[job(nothing)]) as bus:
        tasks = [await bus.start(Go(), deadline=60) for _ in range(2)]
        for task in tasks:
            await task.pause()
        await bus.run_until_idle()
        await tasks[0].cancel()
        await sql.skip(61)
        await bus.run_until_idle()
        assert [await task.status() for task in tasks] == ["cancelled", "timed_out"]
    assert (await sql.count("withdrawn"), await sql.count("handled")) == (2, 0)


async def test_pausing_and_resuming_under_load_loses_and_repeats_nothing(dsn, sql):
    calls = []

    async def work(ctx):
        for n in range(5):
            await ctx.step(f"step-{n}", calls.append, (ctx.message_id, n))

    agents = [job(work)]
    async with running(Bus(dsn, agents=agents, concurrency=5)), running(Bus(dsn, agents=agents, concurrency=5)) as bus:
        await bus.publish_many([Go()] * 100, task_id="busy")
        for _ in range(20):
            await bus.task("busy").pause()
            await bus.task("busy").resume()
        await sql.until_count("handled", 100)
    assert len(calls) == len(set(calls)) == 500


async def test_cancel_deadline_and_pause_reach_handlers_in_another_process(dsn, sql, workers):
    trace = Trace(workers.folder)
    await workers.start(APP)
    async with Bus(dsn, agents=long_jobs.AGENTS) as bus:
        cancelled, paused = [await bus.start(Go(), topic="pipeline", task_id=id) for id in ("cancelled", "paused")]
        await bus.start(Go(), topic="pipeline", task_id="late", deadline=3600)
        await trace.until("begin", 3)

        await paused.pause()
        await cancelled.cancel()
        await trace.until("cancelled cancelled-one")  # the worker has heard of the earlier pause too
        trace.open("paused-one")
        await sql.until_count("pending WHERE status = 'paused'", 1)
        assert await sql.column("SELECT name FROM postbus.steps") == ["one"]

        await sql.skip(3601)
        await trace.until("cancelled late-one")
        await trace.until("timed out late")

        assert trace.lines("begin paused") == ["begin paused-one"]
        trace.open("paused-two")
        await paused.resume()
        assert await paused.result(30) == 1
    assert trace.lines("begin paused") == ["begin paused-one", "begin paused-two"]
    assert await notes_sent(sql) == ["paused"]
    assert await sql.count("failures") == 0


async def test_cancel_deadline_and_pause_hold_when_the_worker_is_killed(dsn, sql, workers):
    trace = Trace(workers.folder)
    victim = await workers.start(APP)
    async with Bus(dsn, agents=long_jobs.AGENTS) as bus:
        cancelled, paused = [await bus.start(Go(), topic="pipeline", task_id=id) for id in ("cancelled", "paused")]
        late = await bus.start(Go(), topic="pipeline", task_id="late", deadline=3600)
        await trace.until("begin", 3)
        await paused.pause()
        victim.kill()
        await victim.wait()
        await cancelled.cancel()
        await sql.skip(3601)
        await workers.start(APP)
        await sql.until_count("pending WHERE status = 'paused'", 1)
        await sql.until_count("handled WHERE task_id = 'late'", 1)
        assert [await task.status() for task in (cancelled, paused, late)] == ["cancelled", "paused", "timed_out"]
        assert len(trace.lines("begin")) == 3

        for gate in ("paused-one", "paused-two"):
            trace.open(gate)
        await paused.resume()
        assert await paused.result(30) == 1
    assert trace.lines("timed out") == ["timed out late"]
    assert await notes_sent(sql) == ["paused"]
