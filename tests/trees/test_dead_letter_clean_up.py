"""A cancel runs the clean-up that a dead letter still owes."""

import pytest

from postbus import Bus, Reject
from tests.support.jobs import Go, job


@pytest.mark.parametrize("is_mended", [True, False])
async def test_a_refund_that_had_failed_is_made_or_stays_a_dead_letter(dsn, sql, is_mended):
    ledger, is_down = [], [True]

    def refund():
        if is_down:
            raise ConnectionError("The bank is closed.")
        ledger.append("refund")

    async def order(ctx):
        await ctx.step("charge", lambda: ledger.append("charge"))
        try:
            await ctx.wait_for("declined")
        finally:
            await ctx.step("refund", refund)

    async with Bus(dsn, agents=[job(order)]) as bus:
        task = await bus.start(Go())
        await task.signal("declined")
        await bus.run_until_idle()
        assert await task.status() == "failed"
        if is_mended:
            is_down.clear()
        await task.cancel()
        await bus.run_until_idle()
    assert (ledger, await sql.count("dead_letters")) == ((["charge", "refund"], 0) if is_mended else (["charge"], 1))


async def test_a_clean_up_that_had_run_is_not_repeated(dsn, sql):
    ledger = []

    def work():
        ledger.append("work")
        raise Reject("no")

    async def experiment(ctx):
        await ctx.step("rent", lambda: ledger.append("rent"))
        try:
            await ctx.step("work", work)
        finally:
            await ctx.step("give back", lambda: ledger.append("give back"))

    async with Bus(dsn, agents=[job(experiment)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()
    assert (ledger, await sql.count("_deliveries")) == (["rent", "work", "give back"], 0)


async def test_a_dead_letter_with_no_clean_up_is_withdrawn_at_once(dsn, sql):
    async def work(ctx):
        await ctx.step("first", lambda: None)
        raise Reject("no")

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
    assert (await sql.count("_deliveries"), await sql.count("withdrawn")) == (0, 1)
