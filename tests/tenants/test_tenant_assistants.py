"""An assistant's model gets nothing of another tenant: no history, no fact, no MCP session."""

import sys

import pytest

from postbus import Bus
from postbus.agents.assistant import Assistant, current_context
from postbus.agents.chat import ChatMessage
from tests.apps import mcp_browser
from tests.apps.note_takers import NOTING
from tests.support import running, until
from tests.support.models import Script, call, model, results

TENANTS = ("acme", "bolt", None)


async def say(bus, tenant, text, key="k"):
    return (await bus.ask(ChatMessage(text=text), to="Bot", key=key, tenant=tenant, returns=ChatMessage)).text


async def test_a_request_holds_only_its_tenants_history(dsn):
    script = Script(*["Yes."] * 6)
    async with running(Bus(dsn, agents=[Assistant.named("Bot", model=script.model)])) as bus:
        for tenant in TENANTS * 2:
            await say(bus, tenant, f"I am {tenant}.")
    for tenant, request in zip(TENANTS, script.requests[3:], strict=True):
        assert [part.content for each in request for part in each.parts] == [
            f"I am {tenant}.",
            "Yes.",
            f"I am {tenant}.",
        ]


@pytest.mark.slow
@pytest.mark.parametrize("memory", [True, "handbook", "notes/{key}", lambda ctx: "one"])
async def test_no_memory_is_shared_across_tenants(dsn, memory):
    async with running(Bus(dsn, agents=[Assistant.named("Bot", model=NOTING, memory=memory)])) as bus:
        for tenant in TENANTS:
            await say(bus, tenant, f"Note: The code is {tenant}.")
        for tenant in TENANTS:
            assert await say(bus, tenant, "The code?") == f"From your memory:\n- The code is {tenant}.\n\nThe code?"


async def test_an_inserted_fact_is_its_tenants_under_every_key_and_is_forgotten_there_alone(dsn, sql):
    await sql.value("INSERT INTO postbus.memories (memory, text) VALUES ('handbook', 'Oslo is icy.')")
    await sql.value("INSERT INTO postbus.memories (memory, tenant, text) VALUES ('handbook', 'acme', 'Oslo is icy.')")

    def answer(messages, info):
        last = messages[-1].parts[-1].content
        return call("forget", text="Oslo is icy.") if last == "Drop it." else last

    async with running(Bus(dsn, agents=[Assistant.named("Bot", model=model(answer), memory="handbook")])) as bus:
        for key in ("one", "two"):
            assert ["icy" in await say(bus, tenant, "Oslo?", key) for tenant in TENANTS] == [True, False, True]
        assert [await say(bus, t, "Drop it.") for t in ("bolt", "acme")] == ["No saved fact has that text.", "Deleted."]
    assert await sql.column("SELECT tenant FROM postbus.memories") == [""]


async def test_a_tool_learns_the_tenant_and_its_approval_shows_it(dsn, sql):
    def whose() -> str:
        return f"{current_context().tenant}"

    asking = model(lambda messages, info: (results(messages) or [call("whose")])[0])
    async with running(
        Bus(dsn, agents=[Assistant.named("Bot", model=asking, tools=[whose], approval=["whose"])])
    ) as bus:
        tasks = {t: await bus.start(ChatMessage(text="Whose?"), to="Bot", key="k", tenant=t) for t in TENANTS}
        await until(lambda: sql.value("SELECT count(*) = 3 FROM postbus.approvals"))
        for tenant, signal in await sql.rows("SELECT tenant, signal FROM postbus.approvals"):
            await tasks[tenant].signal(signal, True)
            assert (await tasks[tenant].result(30))["text"] == f"{tenant}"


@pytest.mark.slow
async def test_each_tenant_has_its_own_mcp_process_for_a_key(dsn):
    def browsing(messages, info):
        url = messages[-1].parts[-1].content
        return str(said[0]) if (said := results(messages)) else call("browse", url="" if url == "look" else url)

    web = {"command": sys.executable, "args": [mcp_browser.__file__]}
    async with running(Bus(dsn, agents=[Assistant.declare("Bot", model=model(browsing), mcp={"web": web})])) as bus:
        await say(bus, "acme", "bank")
        assert [(await say(bus, tenant, "look")).split()[0] for tenant in TENANTS] == ["bank", "blank", "blank"]
