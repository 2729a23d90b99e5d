"""No replay or fork ships an order that a clean-up has refunded."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from postbus import Bus, InvalidInput
from tests.support.forking import settled
from tests.support.jobs import Go, job


class Shop:
    """Its provider does nothing for a key that it has seen."""

    def __init__(self):
        self.did, self.keys, self.is_down = [], set(), True

    def do(self, what, key=None):
        if what == "ship" and self.is_down:
            raise ConnectionError("The carrier is down.")
        if key is None or key not in self.keys:
            self.keys.add(key)
            self.did.append(what)

    def step(self, ctx, what):
        return ctx.step(what, self.do, what)

    async def in_finally(self, ctx):
        await self.step(ctx, "charge")
        shipped = False
        try:
            await self.step(ctx, "ship")
            shipped = True
        finally:
            if not shipped:
                await self.step(ctx, "refund")

    def in_a_thread(self, ctx):
        self.step(ctx.blocking, "charge")
        try:
            self.step(ctx.blocking, "ship")
        except ConnectionError:
            self.step(ctx.blocking, "refund")
            raise

    async def in_an_exit(self, ctx):
        @asynccontextmanager
        async def paid():
            await self.step(ctx, "charge")
            try:
                yield
            except ConnectionError:
                await asyncio.gather(self.step(ctx, "refund"))
                raise

        async with paid():
            await self.step(ctx, "ship")

    async def with_a_blip(self, ctx):
        await self.step(ctx, "charge")
        try:
            if self.is_down and ctx.attempt == 1:
                raise ConnectionError("Outside any step.")
            await self.step(ctx, "ship")
        except ConnectionError:
            await self.step(ctx, "refund")
            raise

    async def with_a_key(self, ctx):
        await ctx.step("charge", lambda: self.do("charge", ctx.idempotency_key("charge")))
        try:
            if self.is_down:
                await ctx.wait_for("stock")
        except asyncio.CancelledError:
            await self.step(ctx, "refund")
            raise
        await self.step(ctx, "ship")


async def offered(task):
    return [command.split()[1] for each in (await task.explain()).findings for command in each.commands]


@pytest.mark.parametrize("way", ["in_finally", "in_a_thread", "in_an_exit", "with_a_blip"])
async def test_a_repair_begins_from_the_step_that_was_taken_back(dsn, sql, way):
    shop, refusal = Shop(), r"(?s)cleaned up with 'refund'.*--from-step charge.*--repeat refund"
    async with Bus(dsn, agents=[job(getattr(shop, way))]) as bus:
        task = await settled(bus, bus.start(Go()))
        while not await sql.count("dead_letters"):
            await bus.run_until_idle()
        shop.is_down = False
        assert await offered(task) == ["replay"] * (way == "with_a_blip") + ["discard"]
        await settled(bus, task.replay())
        assert "--from-step charge" in (await task.explain()).findings[0].text
        with pytest.raises(InvalidInput, match=refusal):
            await task.replay(keep_steps=True)
        for repair in (task.replay, task.fork):
            with pytest.raises(InvalidInput, match=refusal):
                await repair(from_step="refund" if way == "with_a_blip" else "ship")
        await settled(bus, task.replay(from_step="charge"))
    assert shop.did == ["charge", "refund", "charge", "ship"]


@pytest.mark.parametrize("repair", ["replay", "fork"])
async def test_naming_the_clean_up_says_that_it_took_nothing_back(dsn, sql, repair):
    shop = Shop()
    async with Bus(dsn, agents=[job(shop.in_finally)]) as bus:
        task = await settled(bus, bus.start(Go()))
        while not await sql.count("dead_letters"):
            await bus.run_until_idle()
        shop.is_down = False
        assert (await task.replay(from_step="ship", dry_run=True)).clean_ups == ("refund",)
        await settled(bus, getattr(task, repair)(from_step="ship", repeat=["refund"]))
    assert shop.did == ["charge", "refund", "ship"]


async def test_a_refunded_charge_is_not_run_again_with_its_old_key(dsn, sql):
    shop = Shop()
    async with Bus(dsn, agents=[job(shop.with_a_key)]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t", deadline=600))
        await sql.skip(600)
        await bus.run_until_idle()
        shop.is_down = False
        assert "postbus fork t --from-step charge" in (await task.explain()).findings[0].text
        for repeat in ([], ["refund"]):
            with pytest.raises(InvalidInput, match=r"idempotency key.*postbus fork t --from-step charge") as refusal:
                await task.replay(deadline=600, from_step="charge", repeat=repeat)
            assert "--repeat" not in str(refusal.value)
        preview = await task.replay(deadline=600, from_step="charge", dry_run=True)
        assert (preview.deliveries, preview.needs, preview.clean_ups) == ((), (), ())
        await settled(bus, task.fork(from_step="charge"))
    assert shop.did == ["charge", "refund", "charge", "ship"]
