"""No run goes on as if it still held what a clean-up has given back."""

import asyncio

import pytest

from postbus import Bus, InvalidInput, Reject, Retry
from postbus.recovery.replay.settle import settle
from tests.support import running
from tests.support.forking import Calls
from tests.support.jobs import Go, job

ONCE = Retry(attempts=1)


async def run(dsn, work, version="old", *, start=False, retry=ONCE, **replay):
    async with Bus(dsn, agents=[job(work, retry=retry)], version=version) as bus:
        if start:
            await bus.start(Go(), task_id="t")
        elif replay:
            await bus.task("t").replay(**replay)
        await bus.run_until_idle()


async def settle_step(dsn, step, result):
    async with Bus(dsn) as bus:
        return await settle(await bus.task("t")._db(), "postbus.start:t", step, result=result)


async def assert_stopped_at(sql, clean_up):
    error = await sql.value("SELECT error FROM postbus.dead_letters")
    assert f"cleaned up with step {clean_up!r}" in error
    assert f"--repeat {clean_up!r}" in error


def lab(calls, *, is_down=False, commits=False):
    async def work(ctx):
        await calls.step(ctx, "rent")
        if commits:
            return ctx.complete()
        try:
            if is_down:
                raise ConnectionError("Outside any step.")
            await calls.step(ctx, "train")
        finally:
            await calls.step(ctx, "back")
        return ctx.complete()

    return work


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("how", ["retry", "replay"])
async def test_new_code_does_not_use_what_was_given_back(dsn, sql, how, commits):
    calls, retry = Calls(), Retry(attempts=2, delay=600) if how == "retry" else ONCE
    async with Bus(dsn, agents=[job(lab(calls, is_down=True), retry=retry)], version="old") as bus, running(bus):
        await bus.start(Go(), task_id="t")
        await sql.until_count("failures", 1)
    await sql.skip(3600)
    await run(dsn, lab(calls, commits=commits), "new", **({"keep_steps": False} if how == "replay" else {}))
    assert calls == {"rent": 1, "back": 1}
    await assert_stopped_at(sql, "back")
    with pytest.raises(InvalidInput, match="cleaned up with 'back'"):
        await run(dsn, lab(calls), "new", keep_steps=True)
    await run(dsn, lab(calls), "new", from_step="rent")
    assert calls == {"rent": 2, "train": 1, "back": 2}


async def test_a_branch_does_not_use_what_it_gave_back(dsn, sql):
    calls = Calls()

    def both(**options):
        return lambda ctx: asyncio.gather(lab(calls, **options)(ctx), ctx.sleep(600))

    async def old(ctx):
        await both(is_down=True)(ctx)

    async def new(ctx):
        await both()(ctx)

    await run(dsn, old, start=True)
    await run(dsn, new, "new", keep_steps=False)
    assert calls == {"rent": 1, "back": 1}
    await assert_stopped_at(sql, "back")


@pytest.mark.parametrize("change", ["before", "within", "after", "removed", "renamed"])
async def test_a_deploy_stops_a_job_that_is_past_its_clean_up_only_for_new_work_within_it(dsn, sql, change):
    calls = Calls()

    def version(change, **was):
        async def add(ctx, where):
            if change == where:
                await calls.step(ctx, "added")

        async def work(ctx):
            await calls.step(ctx, "plan")
            await add(ctx, "before")
            await ctx.step("rent", int)
            try:
                await add(ctx, "within")
                await ctx.step("train", float)
            finally:
                if change != "removed":
                    await ctx.step("release" if change == "renamed" else "back", str, **was)
            await add(ctx, "after")
            await ctx.sleep(600)
            ctx.complete(await ctx.step("report", bool))

        return work

    await run(dsn, version(None), start=True)
    await sql.skip(600)
    await run(dsn, version(change), "new")
    if change == "within":
        await assert_stopped_at(sql, "back")
        assert not calls["added"]
    if change in ("within", "renamed"):
        await run(dsn, version(None) if change == "within" else version(change, was="back"), "newer", keep_steps=False)
    assert await sql.value("SELECT status FROM postbus.tasks") == "completed"


def shop(calls, is_down):
    def ship():
        if is_down:
            raise Reject("The carrier is down.")
        calls["ship"] += 1

    def charge():
        calls["charge"] += 1
        if is_down == "charge":
            raise Reject("The line was cut.")

    async def work(ctx):
        await ctx.step("charge", charge, once=True)
        try:
            await ctx.step("ship", ship, once=is_down == "ship")
        except Reject:
            await calls.step(ctx, "refund")
            raise
        ctx.complete()

    return work


@pytest.mark.parametrize(("step", "result"), [("charge", '"corrected"'), ("ship", None), ("ship", "null")])
async def test_a_settled_step_does_not_complete_an_order_that_was_refunded(dsn, sql, step, result):
    calls = Calls()
    await run(dsn, shop(calls, step), start=True)
    if step == "charge":
        await settle_step(dsn, step, '"mistyped"')
        await run(dsn, shop(calls, step))
    await settle_step(dsn, step, result)
    await run(dsn, shop(calls, False))
    assert calls == {"charge": 1, "refund": 1}
    await assert_stopped_at(sql, "refund")
    await run(dsn, shop(calls, False), repeat=["refund"])
    assert await sql.value("SELECT status FROM postbus.tasks") == "completed"
