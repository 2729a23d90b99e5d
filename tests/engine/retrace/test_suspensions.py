"""What a suspension must not upset: asyncio's timers, `finally` blocks, steps that wait, the time and random values."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import pytest

from tests.support.jobs import Note
from tests.support.reruns import Echo, Echoer


async def by_timeout(wait, seconds):
    async with asyncio.timeout(seconds):
        return await wait


async def by_wait(wait, seconds):
    await asyncio.wait([task := asyncio.create_task(wait)], timeout=seconds)
    if task.cancel():
        raise TimeoutError
    return task.result()


async def by_as_completed(wait, seconds):
    for each in asyncio.as_completed([task := asyncio.create_task(wait)], timeout=seconds):
        try:
            return await each
        finally:
            task.cancel()
    return None


async def by_a_race(wait, seconds):
    racers = [task := asyncio.create_task(wait), asyncio.create_task(asyncio.sleep(seconds))]
    await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    if task.cancel():
        raise TimeoutError
    return task.result()


TIMERS = [by_timeout, asyncio.wait_for, by_wait, by_as_completed, by_a_race]


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_short_timer_around_a_wait_fires_and_does_so_in_later_runs(story, limited):
    async def work(ctx):
        try:
            verdict = await limited(ctx.wait_for("verdict"), 0.2)
        except TimeoutError:
            verdict = "escalated"
        await ctx.wait_for("go")
        ctx.complete(verdict)

    await story.run(work)
    assert await story.run(work, "verdict", "go") == "escalated"


@pytest.mark.parametrize("limited", TIMERS)
async def test_a_long_timer_around_a_wait_is_refused_with_the_remedy(story, limited):
    async def work(ctx):
        await limited(ctx.wait_for("verdict"), 3600)

    assert "Pass timeout=" in await story.stop(work)


@pytest.mark.parametrize("limited", [by_timeout, asyncio.wait_for])
async def test_a_later_run_does_not_sit_out_a_timer_that_has_fired(story, limited):
    seconds = [0.1]

    async def work(ctx):
        with pytest.raises(TimeoutError):
            await limited(ctx.wait_for("verdict"), seconds[0])
        ctx.complete(await ctx.wait_for("go"))

    await story.run(work)
    seconds[0] = 3600
    assert await story.run(work, "go") == "go"


async def test_a_handler_that_stays_in_memory_for_a_timer_leaves_room_for_its_callee(story):
    async def work(ctx):
        ctx.complete(await asyncio.wait_for(ctx.ask(Echo(text="hello"), to=Echoer), 50))

    assert await story.run(work) == "echo of hello"


@pytest.mark.parametrize("use", ["step", "publish", "fetch", "spend"])
async def test_ctx_in_a_finally_does_not_turn_a_suspension_into_an_exception(story, use):
    caught = []

    @asynccontextmanager
    async def sandbox(ctx):
        try:
            yield
        finally:
            match use:
                case "step":
                    await ctx.step("release", story.call, "release")
                case "publish":
                    ctx.publish(Note(text="released"))
                case "fetch":
                    await ctx.fetch("SELECT 1")
                case "spend":
                    ctx.spend(tokens=1)

    async def work(ctx):
        try:
            async with sandbox(ctx):
                ctx.complete(await ctx.wait_for("go"))
        except Exception as error:
            caught.append(error)

    await story.run(work)
    assert await story.run(work, "go") == "go"
    assert caught == []
    assert len(story.calls + await story.sent(Note)) == (use in ("step", "publish"))


async def test_a_step_that_waits_runs_again_and_its_inner_steps_answer_from_the_store(story):
    async def work(ctx):
        async def tool(name):
            await story.call("top of", name)
            quote = await ctx.step(f"quote {name}", story.call, "quote", name)
            return [quote, await ctx.ask(Echo(text=name), to=Echoer), await ctx.wait_for(name)]

        results = await asyncio.gather(*(ctx.step(name, tool, name) for name in "ab"))
        await ctx.wait_for("go")
        ctx.complete(results)

    for signals in ("", "b", "a"):
        await story.run(work, *signals)
    before = list(story.calls)
    assert await story.run(work, "go") == [[f"result of quote {n}", f"echo of {n}", n] for n in "ab"]
    assert story.calls == before
    assert [call for call in before if "quote" in call] == ["quote a", "quote b"]
    assert await story.sent(Echo) == ["a", "b"]


async def test_a_step_in_a_thread_may_wait(story):
    def work(ctx):
        ctx.complete(ctx.blocking.step("tool", lambda: [ctx.now().year > 2000, ctx.blocking.wait_for("go")]))

    await story.run(work)
    assert await story.run(work, "go") == [True, "go"]


async def test_steps_from_a_pool_of_threads_are_found_by_name(story):
    def work(ctx):
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda n: ctx.blocking.step(f"item-{n}", story.call, n), range(6)))
        ctx.blocking.wait_for("go")
        ctx.complete(results)

    await story.run(work)
    assert await story.run(work, "go") == [f"result of {n}" for n in range(6)]
    assert len(story.calls) == 6


async def test_a_step_that_is_unsafe_to_repeat_may_not_wait(story):
    async def work(ctx):
        await ctx.step("pay", ctx.wait_for, "go", once=True)

    assert "Wait before the step" in await story.stop(work)


async def test_a_sleep_until_a_time_ends_then(story):
    left = [100]

    async def work(ctx):
        await ctx.sleep(timedelta(seconds=left[0]))
        ctx.complete("woken")

    await story.run(work)
    left[0] = -1
    await story.sql.skip(101)
    assert await story.run(work) == "woken"
    assert await story.sql.count("steps") == 1


@pytest.mark.parametrize("change", ["adds a step", "removes a step", "changes the duration"])
async def test_a_stored_end_time_stands_under_new_code(story, change):
    async def old(ctx):
        await ctx.step("a", story.call, "a")
        await ctx.sleep(100)

    async def new(ctx):
        if change != "removes a step":
            await ctx.step("a", story.call, "a")
        if change == "adds a step":
            await ctx.step("b", str)
        await ctx.sleep(5000 if change == "changes the duration" else 100)
        ctx.complete("woken")

    await story.run(old)
    await story.sql.skip(101)
    assert await story.run(new, version="2") == "woken"


async def test_a_sleep_after_a_loop_that_polls_is_not_taken_for_one_of_the_loops(story):
    ready = []

    async def work(ctx):
        while not ready:
            await ctx.sleep(60)
        await ctx.sleep(3600)
        ctx.complete("done")

    results = []
    for seconds, is_ready in [(0, False), (61, False), (122, True), (1000, True), (3800, True)]:
        ready[:] = [True] * is_ready
        await story.sql.skip(seconds)
        results.append(await story.run(work))
    assert results == [None, None, None, None, "done"]


@pytest.mark.parametrize("version", ["1", "2"])
async def test_the_time_ids_and_random_numbers_are_the_same_in_every_run(story, version):
    runs = []

    async def work(ctx):
        def draw():
            return ctx.now(), ctx.uuid(), ctx.random.random(), ctx.random.sample(range(100), 3)

        async def branch(pause):
            await asyncio.sleep(pause)
            return draw()

        first = draw()
        if len(runs) == 2 and version == "2":
            await ctx.step("added", lambda: repr(draw()))
        await ctx.step("draws too", lambda: str(draw()))
        branches = await asyncio.gather(*map(branch, (0, 0.02) if runs else (0.02, 0)))
        runs.append([first, *branches, draw()])
        assert len(runs) > 1, "the first attempt fails"
        await ctx.sleep(3600)
        ctx.complete((ctx.now() - first[0]) / timedelta(hours=1))

    await story.run(work)
    await story.sql.skip(7200)
    assert await story.run(work, version=version) == pytest.approx(2, abs=0.1)
    assert runs[0] == runs[1] == runs[2]
    assert len({draw[1] for draw in runs[0]}) == len({draw[2] for draw in runs[0]}) == 4


@pytest.mark.parametrize("form", ["context manager", "generator", "anyio"])
async def test_a_timer_that_is_hidden_in_a_helper_fires(story, form):
    @asynccontextmanager
    async def deadline():
        async with asyncio.timeout(0.3):
            yield

    async def work(ctx):
        async def answers():
            async with asyncio.timeout(0.3):
                answer = await ctx.wait_for("never")
            yield answer

        try:
            if form == "generator":
                async for _ in answers():
                    pass
            elif form == "anyio":
                with anyio.fail_after(0.3):
                    await ctx.wait_for("never")
            else:
                async with deadline():
                    await ctx.wait_for("never")
        except TimeoutError:
            ctx.complete("timed out")

    assert await story.run(work) == "timed out"


@pytest.mark.parametrize("is_in_step", [False, True])
async def test_work_outside_steps_is_not_cut_short_by_a_wait_beside_it(story, is_in_step):
    async def work(ctx):
        async def draft():
            await story.call("paid")
            await ctx.fetch("SELECT pg_sleep(0.2)")
            return "text"

        async def race():
            drafting, stop = asyncio.create_task(draft()), asyncio.create_task(ctx.wait_for("stop"))
            await asyncio.wait([drafting, stop], return_when=asyncio.FIRST_COMPLETED)
            stop.cancel()
            return drafting.result()

        ctx.complete(await (ctx.step("race", race) if is_in_step else race()))

    assert await story.run(work) == "text"
    assert story.calls == ["paid"]


async def test_endless_work_outside_steps_beside_a_wait_is_refused(story, monkeypatch):
    monkeypatch.setattr("postbus._engine.suspending._LONGEST_STAY", 0.3)

    async def work(ctx):
        await asyncio.gather(ctx.wait_for("go"), asyncio.sleep(3600))

    assert "Put it in a step, or wait with ctx.sleep" in await story.stop(work)


async def test_a_branch_that_queues_for_a_shared_semaphore_has_not_strayed(story):
    limit = asyncio.Semaphore(1)

    async def work(ctx):
        async def draft():
            async with limit:
                await ctx.step("draft", story.call, "draft")

        await asyncio.gather(draft(), ctx.wait_for("one"), ctx.wait_for("two"))
        ctx.complete("done")

    await story.run(work)
    await limit.acquire()
    asyncio.get_running_loop().call_later(2, limit.release)  # longer than the gate's patience
    await story.run(work, "one")
    assert await story.run(work, "two") == "done"


@pytest.mark.parametrize("value", ["ctx.now()", "ctx.uuid()", "ctx.random.random()"])
async def test_a_pool_of_threads_is_refused_the_values_that_go_by_order(story, value):
    async def work(ctx):
        draws = {"ctx.now()": ctx.now, "ctx.uuid()": ctx.uuid, "ctx.random.random()": ctx.random.random}
        await asyncio.get_running_loop().run_in_executor(None, draws[value])

    assert "was used in a pool of threads" in await story.stop(work)
