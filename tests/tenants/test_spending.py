"""The view `spending` has each charge once, at its time and with its step, and its sums are those of the tasks."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, handler
from postbus.agents.assistant import Assistant
from postbus.agents.chat import ChatMessage
from tests.support import running
from tests.support.jobs import Go, job
from tests.support.models import Script, call
from tests.support.serving import api_fixture, ok  # noqa: F401

CALL = {"model": "acme", "input_tokens": 1_000_000, "output_tokens": 500_000}


async def charges(sql, columns):
    return await sql.rows(f"SELECT {columns} FROM postbus.spending ORDER BY at")


async def assert_sums_agree(sql):
    sums = "SELECT sum(tokens), coalesce(sum(cost), 0) FROM postbus.{}".format
    assert await sql.rows(sums("spending")) == await sql.rows(sums("usage"))
    in_tasks = await sql.rows(sums("spending WHERE task_id IS NOT NULL"))
    assert in_tasks == await sql.rows(sums("tasks WHERE parent_id IS NULL"))


@pytest.mark.parametrize("task_id", ["t", None])
async def test_each_charge_is_a_row_with_its_step_also_in_a_failed_attempt(dsn, sql, task_id):
    async def work(ctx):
        async def outer() -> None:
            ctx.spend(tokens=1)  # it is stored with the inner step's result
            await ctx.step("inner", lambda: ctx.spend(tokens=2, cost=0.5))
            ctx.spend()

        async def shaky() -> None:
            ctx.spend(**CALL, cost=ctx.attempt)
            if ctx.attempt == 1:
                raise ConnectionError

        await ctx.step("outer", outer)
        await ctx.step("shaky", shaky)
        ctx.spend(model="painter", cost=4)

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        await bus.set_price("painter", input=1, output=1)
        await bus.publish(Go(), task_id=task_id, key="k", tenant="a")
        await sql.until_count("handled WHERE agent = 'Job'", 1)

    assert set(await charges(sql, "tenant, task_id, agent, key")) == {("a", task_id, "Job", "k")}
    assert await charges(sql, "step, model, input_tokens, output_tokens, tokens, cost") == [
        ("outer", None, None, None, 1, 0),
        ("inner", None, None, None, 2, 0.5),
        ("shaky", "acme", 1_000_000, 500_000, 1_500_000, 1),
        ("shaky", "acme", 1_000_000, 500_000, 1_500_000, 2),
        (None, "painter", None, None, 0, 4),
    ]
    assert await sql.rows("SELECT tokens, cost FROM postbus.usage") == [(3_000_003, 7.5)]
    assert await sql.rows("SELECT tokens, cost FROM postbus.tasks") == [(3_000_003, 7.5)] * bool(task_id)


async def test_steps_that_run_side_by_side_each_have_their_own_charge(dsn, sql):
    async def work(ctx):
        all_have_spent = asyncio.Barrier(3)

        async def pay(n: int) -> None:
            ctx.spend(tokens=n)
            await all_have_spent.wait()

        await asyncio.gather(*(ctx.step(f"pay {n}", pay, n) for n in (1, 2, 3)))

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    assert sorted(await charges(sql, "step, tokens")) == [("pay 1", 1), ("pay 2", 2), ("pay 3", 3)]
    await assert_sums_agree(sql)


async def test_a_charge_keeps_its_time_although_its_handler_commits_a_day_later(dsn, sql):
    has_spent, may_end = asyncio.Event(), asyncio.Event()

    async def work(ctx):
        ctx.spend(tokens=1)
        has_spent.set()
        await may_end.wait()

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        await sql.until_count("workers", 1)
        await sql.skip(24 * 3600)  # which the worker may not have heard of when it spends
        await bus.publish(Go())
        await has_spent.wait()
        await sql.skip(48 * 3600)
        may_end.set()
        await sql.until_count("handled", 1)
    since, until = await sql.row("SELECT at - started_at, handled_at - at FROM postbus.spending, postbus.handled")
    assert timedelta() <= since < timedelta(hours=1) and until > timedelta(hours=23)


@pytest.mark.parametrize("name", ["acme", "acme-2031"])
async def test_a_call_with_no_price_is_one_row_that_gets_its_cost_later(dsn, sql, name):
    async def work(ctx):
        await ctx.step("call", lambda: ctx.spend(**CALL, answered_as="acme-2031"))

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go(), tenant="a")
        await bus.publish(Go(), tenant="b")
        await bus.run_until_idle()
        before = await charges(sql, "at, tenant, step, model, tokens")
        assert await charges(sql, "cost") == [(None,), (None,)]
        assert await sql.rows("SELECT cost, unpriced_model FROM postbus.usage") == [(0, "acme")] * 2
        await assert_sums_agree(sql)

        await bus.set_price(name, input=2, output=4)
        await bus.set_price(name, input=100, output=100)
    assert await charges(sql, "at, tenant, step, model, tokens") == before
    assert await charges(sql, "cost") == [(4,), (4,)]
    assert await sql.rows("SELECT cost, unpriced_model FROM postbus.tasks") == [(4, None)]
    await assert_sums_agree(sql)


async def test_usage_keeps_tenants_apart_outside_tasks(dsn, sql):
    async def work(ctx):
        ctx.spend(tokens=10)

    async with Bus(dsn, agents=[job(work)]) as bus:
        for count, tenant in enumerate(("a", "b", None), 1):
            await bus.publish_many([Go()] * count, tenant=tenant)
        await bus.run_until_idle()
    expected = {"a": 10, "b": 20, None: 30}
    assert dict(await sql.rows("SELECT tenant, tokens FROM postbus.usage")) == expected
    assert dict(await sql.rows("SELECT tenant, sum(tokens) FROM postbus.spending GROUP BY tenant")) == expected


async def test_one_tenants_charges_of_a_day_are_found_by_index(sql):
    await sql.execute("SET enable_seqscan = off")
    plan = await sql.column("EXPLAIN SELECT * FROM postbus.spending WHERE tenant = 'a' AND at > '2030-01-01'")
    assert ["tenant = 'a'" in line and "at >" in line for line in plan if "Index Cond" in line] == [True]


async def test_a_run_whose_commit_is_refused_has_still_spent(dsn, sql):
    has_spent, may_end = asyncio.Event(), asyncio.Event()

    class Count(BaseModel):
        n: int = 0

    class Counter(Agent[Count]):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            ctx.spend(tokens=1 + self.state.n)
            has_spent.set()
            await may_end.wait()

    async with running(Bus(dsn, agents=[Counter])) as bus:
        await bus.start(Go(), key="k")
        await has_spent.wait()
        await bus.import_state(Counter, {"k": {"n": 9}})
        may_end.set()
        await sql.until_count("handled", 1)
    assert await charges(sql, "tokens") == [(1,), (10,)]
    await assert_sums_agree(sql)


async def test_a_fork_pays_only_for_the_steps_that_it_runs(dsn, sql):
    async def work(ctx):
        for name in ("outline", "draft"):
            await ctx.step(name, lambda: ctx.spend(tokens=5))
        ctx.complete()

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        await task.fork(from_step="draft", task_id="f")
        await bus.run_until_idle()
    assert await charges(sql, "task_id, step") == [("t", "outline"), ("t", "draft"), ("f", "draft")]
    await assert_sums_agree(sql)


async def test_an_assistant_has_a_row_for_each_response_and_labels_without_rounds_or_ids(dsn, sql):
    def weather(city: str) -> str:
        return "rain"

    script = Script([call("weather", city="Oslo"), call("weather", city="Rome")], "Rain.")
    async with Bus(dsn, agents=[Assistant("Bot", script.model, tools=[weather])]) as bus:
        await bus.send(ChatMessage(speaker="Ann", text="Weather?"), to="Bot", key="trip", tenant="a")
        await bus.run_until_idle()
    assert await charges(sql, "tenant, key, step, input_tokens, output_tokens, tokens, cost") == [
        ("a", "trip", f"Bot/{n}/model", 10, 5, 15, None) for n in (1, 2)
    ]
    labels = await sql.column("SELECT label FROM postbus.steps WHERE name ^@ 'Bot/' ORDER BY 1")
    assert labels == ["Bot model", "Bot model", "Bot weather", "Bot weather"]


async def test_an_http_agent_has_a_row_for_each_report_and_none_for_a_repeat(api, dsn, sql):
    ok(await api.put("/api/agents/Remote", json={"subscriptions": [{"type": "Go"}]}))
    async with Bus(dsn) as bus:
        await bus.start(Go(), task_id="t", key="k", tenant="a")
    for verb, body in (("fail", {"error": "busy", "delay": 0, "tokens": 7}), ("complete", CALL | {"cost": 0.1})):
        (delivery,) = ok(await api.post("/api/agents/Remote/claim", json={"lease": 600, "wait": 30}))["deliveries"]
        for _ in range(2):
            ok(await api.post(f"/api/leases/{delivery['lease']}/{verb}", json=body))
    assert await charges(sql, "tenant, task_id, agent, key, step, model, tokens, cost") == [
        ("a", "t", "Remote", "k", None, None, 7, 0),
        ("a", "t", "Remote", "k", None, "acme", 1_500_000, Decimal("0.1")),
    ]
    await assert_sums_agree(sql)
