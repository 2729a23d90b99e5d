"""Branches of a handler whose timing, or order of starting, differs from one run to the next."""

import asyncio
from contextlib import suppress

import pytest

from postbus import Bus, Context, Retry, handler
from postbus._engine.run import Run
from tests.support import running, until
from tests.support.jobs import Go, dead_letter, job
from tests.support.reruns import Echo, Echoer


async def result_of(dsn, work):
    async with running(Bus(dsn, agents=[job(work)])) as bus:
        return await (await bus.start(Go())).result(20)


async def echo(value):
    return value


def run_again(ctx):
    if ctx.attempt == 1:
        raise RuntimeError("Once more.")


@pytest.mark.parametrize("collect", [list, iter])
async def test_as_completed_gives_each_coroutine_the_same_place_in_every_run(collect, dsn):
    spare = []

    async def work(ctx):
        async def part(n):
            await ctx.step(f"part-{n}", echo, str(ctx.uuid()))
            return n

        # It makes a set of them, whose order goes by their addresses.
        spare.extend(coroutines := [part(n) for n in range(20)])
        order = [await each for each in asyncio.as_completed(collect(coroutines))]
        await ctx.step("order", echo, order)
        run_again(ctx)
        ctx.complete(sorted(order))

    assert await result_of(dsn, work) == list(range(20))


async def test_a_timer_that_runs_out_early_in_a_later_run_waits_for_its_turn(dsn):
    orders = []

    async def work(ctx):
        orders.append(order := [])

        async def punctual():
            await asyncio.sleep(0 if ctx.attempt == 1 else 0.2)
            order.append(await ctx.step("punctual", echo, "step"))

        async def overdue():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None if ctx.attempt == 1 else 0.01) as timer:
                    await ctx.step("endless", run_out_later, timer)
            order.append("timer")

        async def run_out_later(timer):
            await until(lambda: order)
            timer.reschedule(0)
            await asyncio.Future()

        await asyncio.gather(punctual(), overdue())
        await ctx.step("after", echo, 1)
        run_again(ctx)
        ctx.complete()

    await result_of(dsn, work)
    assert orders == [["step", "timer"]] * 2


@pytest.mark.parametrize("by", ["timeout", "wait_for"])
async def test_a_timer_does_not_take_the_place_of_a_stored_result(dsn, by):
    async def work(ctx):
        first_is_done = asyncio.Event()

        async def straggler():
            await asyncio.sleep(0 if ctx.attempt == 1 else 0.1)
            await ctx.step("first", echo, 1)
            first_is_done.set()

        async def in_time():
            if ctx.attempt == 1:
                await first_is_done.wait()
            seconds = 30 if ctx.attempt == 1 else 0.01
            with suppress(TimeoutError):
                if by == "wait_for":
                    return await asyncio.wait_for(ctx.step("second", echo, "in time"), seconds)
                async with asyncio.timeout(seconds):
                    return await ctx.step("second", echo, "in time")

        straggling = asyncio.create_task(straggler())
        result = await asyncio.create_task(in_time())
        straggling.cancel()
        run_again(ctx)
        ctx.complete(result)

    assert await result_of(dsn, work) == "in time"


async def test_a_timer_that_is_set_after_a_race_is_not_blamed_for_its_losers(dsn):
    async def work(ctx):
        winner, loser = (asyncio.create_task(ctx.step(name, echo, name)) for name in ("winner", "loser"))
        await asyncio.wait([winner, loser] if ctx.attempt == 1 else [winner])
        loser.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.step("endless", asyncio.sleep, 3000), 1e-6)
        run_again(ctx)
        ctx.complete(winner.result())

    assert await result_of(dsn, work) == "winner"


@pytest.mark.parametrize("by", ["timeout", "wait_for"])
async def test_a_timer_in_the_clean_up_of_a_cancelled_branch_waits_for_its_turn_too(dsn, by):
    orders = []

    async def work(ctx):
        orders.append(order := [])

        async def punctual():
            await asyncio.sleep(0 if ctx.attempt == 1 else 0.2)
            order.append(await ctx.step("punctual", echo, "step"))

        async def clean_up_in_time():
            if by == "wait_for":
                await asyncio.wait_for(ctx.sleep(3000), 0.01)
            async with asyncio.timeout(0.01):
                await ctx.sleep(3000)

        async def cancelled():
            asyncio.current_task().cancel()
            try:
                await asyncio.Future()
            finally:
                await until(lambda: order or ctx.attempt > 1)
                with pytest.raises(TimeoutError):
                    await clean_up_in_time()
                order.append("timer")

        await asyncio.wait([asyncio.create_task(punctual()), asyncio.create_task(cancelled())])
        await ctx.step("after", echo, 1)
        run_again(ctx)
        ctx.complete()

    await result_of(dsn, work)
    assert orders == [["step", "timer"]] * 2


@pytest.mark.parametrize("kind", ["sleep", "signal"])
async def test_a_wait_that_is_cancelled_as_it_ends_has_one_place_in_its_steps_later_attempts(dsn, monkeypatch, kind):
    orders, doomed, store = [], [], Run.store

    def store_and_cancel(run, write):
        if write.kind == kind and write.seen and doomed:
            asyncio.get_running_loop().call_soon(doomed.pop().cancel)
        return store(run, write)

    async def work(ctx):
        async def waiter(order):
            await asyncio.sleep(0.2 if ctx.attempt == 1 else 0)
            with suppress(TimeoutError):
                await (ctx.sleep(0) if kind == "sleep" else ctx.wait_for("never", timeout=0))
            order.append("wait")

        async def attempt():
            orders.append(order := [])
            waiting = asyncio.create_task(waiter(order))
            if len(orders) == 1:
                doomed.append(waiting)
            else:
                order.append(await ctx.step("quick", echo, "step"))
            await asyncio.wait([waiting])
            if ctx.attempt == 1:
                raise ConnectionError

        await ctx.step("outer", attempt, retry=Retry(attempts=2, delay=0))
        ctx.complete()

    monkeypatch.setattr(Run, "store", store_and_cancel)
    await result_of(dsn, work)
    assert orders == [[], ["wait", "step"], ["wait", "step"]]


async def test_a_timer_that_runs_out_while_a_result_is_stored_comes_after_it_in_every_run(dsn):
    orders = []

    async def work(ctx):
        orders.append(order := [])
        timer = asyncio.timeout(30)

        async def overdue():
            with pytest.raises(TimeoutError):
                async with timer:
                    await ctx.step("endless", asyncio.sleep, 600)
            order.append("timer")

        async def run_out():
            timer.reschedule(0)
            return "step"

        async def punctual():
            order.append(await ctx.step("punctual", run_out))

        await asyncio.gather(overdue(), punctual())
        await ctx.step("after", echo, 1)
        run_again(ctx)
        ctx.complete()

    await result_of(dsn, work)
    assert orders == [["step", "timer"]] * 2


async def test_a_wait_that_ends_while_its_handler_is_being_suspended_still_wakes_it(dsn):
    runs = []

    async def work(ctx):
        runs.append(waiting := asyncio.create_task(ctx.wait_for("go")))
        try:
            ctx.complete(await asyncio.shield(waiting))
        finally:
            if not waiting.done():  # a clean-up that takes its time
                await bus.task(ctx.task_id).signal("go", "gone")
                await asyncio.wait([waiting])

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        assert await (await bus.start(Go())).result(10) == "gone"
    assert len(runs) == 2


@pytest.mark.parametrize("is_timer", [False, True])
async def test_an_interrupted_run_lets_no_error_overtake_the_result_that_it_was_cut_at(is_timer, dsn):
    winners = []

    async def fail(timer):
        if is_timer:
            timer.reschedule(0)
            await asyncio.Future()
        raise ValueError

    async def work(ctx):
        async def second():
            async with asyncio.timeout(30) as timer:
                await ctx.step("second", fail, timer)

        tasks = [asyncio.create_task(ctx.step("first", echo, 1)), asyncio.create_task(second())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append(tasks.index(*done))
        await asyncio.gather(*tasks, return_exceptions=True)
        ctx.complete()

    bus = Bus(dsn, agents=[job(work)])
    bus._cuts_short = True
    async with running(bus):
        await (await bus.start(Go())).result(20)
    assert set(winners) == {0}


@pytest.mark.parametrize("cleans_up", [False, True])
async def test_a_loser_that_is_cancelled_sooner_in_a_later_run_owes_no_step(cleans_up, dsn, sql):
    async def work(ctx):
        async def winner():
            await ctx.step("winner", echo, 1)

        async def loser():
            try:
                await asyncio.sleep(0 if ctx.attempt == 1 else 600)
                await ctx.step("loser", echo, 2)
            finally:
                if cleans_up and ctx.attempt > 1:
                    await ctx.step("clean up", echo, 3)

        tasks = [asyncio.create_task(winner()), asyncio.create_task(loser())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        run_again(ctx)  # as a crash would, before the cancellation is stored
        tasks[1].cancel()
        await asyncio.wait(tasks)
        ctx.complete(await ctx.step("after", echo, "done"))

    assert await result_of(dsn, work) == "done"
    assert await sql.count("steps WHERE name = 'loser'") == 1


@pytest.mark.parametrize("varies", [False, True])
async def test_a_loser_that_is_cancelled_before_its_stored_ask_sends_the_ask_of_its_clean_up_once(varies, dsn, sql):
    async def work(ctx):
        def ask(text):
            return ctx.ask(Echo(text=text), to=Echoer)

        async def loser():
            try:
                await asyncio.sleep(0 if ctx.attempt == 1 else 600)
                await ask("work")
                await asyncio.Future()
            finally:
                if ctx.attempt > 1:
                    await ask(f"clean up {ctx.attempt if varies else ''}")

        async def winner():
            await ctx.step("winner", until, has_asked, returns=bool)

        async def has_asked():
            return bool(await ctx.fetch("SELECT FROM postbus.messages WHERE type = 'Echo'"))

        tasks = [asyncio.create_task(winner()), asyncio.create_task(loser())]
        await tasks[0]
        run_again(ctx)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        if ctx.attempt == 2:
            raise ConnectionError
        ctx.complete()

    class Slow(Echoer, name="Echoer"):
        @handler(topic="unused")
        async def on_echo(self, message: Echo, ctx: Context) -> str:
            await ctx.sleep(600 if message.text == "work" else 0)
            return message.text

    async with running(Bus(dsn, agents=[job(work), Slow])) as bus:
        task = await bus.start(Go())
        if varies:
            assert "Diverged" in (await dead_letter(sql))["error"]
        else:
            await task.result(20)
    assert await sql.count("messages WHERE payload ->> 'text' LIKE 'clean up%'") == 1


async def test_a_branch_that_is_left_running_may_come_to_its_step_after_the_handler_has_returned(dsn):
    branches = []

    async def work(ctx):
        async def late():
            await asyncio.sleep(0 if ctx.attempt == 1 else 0.1)
            await ctx.step("late", echo, 2)

        branches.append(asyncio.create_task(late()))
        ctx.complete(await ctx.step("early", echo, "done"))
        run_again(ctx)

    assert await result_of(dsn, work) == "done"


async def test_a_step_is_tried_again_only_once_the_steps_inside_it_have_finished(dsn):
    calls = []

    async def slow():
        calls.append("slow")
        await asyncio.sleep(0.2)

    async def flaky():
        calls.append("flaky")
        if calls.count("flaky") == 1:
            raise ValueError

    async def work(ctx):
        async def chain():
            await ctx.step("slow", slow, once=True)
            await ctx.step("next", calls.append, "next")

        async def outer():
            await asyncio.gather(chain(), ctx.step("flaky", flaky))

        await ctx.step("outer", outer, retry=Retry(delay=0.01))
        ctx.complete()

    await result_of(dsn, work)
    assert sorted(calls) == ["flaky", "flaky", "next", "slow"]


async def test_no_outcome_overtakes_a_cancellation_on_its_way_out_of_nested_steps(dsn):
    orders, inside = [], asyncio.Event()

    async def work(ctx):
        orders.append(order := [])

        async def nested(depth):
            if depth:
                return await ctx.step(f"nested-{depth}", nested, depth - 1)
            inside.set()
            return await asyncio.Future()

        async def race():
            loser = asyncio.create_task(nested(10))
            await ctx.step("winner", inside.wait)
            loser.cancel()
            await asyncio.wait([loser])
            order.append("race")

        async def other():
            await ctx.step("other", inside.wait)
            order.append("other")

        await asyncio.gather(race(), other())
        await ctx.step("after", echo, 1)
        run_again(ctx)
        ctx.complete()

    await result_of(dsn, work)
    assert orders == [["race", "other"]] * 2


async def test_the_next_attempt_of_a_step_may_use_the_name_of_a_loser_that_never_began(dsn):
    attempts = []

    async def work(ctx):
        async def outer():
            attempts.append(ctx.attempt)
            tasks = [asyncio.create_task(ctx.step("winner", echo, 1))]
            if len(attempts) > 1:  # so it is held back until the stored winner is handed over
                tasks.append(asyncio.create_task(ctx.step("loser", echo, 2)))
            await tasks[0]
            tasks[-1].cancel()
            await asyncio.wait(tasks)
            if len(attempts) < 3:
                raise ValueError
            return tasks[-1].cancelled()

        ctx.complete(await ctx.step("outer", outer, retry=Retry(delay=0.01)))

    assert await result_of(dsn, work) is True


async def test_a_timer_that_runs_out_while_an_error_is_stored_is_stored_too(dsn):
    async def fail():
        raise ValueError

    async def work(ctx):
        async def branch():
            with pytest.raises(ValueError):
                await ctx.step("failing", fail)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0 if ctx.attempt == 1 else 30):
                    await ctx.wait_for("never")
            ctx.complete(await ctx.step("after", echo, "done"))

        await asyncio.gather(branch())
        run_again(ctx)

    assert await result_of(dsn, work) == "done"


async def test_a_timer_that_runs_out_during_the_search_for_a_stored_entry_fires_at_the_next_wait(story):
    async def old(ctx):
        await ctx.ask(Echo(text="old"), to=Echoer)
        await ctx.wait_for("go")

    async def new(ctx):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await ctx.ask(Echo(text="new"), to=Echoer)
                await ctx.wait_for("never")
        ctx.complete("timed out")

    def in_a_branch(body):
        async def branch(ctx):
            await body(ctx)

        async def work(ctx):
            await asyncio.gather(branch(ctx))

        return work

    await story.run(in_a_branch(old))
    assert await story.run(in_a_branch(new), "go", version="2") == "timed out"
