"""A halt that keeps a handler from giving something back leaves a dead letter."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest

from postbus import Bus
from postbus._engine import cancelling
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, forever, witness


class Shop:
    """Its step named `slow` lasts until `may_go_on` is set. The one named "ship" fails."""

    def __init__(self, slow):
        self.slow, self.did, self.contexts, self.may_go_on = slow, [], [], asyncio.Event()

    async def do(self, ctx, name):
        if name == self.slow:
            self.contexts.append(ctx)
            await self.may_go_on.wait()
        if name == "ship":
            raise OSError
        self.did.append(name)

    async def step(self, ctx, name, **options):
        await ctx.step(name, partial(self.do, ctx, name), **options)

    async def cancel(self, task, *, lets_it_end):
        await until(lambda: self.contexts)
        journal = self.contexts[0]._run.journal
        await task.cancel()
        await until(lambda: journal.halt and journal.halt.is_due)
        if lets_it_end:
            await asyncio.sleep(0.15)  # in which a wrong cancellation would come
            self.may_go_on.set()


@pytest.mark.parametrize(
    ("slow", "lets_it_end", "before"), [("ship", True, []), ("refund", True, ["refund"]), ("refund", False, [])]
)
async def test_a_replay_runs_the_rest_of_a_fallback_and_no_more(dsn, sql, monkeypatch, slow, lets_it_end, before):
    monkeypatch.setattr(cancelling, "LEEWAY", 30 if lets_it_end else 0)
    shop = Shop(slow)

    async def order(ctx):
        try:
            try:
                await shop.step(ctx, "ship", undo=Undo(what="recall"))
            except Exception:
                await shop.step(ctx, "refund")
                await asyncio.sleep(0.06)
                await asyncio.gather(shop.step(ctx, "release"))
            await shop.step(ctx, "survey")
        finally:
            await shop.step(ctx, "close")

    async with Bus(dsn, agents=[job(order), witness(seen := [])]) as bus, running(bus):
        task = await bus.start(Go())
        await shop.cancel(task, lets_it_end=lets_it_end)
        error = (await dead_letter(sql))["error"]
        assert f"order (test_cut_short.py, line {order.__code__.co_firstlineno + 4}) at step" in error
        await until(lambda: "recall" in seen)
        assert shop.did == [*before, "close"]
        shop.may_go_on.set()
        assert "Replayed" not in await Cli(dsn).ok("replay", "--failed")
        assert await sql.count("dead_letters") == 1
        await task.replay(repeat=(await task.replay(dry_run=True)).unsafe_steps)
        await sql.until_count("withdrawn", 1)
    assert (sorted(shop.did), await sql.count("dead_letters")) == (["close", "refund", "release"], 0)


async def test_a_plain_defs_fallback_is_reported_and_replayed_too(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "LEEWAY", 30)
    shop = Shop("refund")

    def order(ctx):
        try:
            ctx.blocking.step("ship", int, "no")
        except ValueError:
            ctx.blocking.step("refund", partial(shop.do, ctx, "refund"))
            ctx.blocking.step("release", partial(shop.do, ctx, "release"))

    async with Bus(dsn, agents=[job(order)]) as bus, running(bus):
        task = await bus.start(Go())
        await shop.cancel(task, lets_it_end=True)
        assert "at step 'release'" in (await dead_letter(sql))["error"]
        await task.replay()
        await sql.until_count("withdrawn", 1)
    assert shop.did == ["refund", "release"]


async def test_a_fallback_whose_step_fails_after_the_halt_is_a_dead_letter(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "LEEWAY", 30)
    shop = Shop("ship")

    async def order(ctx):
        try:
            await ctx.step("check", int, "no")
        except ValueError:
            await shop.step(ctx, "ship")

    async with Bus(dsn, agents=[job(order)]) as bus, running(bus):
        await shop.cancel(await bus.start(Go()), lets_it_end=True)
        assert "at step 'ship'" in (await dead_letter(sql))["error"]


@pytest.mark.parametrize("shape", ["retry loop", "last step", "step with an undo"])
async def test_a_fallback_that_loses_nothing_leaves_no_dead_letter(dsn, sql, monkeypatch, shape):
    monkeypatch.setattr(cancelling, "LEEWAY", 30)
    shop = Shop("note")

    async def order(ctx):
        try:
            await shop.step(ctx, "ship")
        except OSError:
            await shop.step(ctx, "note")
            if shape == "retry loop":
                await ctx.sleep(60)
            elif shape == "step with an undo":
                await shop.step(ctx, "other carrier", undo=Undo(what="recall"))
        await shop.step(ctx, "again")

    async with Bus(dsn, agents=[job(order)]) as bus, running(bus):
        await shop.cancel(await bus.start(Go()), lets_it_end=True)
        await sql.until_count("withdrawn", 1)
    assert (shop.did, await sql.count("failures")) == (["note"], 0)


async def plainly(shop, ctx):
    await shop.step(ctx, "rent")
    try:
        await forever(ctx)
    finally:
        await shop.step(ctx, "back")


async def under_gather(shop, ctx):
    await asyncio.gather(shop.step(ctx, "rent"))
    try:
        await forever(ctx)
    finally:
        await shop.step(ctx, "back")


async def in_a_manager(shop, ctx):
    @asynccontextmanager
    async def machine():
        await shop.step(ctx, "rent")
        try:
            yield
        finally:
            await shop.step(ctx, "back")

    async with machine():
        await forever(ctx)


async def in_a_stack(shop, ctx):
    async with AsyncExitStack() as stack:
        await shop.step(ctx, "rent")
        stack.push_async_callback(shop.step, ctx, "back")
        await forever(ctx)


def job_of(shape, shop):
    async def work(ctx):
        await shape(shop, ctx)

    return job(work)


@pytest.mark.parametrize("shape", [plainly, under_gather, in_a_manager, in_a_stack])
async def test_the_step_before_a_try_gets_to_end_and_is_cleaned_up(dsn, sql, shape):
    shop = Shop("rent")
    async with Bus(dsn, agents=[job_of(shape, shop)]) as bus, running(bus):
        await shop.cancel(await bus.start(Go()), lets_it_end=True)
        await sql.until_count("withdrawn", 1)
    assert shop.did == ["rent", "back"]


async def test_the_step_before_a_try_is_a_dead_letter_if_it_does_not_end(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "GRACE", 0.5)
    shop = Shop("rent")
    async with Bus(dsn, agents=[job_of(plainly, shop)]) as bus, running(bus):
        await shop.cancel(await bus.start(Go()), lets_it_end=False)
        assert "step 'rent' was cancelled as it did not end in time" in (await dead_letter(sql))["error"]


async def test_an_earlier_step_is_cancelled_at_once(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "GRACE", 600)
    shop = Shop("think")

    async def work(ctx):
        await shop.step(ctx, "think")
        await shop.step(ctx, "rent")
        try:
            await forever(ctx)
        finally:
            await shop.step(ctx, "back")

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        await shop.cancel(await bus.start(Go()), lets_it_end=False)
        await sql.until_count("withdrawn", 1)
    assert shop.did == []


async def test_a_stray_is_a_dead_letter_however_its_clean_up_is_dispatched(dsn, sql):
    def version(first):
        class Labs:
            async def run_gpu(self, ctx):
                await plainly(Shop(None), ctx)

        async def work(ctx):
            await ctx.step(first, str)
            await getattr(Labs(), f"run_{ctx.task_id}")(ctx)

        return job(work)

    async with Bus(dsn, agents=[version("plan")], version="old") as bus:
        task = await bus.start(Go(), task_id="gpu")
        await bus.run_until_idle()
        await task.cancel()
    async with Bus(dsn, agents=[version("prepare")], version="new") as bus:
        await bus.run_until_idle()
    assert "did not come to step 'plan'" in await sql.value("SELECT error FROM postbus.dead_letters")
