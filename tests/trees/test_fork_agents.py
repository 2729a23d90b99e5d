"""Forks of a coordinator, of an assistant and of AutoGen's agents are right, or are refused."""

import pytest
from autogen_core import AgentId

from postbus import Bus, InvalidInput
from postbus.agents.assistant import Assistant, durably
from postbus.agents.autogen import DurableRuntime
from postbus.agents.chat import ChatMessage
from tests.agents.autogen.test_autogen import Note, scribe
from tests.agents.test_coordinator import shop
from tests.apps.autogen_teams import round_robin
from tests.recovery.test_fork import team
from tests.support.agent_runs import agent_on
from tests.support.cli import Cli
from tests.support.forking import Calls, result, settled
from tests.support.jobs import Go, job
from tests.support.models import Script, call

CALLS = Calls()
team_bus = Bus(agents=team(CALLS))


async def step_names(sql):
    return await sql.column("SELECT name FROM postbus.steps WHERE kind = 'step' ORDER BY started_at")


@pytest.mark.parametrize("step", [None, "pay", "join"])
async def test_a_coordinator_joins_once_in_a_fork_with_every_part(dsn, sql, step):
    async with shop(dsn) as bus:
        task = await bus.brief("ab", ["a", "b"], "t", timeout=600)
        assert await result(bus, task.fork(from_step=step, task_id="f")) == [["a", "b"], [], [], False]
        await settled(bus, sql.skip(700))
        assert (bus.paid["join t"], bus.paid["join f"]) == (1, 1)
        assert bus.paid["a"] + bus.paid["b"] in {None: [4], "pay": [3, 4], "join": [2]}[step]
    assert await sql.count("failures") == 0


async def test_a_run_of_an_agent_goes_on_from_its_last_request(dsn, sql):
    looked_up = []

    def look_up(order: int) -> str:
        looked_up.append(order)
        return "late"

    script = Script(call("look_up", order=7), "first", "second")
    agent = agent_on(script.model, look_up)

    async def work(ctx):
        with durably(ctx, name="a"):
            ctx.complete((await agent.run("go")).output)

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        assert await result(bus, task.fork(from_step=(await step_names(sql))[-1])) == "second"
    assert looked_up == [7]
    assert [part.content for part in script.requests[-1][-1].parts] == ["late"]


async def test_a_chat_turn_is_forked_unless_its_conversation_is_shared(dsn, sql):
    script = Script("first", "second", "third", "shared")
    async with Bus(dsn, agents=[Assistant.declare("Support", model=script.model)]) as bus:
        task = await settled(bus, bus.start(ChatMessage(text="hello"), to="Support"))
        step = (await step_names(sql))[-1]

        assert (await result(bus, task.fork(message=ChatMessage(text="hi"))))["text"] == "second"
        assert (await result(bus, task.fork(from_step=step)))["text"] == "third"
        assert [[p.content for m in each for p in m.parts] for each in script.requests] == [
            ["hello"],
            ["hi"],
            ["hello"],
        ]
        shared = await settled(bus, bus.start(ChatMessage(text="hello"), to="Support", key="chat"))
        for from_step in (None, step):
            with pytest.raises(InvalidInput, match="which other tasks share"):
                await shared.fork(from_step=from_step)


async def test_an_autogen_agent_with_state_refuses_a_fork(dsn, sql):
    runtime = DurableRuntime(dsn)
    try:
        await scribe(runtime, "a")
        runtime.start()
        await runtime.send_message(Note("one"), AgentId("a", "default"))
    finally:
        await runtime.close()
    task_id = await sql.value("SELECT task_id FROM postbus.tasks")
    assert "which other tasks share" in await Cli(dsn).fails("fork", task_id)


async def test_the_job_of_an_autogen_team_refuses_a_fork(dsn, sql, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    async with DurableRuntime(dsn, namespace="test") as runtime:
        await runtime.run_team(round_robin, run_id="job", task="Write.")
    async with Bus(dsn) as bus:
        for step in (None, (await step_names(sql))[1]):
            with pytest.raises(InvalidInput, match=r"AutoGen team.* new run_id"):
                await bus.task("job").fork(from_step=step)
    assert await sql.column("SELECT task_id FROM postbus.tasks") == ["job"]


async def test_the_command_derives_an_earlier_state_from_the_code_of_a_bus(dsn):
    CALLS.clear()
    async with Bus(dsn, agents=team(CALLS)) as bus:
        await settled(bus, bus.start(Go(), task_id="t"))
        assert "--bus MODULE:BUS" in await Cli(dsn).fails("fork", "t", "--from-step", "sum")
        id = await Cli(dsn).ok("fork", "t", "--from-step", "sum", "--bus", f"{__name__}:team_bus")
        await bus.run_until_idle()
        assert await bus.task(id.strip()).result(0) == ["part0-1", "part1-1", "plan1", "sum2"]
