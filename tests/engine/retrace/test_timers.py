"""Timers that live in memory keep their place in the order of outcomes, whatever the clock says in a later run."""

import asyncio
import sys
from contextlib import suppress

import anyio
import pytest

from postbus import Reject
from tests.support import until

SHORT, LONG = 0.01, 50


async def by_timeout(work, seconds):
    async with asyncio.timeout(seconds):
        return await work()


async def by_wait_for(work, seconds):
    return await asyncio.wait_for(work(), seconds)


async def by_fail_after(work, seconds):
    with anyio.fail_after(seconds):
        return await work()


async def by_move_on_after(work, seconds):
    with anyio.move_on_after(seconds):
        return await work()
    raise TimeoutError


async def by_wait(work, seconds):
    await asyncio.wait([task := asyncio.create_task(work())], timeout=seconds)
    if task.cancel():
        raise TimeoutError
    return task.result()


async def by_as_completed(work, seconds):
    for each in asyncio.as_completed([task := asyncio.create_task(work())], timeout=seconds):
        try:
            return await each
        finally:
            task.cancel()
    return None


async def by_a_sleeping_task(work, seconds):
    racers = [task := asyncio.create_task(work()), asyncio.create_task(asyncio.sleep(seconds))]
    await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    racers[1].cancel()
    if task.cancel():
        raise TimeoutError
    return task.result()


async def from_far_above(work, seconds):
    async def group():
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(work())
        return task.result()

    async with asyncio.timeout(seconds):
        return (await asyncio.gather(group()))[0]


TIMERS = [
    by_timeout,
    by_wait_for,
    by_fail_after,
    by_move_on_after,
    by_wait,
    by_as_completed,
    by_a_sleeping_task,
    from_far_above,
]


async def echo(value):
    return value


async def outlast_a_short_timer():
    """The loop runs its timers by their deadlines, so one that was set by now is due before this ends."""
    await asyncio.sleep(SHORT * 2)
    await asyncio.sleep(SHORT * 8)


async def orders_of(story, *branches):
    """Runs the branches side by side, twice. Each gets the context, the order so far, and whether this is the rerun."""
    orders = []

    async def work(ctx):
        orders.append(order := [])

        async def run(branch):
            try:
                order.append(await branch(ctx, order, ctx.attempt > 1))
            except TimeoutError:
                order.append("timer")

        await asyncio.gather(*map(run, branches))
        await ctx.step("after", echo, 1)
        if ctx.attempt == 1:
            raise RuntimeError("Once more.")
        ctx.complete()

    await story.to_the_end(work)
    return orders


async def first_but_late_in_the_rerun(ctx, order, is_rerun):
    if is_rerun:
        await outlast_a_short_timer()
    return await ctx.step("sibling", echo, "sibling")


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_stored_result_beats_its_timer_again(story, limited):
    async def timed(ctx, order, is_rerun):
        await until(lambda: order or is_rerun)
        return await limited(lambda: ctx.step("timed", echo, "result"), SHORT if is_rerun else LONG)

    assert await orders_of(story, first_but_late_in_the_rerun, timed) == [["sibling", "result"]] * 2


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_timer_that_came_second_waits_for_a_late_sibling(story, limited):
    async def timed(ctx, order, is_rerun):
        await until(lambda: order or is_rerun)
        await limited(lambda: ctx.sleep(3000), SHORT)

    assert await orders_of(story, first_but_late_in_the_rerun, timed) == [["sibling", "timer"]] * 2


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_timer_that_came_first_does_so_again_although_it_is_set_late(story, limited):
    async def timed(ctx, order, is_rerun):
        if is_rerun:
            await asyncio.sleep(0.1)
        await limited(asyncio.Event().wait, LONG if is_rerun else SHORT)

    async def sibling(ctx, order, is_rerun):
        await ctx.step("sibling", lambda: until(lambda: order))
        return "sibling"

    assert await orders_of(story, timed, sibling) == [["timer", "sibling"]] * 2


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_timer_beats_a_result_again_that_was_stored_after_it(story, limited):
    async def timed(ctx, order, is_rerun):
        released = asyncio.Event()
        step = asyncio.create_task(ctx.step("timed", released.wait))
        try:
            return await limited(lambda: wait_on(step), LONG if is_rerun else SHORT)
        finally:
            released.set()
            await step

    async def wait_on(step):
        return await asyncio.shield(step)

    assert await orders_of(story, timed) == [["timer"]] * 2


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_stored_expiry_waits_for_the_step_that_it_cancelled(story, limited):
    entered = []

    async def timed(ctx, order, is_rerun):
        async def work():
            if is_rerun:
                await outlast_a_short_timer()
            entered.append(is_rerun)
            await ctx.step("endless", asyncio.Event().wait)

        with suppress(TimeoutError):
            await limited(work, SHORT)
        await ctx.step("fallback", echo, 1)
        return "fallback"

    assert await orders_of(story, timed) == [["fallback"]] * 2
    assert entered == [False, True]


async def test_the_time_spent_retracing_is_not_taken_from_a_new_step(story):
    async def work(ctx):
        async def late():
            await asyncio.sleep(0 if ctx.attempt == 1 else 0.6)
            await ctx.step("late", echo, 1)

        async def timed():
            if ctx.attempt == 1:
                await sibling
            async with asyncio.timeout(LONG if ctx.attempt == 1 else 0.5):
                await ctx.step("stored", echo, 1)
                if ctx.attempt == 1:
                    raise RuntimeError("Once more.")
                return await ctx.step("new", asyncio.sleep, SHORT, "in time")

        sibling = asyncio.create_task(late())
        ctx.complete([await timed(), ctx.attempt])

    assert await story.to_the_end(work) == ["in time", 2]


@pytest.mark.parametrize("limited", [by_timeout, by_fail_after, by_wait_for])
async def test_a_deadline_in_the_past_around_a_stored_result_stops_the_run(story, limited):
    runs = []

    async def work(ctx):
        runs.append(None)

        async def first():
            await asyncio.sleep(0 if len(runs) == 1 else LONG)
            await ctx.step("first", echo, 1)

        await asyncio.gather(ctx.step("opening", echo, 1))
        sibling = asyncio.create_task(first())
        if len(runs) == 1:
            await sibling
        with suppress(TimeoutError):
            await limited(lambda: ctx.step("timed", echo, 1), LONG if len(runs) == 1 else 0)
        await ctx.wait_for("go")

    await story.run(work)
    error = await story.stop(work, "go")
    assert "step 'timed'" in error
    # From Python 3.12 on, wait_for makes a task only if it has no time, so that run has strayed anyway.
    assert "whose deadline had already passed" in error or (limited is by_wait_for and sys.version_info >= (3, 12))


@pytest.mark.parametrize("limited", [by_timeout, by_fail_after])
async def test_a_replay_from_a_step_that_ran_out_of_time_gives_it_its_time_anew(story, limited):
    seconds = [SHORT]

    async def slow():
        await asyncio.sleep(LONG if seconds[0] == SHORT else SHORT)
        return "in time"

    async def work(ctx):
        async def timed():
            with suppress(TimeoutError):
                return await limited(lambda: ctx.step("slow", slow), seconds[0])

        (result,) = await asyncio.gather(timed())
        await ctx.step("after", echo, result)
        if result is None:
            raise Reject("Too late.")
        ctx.complete(result)

    await story.stop(work)
    seconds[0] = LONG
    await story.replay(from_step="slow")
    assert await story.run(work) == "in time"
