"""A fork from a step that failed, past a timer, or that strays from its original."""

import asyncio

import pytest

from postbus import Agent, Bus, InvalidInput, Message, Reject, handler
from tests.support.forking import Calls, result, settled
from tests.support.jobs import QUICK_RETRY, Go, job
from tests.support.trees import Part, child, forever


class Bill(Message):
    account: str


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize("name", ["charge", "charge {}"])
async def test_a_task_that_a_fork_starts_anew_does_not_repeat_an_unsafe_step(dsn, sql, detached, name):
    calls, charges = Calls(), []

    class Cashier(Agent):
        @handler
        async def on_bill(self, message: Bill, ctx):
            await ctx.step(name.format(message.account), lambda: charges.append(message.account), once=True)

    async def work(ctx):
        async def branch():
            return ctx.start(Bill(account=ctx.task_id), to="Cashier", detached=detached)

        (id,) = await asyncio.gather(branch())
        await ctx.result(id)
        ctx.complete(await calls.step(ctx, "sum"))

    async with Bus(dsn, agents=[job(work), Cashier]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        await settled(bus, task.fork(from_step="sum", task_id="f"))
        assert charges == ["t"]
        stopped = await sql.row("SELECT * FROM postbus.dead_letters WHERE agent = 'Cashier'")
        assert f"about to repeat {name.format('t')!r}" in stopped["error"]
        findings = (await bus.task(stopped["task_id"]).explain()).findings
        assert [command.split()[1] for each in findings for command in each.commands] == ["discard"]
        await settled(bus, task.fork(from_step="sum", task_id="g", repeat=[name.format("t")]))
        assert charges == ["t", "g"]


async def test_the_guard_reaches_through_any_number_of_detached_starts(dsn, sql):
    calls = Calls()

    class Cashier(Agent):
        @handler
        async def on_bill(self, message: Bill, ctx):
            if message.account.endswith("+++"):
                await calls.step(ctx, "charge", once=True)
            else:
                ctx.start(Bill(account=f"{message.account}+"), to="Cashier", detached=True)

    async def work(ctx):
        async def branch():
            return ctx.start(Bill(account=ctx.task_id), to="Cashier")

        await ctx.result(*await asyncio.gather(branch()))
        await ctx.wait_for("charged")
        ctx.complete(await calls.step(ctx, "sum"))

    async with Bus(dsn, agents=[job(work), Cashier]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        await settled(bus, task.signal("charged"))
        await settled(bus, task.fork(from_step="sum", task_id="f"))
        assert calls["charge"] == 1
        assert "about to repeat 'charge'" in await sql.value("SELECT error FROM postbus.dead_letters")
        await settled(bus, task.fork(from_step="sum", task_id="g", repeat=["charge"]))
        assert calls["charge"] == 2


async def test_a_child_that_starts_afresh_runs_the_unsafe_step_that_only_its_sibling_had_begun(dsn):
    calls, is_open = Calls(), False

    async def part(ctx, n):
        if n and not is_open:
            await forever(ctx)
        return await calls.step(ctx, "charge", once=True)

    async def work(ctx):
        ids = [ctx.start(Part(n=n), to="Child") for n in range(2)]
        await ctx.result(ids[0])
        await calls.step(ctx, "think")
        ctx.complete(await ctx.result(ids[1]))

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.cancel())
        is_open = True
        assert await result(bus, task.fork(from_step="think")) == "charge2"


async def test_an_unsafe_step_in_a_task_that_a_child_detached_needs_consent(dsn):
    calls = Calls()

    async def part(ctx, n):
        if n:
            return await calls.step(ctx, "charge", once=True)
        return ctx.start(Part(n=1), to="Child", detached=True)

    async def work(ctx):
        ctx.complete(await ctx.result(ctx.start(Part(), to="Child")))

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go()))
        with pytest.raises(InvalidInput, match="--repeat charge"):
            await task.fork()


@pytest.mark.parametrize("error", [Reject, ValueError])
async def test_a_failed_task_is_forked_from_the_step_that_failed_with_another_message(dsn, error):
    calls = Calls()

    def draft(n):
        if not n:
            raise error("There is nothing to write about.")
        return n

    class Writer(Agent):
        @handler(retry=QUICK_RETRY)
        async def on_go(self, message: Go, ctx):
            return [await calls.step(ctx, "outline", once=True), await ctx.step('the "draft"', draft, message.n)]

    async with Bus(dsn, agents=[Writer]) as bus:
        task = await settled(bus, bus.start(Go(), to="Writer"))
        with pytest.raises(InvalidInput, match="""Its steps are 'outline', 'the "draft"'"""):
            await task.fork(from_step="drat")
        assert await result(bus, task.fork(from_step='the "draft"', message=Go(n=3))) == ["outline1", 3]
        assert await task.status() == "failed"


@pytest.mark.parametrize("how", ["wait", "wait_for", "race"])
async def test_a_timer_that_ran_out_before_the_step_has_run_out_in_the_fork(dsn, how):
    calls, patience = Calls(), 0.05

    async def look_up():
        if patience < 1:
            await asyncio.Event().wait()

    async def work(ctx):
        slow = asyncio.ensure_future(ctx.step("look up", look_up))
        if how == "wait":
            await asyncio.wait([slow], timeout=patience)
        elif how == "race":
            await asyncio.wait([slow, asyncio.ensure_future(asyncio.sleep(patience))], return_when="FIRST_COMPLETED")
        else:
            await asyncio.gather(asyncio.wait_for(asyncio.shield(slow), patience), return_exceptions=True)
        answer = "in time" if slow.done() else await calls.step(ctx, "guess")
        slow.cancel()
        ctx.complete(answer)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        patience = 30
        assert await result(bus, task.fork(from_step="guess")) == "guess2"


async def test_a_timer_that_ran_out_during_the_step_starts_afresh(dsn):
    calls, patience, guessed = Calls(), 0.05, asyncio.Event()

    async def look_up():
        await (guessed.wait() if patience < 1 else asyncio.sleep(0.1))

    async def work(ctx):
        slow = asyncio.ensure_future(ctx.step("look up", look_up))
        await asyncio.wait([slow], timeout=patience)
        answer = "in time" if slow.done() else await calls.step(ctx, "guess")
        guessed.set()
        await slow
        ctx.complete(answer)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        patience = 30
        assert [await task.result(0), await result(bus, task.fork(from_step="look up"))] == ["guess1", "in time"]
