"""A step's error is met again once the handler has acted on it. A step may have its own attempts and time limit."""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Annotated

import httpx
import pytest
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from postbus import Retry
from postbus._engine.retrace.timers import timers_of
from postbus._model import stored_errors
from tests.support import until
from tests.support.jobs import Note


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code


def failing(story, times, error=None):
    async def flaky():
        await story.call("flaky")
        if story.calls.count("flaky") <= times:
            raise error or ConnectionError("overloaded")
        return "first choice"

    return flaky


async def test_a_caught_error_is_met_again_as_its_own_class(story):
    flaky, caught = failing(story, 1, Declined("visa", code=51)), []

    async def work(ctx):
        try:
            draft = await ctx.step("primary", flaky)
        except Declined as error:
            caught.append((type(error), str(error), error.code))
            draft = await ctx.step("backup", story.call, "backup")
        await ctx.wait_for("go")
        ctx.complete(draft)

    await story.run(work)
    assert await story.run(work, "go", version="2") == "result of backup"
    assert story.calls == ["flaky", "backup"]
    assert caught == 2 * [(Declined, "visa was declined", 51)]
    assert await story.sql.row("SELECT status, error FROM postbus.steps WHERE name = 'primary'") == (
        "failed",
        "Declined: visa was declined",
    )


async def test_the_time_read_right_after_a_caught_error_is_the_same_in_every_run(story):
    flaky, times = failing(story, 1), []

    async def work(ctx):
        try:
            await ctx.step("primary", flaky)
        except ConnectionError:
            times.append(ctx.now())
        await ctx.wait_for("go")

    await story.run(work)
    await story.run(work, "go")
    assert times == [times[0], times[0]]


async def test_an_error_after_which_nothing_durable_began_is_tried_anew(story):
    flaky = failing(story, 1)

    async def sibling(ctx):
        await ctx.step("slow", asyncio.sleep, 0.05)
        return await ctx.step("next", story.call, "next")

    async def work(ctx):
        ctx.complete(await asyncio.gather(ctx.step("primary", flaky), sibling(ctx)))

    assert await story.run(work) == ["first choice", "result of next"]


async def test_no_attempt_is_made_that_could_only_meet_the_stored_error(story):
    flaky = failing(story, 1)

    async def work(ctx):
        try:
            ctx.complete(await ctx.step("primary", flaky))
        finally:
            await ctx.step("release", story.call, "release")

    error = await story.stop(work)
    assert error.startswith("ConnectionError: overloaded")
    assert "retry=" in error
    assert await story.sql.count("failures") == 1
    await story.replay(from_step="primary")
    assert await story.run(work) == "first choice"


async def time_out_and_tidy(ctx, by="timeout"):
    task = asyncio.current_task()

    async def hang():
        asyncio.get_running_loop().call_soon(lambda: timers_of([task])[0].fire())
        await asyncio.Future()

    async def tidily():
        try:
            await ctx.step("hang", hang)
        finally:
            await ctx.step("tidy", asyncio.sleep, 0)

    with suppress(TimeoutError):
        if by == "wait_for":
            await asyncio.wait_for(tidily(), 30)
        async with asyncio.timeout(30):
            await tidily()


def cut_short_by_a_sibling(story, how):
    """A handler with one branch that rents a machine, and another that fails once while the machine is in use."""
    flaky = failing(story, 1)

    async def experiment():
        await story.call("experiment")
        if "give back" not in story.calls:
            await asyncio.Future()

    async def fails_meanwhile():
        await until(lambda: "experiment" in story.calls)
        return await flaky()

    async def work(ctx):
        async def with_a_machine():
            if how == "after a time-out":
                await time_out_and_tidy(ctx)
            await ctx.step("rent", story.call, "rent")
            try:
                await ctx.step("experiment", experiment)
            finally:
                giving_back = ctx.step("give-back", story.call, "give back")
                await (asyncio.gather(giving_back) if how == "forked" else giving_back)

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("outer", with_a_machine) if how == "in a step" else with_a_machine())
            group.create_task(fails_meanwhile() if how == "outside steps" else ctx.step("primary", fails_meanwhile))
        ctx.complete("done")

    return work


@pytest.mark.parametrize("how", ["plain", "forked", "in a step", "after a time-out"])
async def test_an_error_is_stored_before_the_clean_up_of_a_branch_that_it_has_cancelled(story, how):
    work = cut_short_by_a_sibling(story, how)

    assert (await story.stop(work)).startswith("ConnectionError: overloaded")
    assert story.calls == ["rent", "experiment", "flaky", "give back"]
    await story.replay(from_step="rent", repeat=["give-back"] if how == "after a time-out" else [])  # 'tidy' stays
    assert await story.run(work) == "done"


async def test_a_step_is_not_run_after_its_clean_up_when_nothing_cancels_it_again(story, monkeypatch):
    monkeypatch.setattr("postbus._engine.visit.PATIENCE", 0)
    work = cut_short_by_a_sibling(story, "outside steps")

    error = await story.stop(work)
    assert error.startswith("Diverged: The last run cancelled step 'experiment' and went on to step 'give-back'")
    assert story.calls.count("experiment") == 1
    await story.replay(from_step="rent")
    assert await story.run(work) == "done"


@pytest.mark.parametrize("by", ["timeout", "wait_for", "an earlier cancellation"])
async def test_a_clean_up_that_an_error_beside_it_did_not_cause_leaves_that_error_to_be_retried(story, by):
    flaky = failing(story, 1)

    async def work(ctx):
        may_fail = asyncio.Event()

        async def primary():
            await may_fail.wait()
            return await ctx.step("primary", flaky)

        async def let_it_fail():
            may_fail.set()
            if ctx.attempt == 1:
                await asyncio.wait([failing_task])

        async def beside():
            if by != "an earlier cancellation":
                await let_it_fail()
                return await time_out_and_tidy(ctx, by)
            asyncio.current_task().cancel()
            try:
                await asyncio.Future()
            finally:
                await ctx.step("first", story.call, "first")
                await let_it_fail()
                await ctx.step("second", story.call, "second")

        failing_task = asyncio.create_task(primary())
        await asyncio.wait([failing_task, asyncio.create_task(beside())])
        ctx.complete(failing_task.result())

    assert await story.run(work) == "first choice"


async def test_a_fallback_that_fails_is_retried_although_the_first_error_is_raised(story):
    flaky = failing(story, 1)

    async def work(ctx):
        try:
            await ctx.step("primary", int, "x")
        except ValueError as first:
            try:
                ctx.complete(await ctx.step("backup", flaky))
            except ConnectionError:
                raise first from None

    assert await story.run(work) == "first choice"


async def test_the_caught_error_of_an_unsafe_step_is_met_again_and_its_outcome_stays_unknown(story):
    flaky = failing(story, 1)

    async def work(ctx):
        try:
            paid = await ctx.step("pay", flaky, once=True)
        except ConnectionError:
            paid = await ctx.wait_for("go")
        ctx.complete(paid)

    await story.run(work)
    assert await story.run(work, "go") == "go"
    assert story.calls == ["flaky"]
    assert await story.sql.value("SELECT status FROM postbus.steps WHERE name = 'pay'") == "outcome unknown"


async def test_an_unknown_outcome_cannot_be_caught(story):
    flaky = failing(story, 1)

    async def work(ctx):
        try:
            await ctx.step("pay", flaky, once=True)
        except ConnectionError:
            raise
        except Exception:
            await ctx.step("pay otherwise", story.call, "twice")

    assert "outcome unknown" in await story.stop(work)
    assert story.calls == ["flaky"]


@pytest.mark.parametrize("is_buffering", [False, True])
async def test_a_step_has_attempts_of_its_own(story, is_buffering):
    flaky = failing(story, 2)

    async def outer(ctx):
        return [await ctx.step("inner", story.call, "inner"), await flaky()]

    async def work(ctx):
        if is_buffering:
            ctx.publish(Note(text="buffered"))
        ctx.complete([await ctx.step("outer", outer, ctx, retry=Retry(attempts=3, delay=0)), ctx.attempt])

    assert await story.run(work) == [["result of inner", "first choice"], 1]
    assert story.calls == ["inner", "flaky", "flaky", "flaky"]


async def test_a_long_rest_suspends_the_handler_and_the_count_of_attempts_outlives_it(story):
    flaky = failing(story, 9)

    async def work(ctx):
        try:
            await ctx.step("primary", flaky, retry=Retry(attempts=3, delay=100, backoff=1, jitter=0))
        except ConnectionError:
            ctx.complete("gave up")

    ends = []
    for seconds in (0, 101, 202):
        await story.sql.skip(seconds)
        ends.append((await story.run(work), len(story.calls)))
    assert ends == [(None, 1), (None, 2), ("gave up", 3)]


async def test_an_unsafe_step_is_retried_only_after_its_check(story):
    flaky = failing(story, 1)

    async def work(ctx):
        check = lambda: story.calls.append("check")  # noqa: E731
        ctx.complete(await ctx.step("pay", flaky, once=True, check=check, retry=Retry(delay=0)))

    assert await story.run(work) == "first choice"
    assert story.calls == ["flaky", "check", "flaky"]


async def test_an_unsafe_step_with_no_check_may_not_retry(story):
    async def work(ctx):
        await ctx.step("pay", story.call, once=True, retry=Retry())

    assert "needs a check=" in await story.stop(work)
    assert story.calls == []


@pytest.mark.parametrize("limit", ["timeout=", "asyncio.timeout", "asyncio.wait_for", "asyncio.wait"])
async def test_a_step_that_ran_out_of_time_does_so_in_every_run(story, limit):
    async def slow():
        await story.call("slow")
        if len(story.calls) == 1:
            await asyncio.Future()
        return "too late"

    async def limited(ctx):
        if limit == "timeout=":
            return await ctx.step("slow", slow, timeout=0.05)
        if limit == "asyncio.wait_for":
            return await asyncio.wait_for(ctx.step("slow", slow), 0.05)
        if limit == "asyncio.timeout":
            async with asyncio.timeout(0.05):
                return await ctx.step("slow", slow)
        step = asyncio.create_task(ctx.step("slow", slow))
        await asyncio.wait([step], timeout=0.05)
        if step.cancel():
            await asyncio.wait([step])
            raise TimeoutError
        return step.result()

    async def work(ctx):
        try:
            draft = await limited(ctx)
        except TimeoutError:
            draft = "fallback"
        await ctx.wait_for("go")
        ctx.complete(draft)

    await story.run(work)
    assert await story.run(work, "go", version="2") == "fallback"
    assert story.calls == ["slow"]


class Count(BaseModel):
    n: int
    least: int = Field(gt=3)
    word: Annotated[str, AfterValidator(int)]


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.value


def local_error():
    class Local(KeyError):
        pass

    return Local("missing")


RESPONSE = httpx.Response(429, request=httpx.Request("GET", "https://example.com/", headers={"key": "secret"}))


def stored_and_rebuilt(error):
    return stored_errors.rebuilt(json.loads(json.dumps(stored_errors.described(error))))


@pytest.mark.parametrize(
    "error",
    [
        raised_by(open, "/no/such/file"),
        raised_by(json.loads, "{"),
        raised_by(b"\xff".decode),
        raised_by(RESPONSE.raise_for_status),
        local_error(),
        ValueError("a\0b\ud83d", object),
        ExceptionGroup("two", [KeyError("a"), Declined("visa", code=1)]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_is_rebuilt_with_its_class_and_text(error):
    copy = stored_and_rebuilt(error)
    assert isinstance(copy, type(error))
    assert (type(copy).__name__, str(copy)) == (type(error).__name__, str(error))


def test_a_rebuilt_error_has_what_handlers_read_and_none_of_a_requests_text():
    refused = raised_by(RESPONSE.raise_for_status)
    assert stored_and_rebuilt(refused).response.status_code == 429
    assert "secret" not in json.dumps(stored_errors.described(refused))
    assert stored_and_rebuilt(raised_by(open, "/no/such/file")).errno == 2
    invalid = stored_and_rebuilt(original := raised_by(Count.model_validate, {"n": "x", "least": 1, "word": "x"}))
    assert isinstance(invalid, ValidationError)
    assert (invalid.json(), str(invalid)) == (original.json(), str(original))


def test_an_error_whose_class_is_gone_is_rebuilt_as_its_base():
    stored = stored_errors.described(ConnectionError("refused"))
    stored["classes"].insert(0, ["removed.module", "RemovedError"])
    assert type(stored_errors.rebuilt(stored)) is ConnectionError


def test_an_error_is_rebuilt_as_its_own_class_although_its_base_has_the_same_name():
    twin = type("Declined", (Declined, KeyError), {"__module__": Declined.__module__})
    assert type(stored_errors.rebuilt(stored_errors.described(twin("visa", code=5)))) is twin


class Reason(Enum):
    NO_FUNDS = 1


class Refused(Exception):
    def __init__(self, reason, amount):
        super().__init__("No.")
        self.reason, self.amount = reason, amount


def test_a_rebuilt_error_keeps_an_enum_and_a_decimal():
    kept = json.dumps(stored_errors.described(Refused(Reason.NO_FUNDS, Decimal("5.10"))))
    error = stored_errors.rebuilt(json.loads(kept))
    assert (error.reason, repr(error.amount)) == (Reason.NO_FUNDS, "Decimal('5.10')")


@pytest.mark.parametrize("form", ["gather", "semaphore", "task group", "slow clean-up"])
async def test_a_passing_error_in_a_fan_out_is_retried_although_other_branches_begin_steps(story, form):
    flaky = failing(story, 1)

    async def call(number):
        await (asyncio.sleep(0.02 * number) if number else flaky())
        return number

    async def work(ctx):
        limit = asyncio.Semaphore(2 if form in ("semaphore", "task group") else 4)

        async def one(number):
            async with limit:
                await ctx.step(f"first-{number}", call, number)
                return await ctx.step(f"second-{number}", call, number)

        if form == "task group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(number)) for number in range(4)]
            ctx.complete([task.result() for task in tasks])
            return
        try:
            ctx.complete(await asyncio.gather(*map(one, range(4))))
        finally:
            await asyncio.sleep(0.1 if form == "slow clean-up" else 0)

    assert await story.to_the_end(work) == [0, 1, 2, 3]


async def test_the_rest_of_an_inner_step_does_not_repeat_the_step_around_it(story):
    async def work(ctx):
        async def outer():
            await story.call("paid")
            return await ctx.step("save", failing(story, 1), retry=Retry(delay=2.5))

        ctx.complete(await ctx.step("outer", outer))

    assert await story.to_the_end(work) == "first choice"
    assert story.calls == ["paid", "flaky", "flaky"]


@pytest.mark.slow
async def test_a_step_may_rest_under_a_long_timer(story):
    async def work(ctx):
        async with asyncio.timeout(300):
            ctx.complete(await ctx.step("draft", failing(story, 1), retry=Retry(delay=2.5)))

    assert await story.to_the_end(work) == "first choice"
