"""AutoGen's model calls cost what the price table or `set_price` says."""

import asyncio
from decimal import Decimal

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient

from postbus import Budget, Bus
from postbus.agents.autogen import DurableRuntime
from tests.agents.autogen.test_autogen_defaults import GO, in_handler
from tests.apps.autogen_teams import INFO
from tests.support.model_server import model_server

pytestmark = pytest.mark.filterwarnings("ignore:Resolved model mismatch")  # the mock always answers as gpt-4o

ONE_CALL = Decimal("0.0035")  # 1,000 tokens in at $2.50 a million, and 100 out at $10


@pytest.fixture
async def runtime(dsn):
    async with DurableRuntime(dsn) as runtime:
        yield runtime


@pytest.fixture
async def served(monkeypatch):
    clients = []

    def client(model):
        clients.append(OpenAIChatCompletionClient(model=model, base_url=server.env["OPENAI_BASE_URL"], model_info=INFO))
        return clients[-1]

    async with model_server(lambda _: "Hello.") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.client = client
        yield server
        for each in clients:
            await each.close()


@pytest.mark.parametrize("streams", [False, True])
async def test_a_listed_model_has_its_cost_and_an_answer_from_a_cache_has_none(runtime, served, sql, streams):
    async def work():
        client = ChatCompletionCache(served.client("gpt-4o"))
        for _ in range(2):
            result = [item async for item in client.create_stream(GO)][-1] if streams else await client.create(GO)
        return result.content

    assert (await in_handler(runtime, work), len(served.requests)) == ("Hello.", 1)
    assert await sql.rows("SELECT tokens, cost, unpriced_model FROM postbus.tasks") == [(1100, ONE_CALL, None)]


async def test_a_call_that_names_another_model_has_that_ones_cost(runtime, served, sql):
    async def work():
        return (await served.client("gpt-4o-mini").create(GO, extra_create_args={"model": "gpt-4o"})).content

    await in_handler(runtime, work)
    assert (served.requests[0]["model"], await sql.value("SELECT cost FROM postbus.tasks")) == ("gpt-4o", ONE_CALL)


@pytest.mark.slow
async def test_an_unknown_model_pauses_a_run_with_a_cost_budget_until_it_has_a_price(runtime, served, dsn, sql):
    def make_team(runtime):
        return RoundRobinGroupChat([AssistantAgent("ann", served.client("acme-1"))], max_turns=3)

    await runtime.register_team("poets", make_team)
    async with Bus(dsn) as bus, DurableRuntime(dsn) as caller:
        run = asyncio.create_task(caller.run_team("poets", run_id="job", task="Go"))
        await sql.until_count("tasks", 1)
        await bus.task("job").set_budget(Budget(cost=1))
        runtime.start()
        await sql.until_count("tasks WHERE status = 'paused' AND unpriced_model = 'acme-1'", 1)
        await sql.until_count("pending WHERE worker IS NOT NULL", 0)
        assert len(served.requests) == 1
        await bus.set_price("acme-1", input=2.5, output=10)
        assert len((await asyncio.wait_for(run, 60)).messages) == 4
    assert len(served.requests) == 3
    assert await sql.rows("SELECT tokens, cost, unpriced_model FROM postbus.tasks") == [(3300, 3 * ONE_CALL, None)]
    charges = "SELECT model, input_tokens, cost, label FROM postbus.spending c JOIN postbus.steps s ON s.name = c.step"
    assert await sql.rows(charges) == [("acme-1", 1000, ONE_CALL, "ann model")] * 3
    assert await sql.count("steps WHERE label ~ '[0-9]'") == 0
