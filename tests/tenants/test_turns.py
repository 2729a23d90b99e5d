"""Tenants take turns, and each has its own limits."""

import asyncio
from collections import Counter

import pytest

from postbus import Agent, Bus, Context, DeclarationError, Rate, handler
from tests.support import running, until
from tests.support.jobs import Go, job, until_suspended
from tests.support.trees import Part, child


def noting(order):
    async def work(ctx, n=0):
        order.append(ctx.tenant)

    return work


@pytest.mark.parametrize("limit", [{}, {"concurrency": 1}, {"tenant_concurrency": 5}])
async def test_tenants_take_turns_whatever_their_backlogs(limit, dsn):
    order = []
    async with Bus(dsn, agents=[job(noting(order), **limit)], concurrency=1) as bus:
        for tenant, count in (("big", 60), (None, 20), ("small", 10), ("one", 1)):
            await bus.publish_many([Go()] * count, tenant=tenant)
        await bus.run_until_idle()
    assert len(order) == 91
    assert set(order[:4]) == {"big", None, "small", "one"}
    assert Counter(order[:31]) == {"big": 10, None: 10, "small": 10, "one": 1}


async def test_free_slots_are_shared_evenly_across_agents(dsn, sql):
    inside, gate = [], asyncio.Event()

    async def work(ctx, n=0):
        inside.append(ctx.tenant)
        await gate.wait()

    bus = Bus(dsn, agents=[job(work), child(work)], concurrency=12)
    async with bus:
        await bus.publish_many([Go(), Part()] * 20, tenant="both")
        await bus.publish_many([Go()] * 20, tenant="jobs")
        await bus.publish_many([Part()] * 2, tenant="few")
    async with running(bus):
        await until(lambda: len(inside) == 12)
        shares = Counter(inside)
        gate.set()
        await sql.until_count("handled", 62)
    assert shares == {"both": 5, "jobs": 5, "few": 2}


async def test_a_priority_goes_first_and_does_not_set_the_turns_of_the_rest_back(dsn):
    order = []

    async def work(ctx):
        order.append(ctx.tenant)
        ctx.publish(Part(), priority=5)

    async def urgent(ctx, n):
        order.append("urgent")

    async with Bus(dsn, agents=[job(work), child(urgent)], concurrency=1) as bus:
        for tenant in "abc":
            await bus.publish_many([Go()] * 5, tenant=tenant)
        await bus.run_until_idle()
    assert order[1::2] == ["urgent"] * 15
    assert order[::2] == order[:6:2] * 5


async def test_a_delivery_that_comes_due_takes_its_turn_beside_a_thousand_that_did(dsn, sql):
    order = []
    async with Bus(dsn, agents=[job(noting(order))], concurrency=1) as bus:
        await bus.publish_many([Go()] * 1000, tenant="big")
        await sql.execute("UPDATE postbus._deliveries SET run_at = run_at + interval '50s'")
        await bus.publish(Go(), tenant="small", delay=60)
        await bus.publish(Go(), tenant="later", delay=3600)
        await sql.skip(70)
    async with running(bus):
        await until(lambda: len(order) >= 5)
    assert "small" in order[:2] and "later" not in order


async def test_each_tenants_concurrency_is_reached_and_never_passed_by_racing_workers(dsn, sql):
    inside, most, full = Counter(), Counter(), asyncio.Event()

    async def work(ctx):
        inside[ctx.tenant] += 1
        most[ctx.tenant] = max(most[ctx.tenant], inside[ctx.tenant])
        if inside.total() == 6:
            full.set()
        await full.wait()
        await asyncio.sleep(0.005)
        inside[ctx.tenant] -= 1

    agents = [job(work, tenant_concurrency=2)]
    async with running(Bus(dsn, agents=agents, concurrency=4)), running(Bus(dsn, agents=agents, concurrency=4)) as bus:
        for tenant in "abc":
            await bus.publish_many([Go()] * 30, tenant=tenant)
        await sql.until_count("handled", 90)
    assert most == dict.fromkeys("abc", 2)


async def test_a_tenants_rate_holds_up_no_other_nor_work_of_no_tenant(dsn, sql):
    agents = [job(noting([]), tenant_rate=Rate(3, per=3600))]
    handled = "SELECT tenant, count(*) FROM postbus.handled GROUP BY 1"
    async with running(Bus(dsn, agents=agents, concurrency=2)), running(Bus(dsn, agents=agents)) as bus:
        for tenant in ("a", "b", None):
            await bus.publish_many([Go()] * 10, tenant=tenant)
        await sql.until_count("handled", 16)
        assert dict(await sql.rows(handled)) == {"a": 3, "b": 3, None: 10}
        await sql.skip(3601)
        await sql.until_count("handled", 22)
    assert dict(await sql.rows(handled)) == {"a": 6, "b": 6, None: 10}


@pytest.mark.slow
async def test_a_newcomer_gets_past_a_crowd_of_tenants_at_their_limits(dsn, sql):
    async with running(Bus(dsn, agents=[job(noting([]), tenant_rate=Rate(1, per=3600))])) as bus:
        await sql.execute("SELECT postbus.publish('Go', '{}', tenant => 't' || n / 2) FROM generate_series(0, 1999) n")
        await sql.until_count("handled", 1000)
        await bus.ask(Go(), to="Job", tenant="new", timeout=30)
    assert await sql.count("handled") == 1001


@pytest.mark.slow
@pytest.mark.parametrize(("keyword", "tenant"), [("tenant_rate", "a"), ("rate", "a"), ("rate", None)])
async def test_a_handler_that_resumes_is_neither_counted_nor_held_up_by_a_rate(keyword, tenant, dsn, sql):
    async def work(ctx):
        await ctx.sleep(60)

    async with running(Bus(dsn, agents=[job(work, **{keyword: Rate(2, per=3600)})])) as bus:
        await bus.publish(Go(), tenant=tenant)
        await until_suspended(sql)
        await sql.skip(61)
        await sql.until_count("handled", 1)
        await bus.publish_many([Go()] * 5, tenant=tenant)
        await until_suspended(sql)
        await sql.skip(200)
        await sql.until_count("handled", 2)
        assert await sql.count("pending WHERE status = 'ready'") == 4


@pytest.mark.parametrize("keywords", [{"tenant_concurrency": 0}, {"tenant_rate": 5}])
def test_a_bad_limit_is_refused(keywords):
    class Bad(Agent, **keywords):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None: ...

    with pytest.raises(DeclarationError, match=next(iter(keywords))):
        Bus("postgresql://", agents=[Bad])
