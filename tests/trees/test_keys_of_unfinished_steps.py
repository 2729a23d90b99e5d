"""A step that did not finish may have had its effect: its key outlives a renaming, and is not reused after a refund."""

import asyncio

import pytest

from postbus import Bus, InvalidInput, Reject
from tests.support import running, until
from tests.support.forking import settled
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, witness


class Provider:
    """It does nothing for a key that it has seen, and refunds only a charge that it knows."""

    def __init__(self):
        self.did, self.keys, self.hangs = [], set(), True

    async def charge(self, key):
        if key not in self.keys:
            self.keys.add(key)
            self.did.append("charge")
        if self.hangs:
            await asyncio.Future()

    def refund(self, key=None):
        if key is None or key in self.keys:
            self.did.append("refund")

    def saga(self, name="charge", *, takes_key="first", waits=False, **options):
        async def work(ctx):
            key = None if takes_key == "inside" else ctx.idempotency_key(name)
            try:
                if key:
                    await ctx.step(name, self.charge, key, **options)
                else:
                    await ctx.step(name, lambda: self.charge(ctx.idempotency_key(name)), **options)
                if waits:
                    await ctx.wait_for("packed")
                await ctx.step("ship", lambda: self.did.append("ship"))
            except BaseException:
                await ctx.step("refund", self.refund, key)
                raise

        return work


async def interrupted(dsn, work, is_there, *others, version="1"):
    """The worker ends in the middle of a step, of which nothing is stored."""
    async with running(Bus(dsn, agents=[job(work), *others], version=version, drain_timeout=0)) as bus:
        await bus.start(Go(), task_id="t", deadline=600)
        await until(is_there)


async def deployed(dsn, work, *others):
    async with Bus(dsn, agents=[job(work), *others], version="3") as bus:
        await bus.run_until_idle()


def after_a_step(work):
    async def both(ctx):
        await ctx.step("check", int)
        await work(ctx)

    return both


async def refusal_of(task, step, **options):
    advice = (await task.explain()).findings
    assert not [each for finding in advice for each in finding.commands if "--from-step" in each and "replay" in each]
    for repeat in ([], ["refund"]):
        with pytest.raises(InvalidInput, match=r"idempotency key.*postbus fork t") as refusal:
            await task.replay(from_step=step, repeat=repeat, **options)
    assert "postbus fork t" in advice[0].text
    return str(refusal.value)


@pytest.mark.parametrize("takes_key", ["first", "inside"])
async def test_a_charge_that_timed_out_and_was_refunded_needs_a_fork(dsn, sql, takes_key):
    provider = Provider()
    async with Bus(dsn, agents=[job(provider.saga(takes_key=takes_key, timeout=0.05))]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        provider.hangs = False
        await settled(bus, task.replay())
        assert "fork t --from-step charge" in await refusal_of(task, "charge")
        await settled(bus, task.fork(from_step="charge"))
    assert provider.did == ["charge", "refund", "charge", "ship"]


@pytest.mark.parametrize("takes_key", ["first", "inside"])
async def test_so_does_one_that_a_deadline_interrupted(dsn, sql, takes_key):
    provider = Provider()
    async with running(Bus(dsn, agents=[job(provider.saga(takes_key=takes_key))])) as bus:
        task = await bus.start(Go(), task_id="t", deadline=600)
        await until(lambda: provider.did)
        await sql.skip(600)
        await until(lambda: "refund" in provider.did)
        await sql.until_count("pending", 0)
        provider.hangs = False
        await refusal_of(task, "refund", deadline=600)
        await task.fork()
        await until(lambda: "ship" in provider.did)
    assert provider.did == ["charge", "refund", "charge", "ship"]


async def test_a_key_counts_that_only_the_interrupted_run_asked_for(dsn, sql):
    provider = Provider()
    work = after_a_step(provider.saga(takes_key="inside"))
    await interrupted(dsn, work, lambda: provider.did)
    await sql.skip(600)
    async with Bus(dsn, agents=[job(work)], version="1") as bus:
        await bus.run_until_idle()
        assert provider.did == ["charge", "refund"]
        await refusal_of(bus.task("t"), "refund", deadline=600)


@pytest.mark.parametrize("fails_in", ["the step", "the handler"])
async def test_a_retry_does_not_ship_after_a_refund(dsn, sql, fails_in):
    provider = Provider()
    provider.hangs = fails_in == "the step"

    async def work(ctx):
        try:
            await ctx.step("charge", provider.charge, ctx.idempotency_key("charge"), timeout=0.05)
            if ctx.attempt == 1:
                raise ConnectionError
            await ctx.step("ship", lambda: provider.did.append("ship"))
        except Exception:
            provider.hangs = False
            await ctx.step("refund", provider.refund)
            raise

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        await bus.start(Go())
        await dead_letter(sql)
    assert provider.did == ["charge", "refund"]


@pytest.mark.slow
async def test_new_code_does_not_finish_a_cancelled_charge_that_was_refunded(dsn, sql):
    provider, timers = Provider(), []

    async def limited(ctx):
        try:
            async with asyncio.timeout(None) as timer:
                timers.append(timer)
                await ctx.step("charge", provider.charge, ctx.idempotency_key("charge"))
        except TimeoutError:
            await ctx.step("refund", provider.refund)
            raise Reject("Too slow.") from None

    async with running(Bus(dsn, agents=[job(limited)], version="1")) as bus:
        await bus.start(Go(), task_id="t")
        await until(lambda: provider.did)
        timers[0].reschedule(0)
        await dead_letter(sql)

    async def unlimited(ctx):
        await ctx.step("charge", provider.charge, ctx.idempotency_key("charge"))
        await ctx.step("ship", lambda: provider.did.append("ship"))

    provider.hangs = False
    async with Bus(dsn, agents=[job(unlimited)], version="2") as bus:
        await settled(bus, bus.task("t").replay())
    assert "cleaned up with step 'refund'" in (await dead_letter(sql))["error"]
    assert provider.did == ["charge", "refund"]


async def test_without_keys_a_step_that_failed_is_replayed_after_a_notice(dsn, sql):
    did = []

    async def work(ctx):
        try:
            await ctx.step("work", lambda: did.append(1 // len(did)))
        except Exception:
            await ctx.step("notify", lambda: did.append("notify"))
            raise

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.replay(from_step="work"))
    assert did == ["notify", 1]


@pytest.mark.parametrize("takes_key", ["first", "inside"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"name": "pay", "was": "charge"}),
        ({"name": "pay", "was": "charge"}, {"name": "pay", "was": "charge"}),
        ({"name": "pay", "was": "charge"}, {"name": "pay"}),
        ({"name": "pay", "was": "charge"}, {"name": "bill", "was": ["charge", "pay"]}),
    ],
)
async def test_an_interrupted_step_keeps_its_key_under_a_new_name(dsn, takes_key, before, after):
    provider = Provider()
    await interrupted(dsn, provider.saga(takes_key=takes_key, **before), lambda: provider.did)
    provider.hangs = False
    await deployed(dsn, provider.saga(takes_key=takes_key, **after))
    assert provider.did == ["charge", "ship"]


@pytest.mark.parametrize("hangs", [True, False])
async def test_the_clean_up_of_a_renamed_step_gets_its_old_key(dsn, sql, hangs):
    provider = Provider()
    provider.hangs = hangs
    is_there = (lambda: provider.did) if hangs else (lambda: sql.count("steps WHERE status = 'waiting'"))
    await interrupted(dsn, after_a_step(provider.saga(waits=True)), is_there)
    await sql.skip(600)
    await deployed(dsn, after_a_step(provider.saga("pay", waits=True, was="charge")))
    assert provider.did == ["charge", "refund"]
    assert not await sql.count("dead_letters")


async def test_a_renamed_step_has_one_undo_with_its_old_key(dsn, sql):
    provider, undo = Provider(), Undo(what="charge")

    async def on_undo(ctx, what):
        provider.refund(ctx.undoing.idempotency_key)

    def release(name, **options):
        async def work(ctx):
            await ctx.step(name, provider.charge, ctx.idempotency_key(name), undo=undo, **options)
            ctx.fail("No stock.")

        return work

    await interrupted(dsn, release("charge"), lambda: provider.did, witness([], on_undo))
    provider.hangs = False
    await deployed(dsn, release("pay", was="charge"), witness([], on_undo))
    assert provider.did == ["charge", "refund"]


async def test_a_job_stops_if_nothing_shows_which_name_its_step_had(dsn, sql):
    provider = Provider()
    await interrupted(dsn, provider.saga(), lambda: provider.did)
    provider.hangs = False
    await deployed(dsn, provider.saga("bill", was=["pay", "charge"]))
    assert "idempotency key is not known" in (await dead_letter(sql))["error"]
    async with Bus(dsn, agents=[job(provider.saga("bill", was="charge"))]) as bus:
        await settled(bus, bus.task("t").replay())
        assert provider.did == ["charge", "ship"]
        await settled(bus, bus.task("t").fork(from_step="charge"))
    assert provider.did == ["charge", "ship"] * 2
