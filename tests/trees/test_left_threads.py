"""Nothing that gives something back overtakes a thread that a time-out or a shutdown has left running."""

import asyncio
import threading

import pytest

from postbus import Bus, Retry
from postbus._engine import left_threads
from tests.support import running, until
from tests.support.deployments import pgbouncer
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, witness


class Bank:
    def __init__(self):
        self.did, self.began, self.may_land, self.looks = [], [], threading.Event(), 0

    def charge(self):
        self.began.append(1)
        self.may_land.wait(40)
        self.did.append("charge")

    async def charge_in_a_thread(self):
        await asyncio.to_thread(self.charge)

    async def refund(self, *_):
        self.did.append("refund")

    async def land_once_awaited(self):
        await until(lambda: self.did or self.looks)
        await asyncio.sleep(0.1)  # in which a wrong refund would come
        self.may_land.set()
        await until(lambda: len(self.did) == 2)


@pytest.fixture
def bank(monkeypatch):
    bank, original = Bank(), left_threads.have_ended

    def have_ended(*args):
        bank.looks += 1
        return original(*args)

    monkeypatch.setattr(left_threads, "have_ended", have_ended)
    yield bank
    bank.may_land.set()


def refunding(bank, by):
    async def undo(ctx):
        try:
            await ctx.step("charge", bank.charge_in_a_thread, timeout=0.3, undo=Undo(what="refund"))
        except TimeoutError:
            ctx.fail("The bank is slow.")

    async def clean_up(ctx):
        try:
            await ctx.step("charge", bank.charge, timeout=0.3)
        except TimeoutError:
            ctx.fail("The bank is slow.")
        finally:
            await ctx.step("refund", bank.refund)

    async def fallback(ctx):
        try:
            await ctx.step("charge", bank.charge, timeout=0.3, once=True)
        except TimeoutError:
            await ctx.step("refund", bank.refund)

    return [job({"undo": undo, "clean-up": clean_up, "fallback": fallback}[by]), witness([], bank.refund)]


@pytest.mark.parametrize("by", ["undo", "clean-up", "fallback"])
async def test_a_refund_waits_for_a_charge_that_timed_out(dsn, sql, bank, by):
    async with Bus(dsn, agents=refunding(bank, by)) as bus, running(bus):
        await bus.start(Go())
        await bank.land_once_awaited()
    assert (bank.did, await sql.count("dead_letters")) == (["charge", "refund"], 0)


@pytest.mark.slow
async def test_a_refund_waits_behind_a_pooler_too(dsn, sql, bank):
    with pgbouncer(dsn) as url:
        async with Bus(f"{url}?pooler=transaction", agents=refunding(bank, "undo")) as bus, running(bus):
            await bus.start(Go())
            await bank.land_once_awaited()
    assert bank.did == ["charge", "refund"]


@pytest.mark.parametrize("by", ["undo", "clean-up"])
async def test_a_refund_that_has_waited_in_vain_is_held_until_a_replay(dsn, sql, monkeypatch, bank, by):
    monkeypatch.setattr(left_threads, "PATIENCE", 0.1)
    async with Bus(dsn, agents=refunding(bank, by)) as bus, running(bus):
        task = await bus.start(Go())
        assert "was still running in its thread" in (await dead_letter(sql))["error"]
        assert bank.did == []
        await task.replay()
        await until(lambda: bank.did == ["refund"])


@pytest.mark.parametrize(
    "left_by", ["a shutdown", "the handler's time-out", pytest.param("a plain def's time-out", marks=pytest.mark.slow)]
)
async def test_another_workers_undo_waits_for_the_thread(dsn, sql, bank, left_by):
    async def work(ctx):
        await ctx.step("charge", bank.charge, undo=Undo(what="refund"))

    def plain(ctx):
        ctx.blocking.step("charge", bank.charge, undo=Undo(what="refund"))

    timeout = 3600 if left_by == "a shutdown" else 1
    agent = job(plain if "def" in left_by else work, timeout=timeout, retry=Retry(attempts=1))
    async with Bus(dsn, agents=[agent], drain_timeout=0) as bus, running(bus):
        await bus.start(Go(), task_id="order")
        await (until(lambda: bank.began) if left_by == "a shutdown" else dead_letter(sql))
    async with Bus(dsn, agents=[agent, witness([], bank.refund)]) as bus:
        await bus.task("order").cancel()
        async with running(bus):
            await bank.land_once_awaited()
    assert bank.did == ["charge", "refund"]


async def test_what_a_time_limit_is_for_does_not_wait(dsn, sql, bank):
    async def work(ctx):
        try:
            await ctx.step("look up", bank.charge, timeout=0.1)
        except TimeoutError:
            await ctx.step("guess", int)

    async def insist(ctx):
        try:
            await ctx.step("work", int)
        finally:
            try:
                await ctx.step("ask nicely", bank.charge, timeout=0.1)
            except TimeoutError:
                await ctx.step("force", int)

    for function in (work, insist):
        async with Bus(dsn, agents=[job(function)]) as bus:
            await bus.start(Go())
            await bus.run_until_idle()
    assert (bank.did, await sql.count("steps WHERE name IN ('guess', 'force')")) == ([], 2)
