"""Limits that hold across all workers: concurrency, rate, priority and budgets."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Context, InvalidInput, PostbusError, Rate, handler
from tests.apps import long_jobs
from tests.support import running
from tests.support.jobs import Go, Note, Trace, job, until_suspended

APP = "tests.apps.long_jobs:bus"


async def test_concurrency_is_reached_and_never_passed_by_racing_workers(dsn, sql):
    inside, counts, full = set(), [], asyncio.Event()

    async def work(ctx):
        inside.add(ctx.message_id)
        counts.append(len(inside))
        if len(inside) == 4:
            full.set()
        await full.wait()
        await asyncio.sleep(0.005)
        inside.remove(ctx.message_id)

    agents = [job(work, concurrency=4)]
    async with running(Bus(dsn, agents=agents, concurrency=3)), running(Bus(dsn, agents=agents, concurrency=3)) as bus:
        await bus.publish_many([Go()] * 100)
        await sql.until_count("handled", 100)
    assert max(counts) == 4


async def test_no_period_holds_more_starts_than_the_rate(dsn, sql):
    async def work(ctx):
        pass

    agents = [job(work, rate=Rate(10, per=0.2))]
    async with running(Bus(dsn, agents=agents, concurrency=3)), running(Bus(dsn, agents=agents, concurrency=3)) as bus:
        await bus.publish_many([Go()] * 50)
        await sql.until_count("handled", 50)
    starts = await sql.column("SELECT started_at FROM postbus.handled ORDER BY 1")
    assert min((later - earlier).total_seconds() for earlier, later in zip(starts, starts[10:], strict=False)) >= 0.2


async def test_a_retry_counts_against_the_rate_and_the_limit_holds_up_no_other_agent(dsn, sql):
    async def work(ctx):
        raise RuntimeError("quota")

    async with running(Bus(dsn, agents=[job(work, rate=Rate(2, per=3600)), long_jobs.Witness], concurrency=1)) as bus:
        await bus.publish(Go())
        await sql.until_count("pending WHERE attempts = 2 AND status = 'ready'", 1)
        await bus.ask(Go(), to="Witness", timeout=30)
        assert await sql.count("failures") == 2
        await sql.skip(3600)
        await sql.until_count("dead_letters", 1)


async def test_concurrency_and_rate_hold_across_processes_and_a_kill(dsn, sql, workers):
    trace = Trace(workers.folder)
    victim = await workers.start(APP, "--concurrency", "2")
    async with Bus(dsn, agents=long_jobs.AGENTS) as bus:
        await bus.publish_many([Go(n=n) for n in range(12)], topic="metered")
        await sql.until_count("handled", 5)
        await bus.publish_many([Go()] * 10, topic="narrow")
        await trace.until(f"narrow {victim.pid}", 2)

        survivor = await workers.start(APP)
        assert await bus.ask(Go(), to="Witness", timeout=30) == survivor.pid
        assert await sql.count("pending WHERE status = 'running'") == 3

        victim.kill()
        await trace.until(f"narrow {survivor.pid}", 3)
        await bus.ask(Go(), to="Witness", timeout=30)
        assert await sql.count("pending WHERE status = 'running'") == 3
        assert len(trace.lines("metered")) == 5

        trace.open("narrow")
        await sql.skip(3600)
        await sql.until_count("handled WHERE agent <> 'Witness'", 20)
        await bus.ask(Go(), to="Witness", timeout=30)
    assert sorted(trace.lines("metered")) == [f"metered {n}" for n in range(10)]


async def test_higher_priority_goes_first_and_descendants_inherit_it(dsn):
    order = []

    class Second(Agent):
        @handler
        async def on_note(self, message: Note, ctx: Context):
            order.append(message.text)

    async def first(ctx):
        order.append(ctx.key)
        if ctx.key == "urgent":
            ctx.publish(Note(text="demoted"), priority=-100)
            ctx.publish(Note(text="inherited"))

    async with Bus(dsn, agents=[job(first), Second], concurrency=1) as bus:
        for key, priority in [("low", -1), ("plain 1", None), ("plain 2", 0), ("high", 5)]:
            await bus.publish(Go(), key=key, priority=priority)
        await bus.start(Go(), key="urgent", priority=100)
        await bus.run_until_idle()
    assert order == ["urgent", "inherited", "high", "plain 1", "plain 2", "low", "demoted"]


async def test_priority_acts_across_mailboxes_and_never_within_one(dsn):
    order = []

    class Nothing(BaseModel):
        pass

    class Keyed(Agent[Nothing], concurrency=1):
        @handler
        async def on_go(self, message: Go, ctx: Context):
            order.append((ctx.key, message.n))

    async with Bus(dsn, agents=[Keyed]) as bus:
        for key, priority in [("a", 0), ("a", 9), ("b", 5)]:
            await bus.publish(Go(n=priority), key=key, priority=priority)
        await bus.run_until_idle()
    assert order == [("b", 5), ("a", 0), ("a", 9)]


async def test_a_message_budget_pauses_an_endless_task_until_it_is_raised(dsn, sql):
    async def again(ctx):
        ctx.publish(Go())

    async with Bus(dsn, agents=[job(again)]) as bus:
        task = await bus.start(Go(), budget=Budget(messages=5))
        await bus.run_until_idle()
        assert (await task.status(), await sql.count("handled")) == ("paused", 5)
        with pytest.raises(PostbusError, match="budget is spent"):
            await task.resume()
        await task.set_budget(Budget(messages=8))
        await bus.run_until_idle()
        assert (await task.status(), await sql.count("handled")) == ("paused", 8)


async def test_a_message_budget_set_later_counts_what_came_before_and_counts_asks(dsn, sql):
    async def work(ctx):
        for n in range(10):
            await ctx.ask(Go(n=n), to=long_jobs.Witness)
            if n == 2:
                await ctx.wait_for("go")

    async with Bus(dsn, agents=[job(work), long_jobs.Witness]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.set_budget(Budget(messages=6))
        await task.signal("go")
        await bus.run_until_idle()
        assert await task.status() == "paused"
    assert await sql.count("handled WHERE agent = 'Witness'") == 5


@pytest.mark.parametrize(
    ("spent", "raised"),
    [
        (Budget(tokens=300), Budget(tokens=10_000)),
        (Budget(cost=0.3), Budget(cost=Decimal("9.99"))),
    ],
)
async def test_a_spent_budget_stops_the_next_step_and_repeats_none_once_raised(dsn, sql, spent, raised):
    calls = []

    async def work(ctx):
        def model(n):
            calls.append(n)
            ctx.spend(tokens=100, cost=0.1)

        for n in range(5):
            await ctx.step(f"model-{n}", model, n)
        ctx.complete()

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), budget=spent)
        await bus.run_until_idle()
        assert (await task.status(), calls) == ("paused", [0, 1, 2])
        await task.set_budget(raised)
        await bus.run_until_idle()
        assert (await task.status(), calls) == ("completed", [0, 1, 2, 3, 4])
    assert await sql.rows("SELECT tokens, cost FROM postbus.tasks") == [(500, Decimal("0.5"))]


async def test_failed_attempts_spend_too(dsn, sql):
    async def work(ctx):
        ctx.spend(tokens=100)
        raise RuntimeError("a bad answer")

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), budget=Budget(tokens=200))
        await bus.run_until_idle()
        assert (await task.status(), await sql.count("failures")) == ("paused", 2)


async def test_spending_beside_a_wait_is_counted(dsn, sql):
    async def work(ctx):
        async def model():
            await sql.until_count("steps", 1)
            ctx.spend(tokens=100)
            await asyncio.sleep(0.6)  # spans the wait's next look for its signal

        await asyncio.gather(ctx.wait_for("go"), ctx.step("model", model))

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    await until_suspended(sql)
    assert await sql.value("SELECT tokens FROM postbus.tasks") == 100


async def test_a_task_that_completes_with_its_last_token_is_completed(dsn):
    async def work(ctx):
        await ctx.step("model", lambda: ctx.spend(tokens=500))
        ctx.complete("done")

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        assert await (await bus.start(Go(), budget=Budget(tokens=100))).result(30) == "done"


async def test_raising_one_limit_lifts_neither_another_nor_a_persons_pause(dsn):
    async def work(ctx):
        ctx.spend(tokens=100, cost=1)
        ctx.publish(Go(), delay=3600)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), budget=Budget(tokens=100, cost=1))
        await bus.run_until_idle()
        await task.set_budget(Budget(tokens=1000))
        assert await task.status() == "paused"
        await task.pause()
        await task.set_budget(Budget(cost=10))
        assert await task.status() == "paused"
        await task.resume()
        assert await task.status() == "waiting"


async def test_senseless_limits_are_refused(dsn):
    for make in (lambda: Rate(0), lambda: Rate(1, per=0), lambda: Budget(tokens=0), lambda: Budget(cost=float("nan"))):
        with pytest.raises(InvalidInput):
            make()
    async with Bus(dsn) as bus:
        task = await bus.start(Go())
        with pytest.raises(InvalidInput, match="priority is 101"):
            await bus.publish(Go(), priority=101)
        for budget in (Budget(), 100):
            with pytest.raises(InvalidInput, match="budget"):
                await task.set_budget(budget)


async def test_a_killed_worker_neither_loses_nor_doubles_what_stored_steps_spent(dsn, sql, workers):
    trace = Trace(workers.folder)
    trace.open("job-one")
    victim = await workers.start(APP)
    async with Bus(dsn, agents=long_jobs.AGENTS) as bus:
        task = await bus.start(Go(), topic="pipeline", task_id="job", budget=Budget(tokens=1000))
        await trace.until("begin job-two")
        victim.kill()
        await task.set_budget(Budget(tokens=100))
        await workers.start(APP)
        await sql.until_count("pending WHERE status = 'paused'", 1)
        trace.open("job-two")
        await task.set_budget(Budget(tokens=1000))
        await task.result(30)
    assert await sql.value("SELECT tokens FROM postbus.tasks") == 200
    assert trace.lines("end") == ["end job-one", "end job-two"]
