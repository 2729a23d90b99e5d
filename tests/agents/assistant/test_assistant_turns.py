"""A chat turn as a task, and what the next turn knows of one that was stopped."""

import asyncio
from itertools import pairwise

import pytest
from pydantic import BaseModel
from pydantic_ai import ToolCallPart, ToolReturnPart

from postbus import Budget, Bus, Drop, Intervention, Reject
from postbus.agents.assistant import Assistant
from postbus.agents.chat import ChatMessage, Participant
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from postbus.recovery.rebuild.instances import rebuild
from tests.apps.forecaster import Forecaster
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.kills import Kills
from tests.support.models import Script, call
from tests.support.talkers import talker, texts

STOPPED = "(Stopped before the reply.)"


def say(bus, text, to="Support", **options):
    return bus.start(ChatMessage(text=text), to=to, key="chat", task_id=text, **options)


def told(messages):
    """A request in short. Each tool call must have its result in the next message."""
    for asking, answering in pairwise(messages):
        calls = [part.tool_call_id for part in asking.parts if isinstance(part, ToolCallPart)]
        assert calls == [part.tool_call_id for part in answering.parts if isinstance(part, ToolReturnPart)]
    return [(p.tool_name, p.args) if isinstance(p, ToolCallPart) else p.content for m in messages for p in m.parts]


def look_up(order: int) -> str:
    return f"order {order} is late"


def refund(order: int) -> str:
    return "refunded"


def support(script, *tools, **settings):
    return Assistant.declare("Support", model=script.model, tools=[look_up, refund, *tools], **settings)


async def history(sql):
    return await sql.column("SELECT text FROM postbus.transcripts ORDER BY conversation, position")


async def test_a_turn_streams_waits_for_approval_and_completes_with_the_reply(dsn, sql):
    agent = support(Script(call("refund", order=7), "Done."), approval=["refund"], stream=True)
    async with running(Bus(dsn, agents=[agent])) as bus:
        task = await say(bus, "one", to=agent, budget=Budget(tokens=10_000))
        await bus.answer(await until(lambda: sql.value("SELECT wait_id FROM postbus.approvals")), True)
        assert "".join([chunk.text async for chunk in task.stream()]) == "Done."
        assert (await task.result(30, returns=ChatMessage)).text == "Done."


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("where", ["running", "approval", "budget", "streamed"])
async def test_the_next_turn_has_the_message_and_the_finished_tools_of_a_stopped_one(dsn, sql, where, how):
    began = asyncio.Event()

    async def hang(order: int) -> str:
        began.set()
        await asyncio.Event().wait()

    second = [] if where == "budget" else [call("hang" if where == "running" else "refund", order=7)]
    script = Script(call("look_up", order=7), *second, "B", "C")
    agent = support(script, hang, approval=["refund"], stream=where == "streamed")
    async with running(Bus(dsn, agents=[agent])) as bus:
        task = await say(bus, "one", deadline=600, budget=Budget(tokens=10) if where == "budget" else None)
        if where == "budget":  # the budget lets no tool begin
            await sql.until_count("_deliveries WHERE state = 'paused'", 1)
        else:
            await (began.wait() if where == "running" else sql.until_count("_deliveries WHERE state = 'waiting'", 1))
        await (task.cancel() if how == "cancel" else sql.skip(600))
        await (await say(bus, "two")).result(30)
        await (await say(bus, "three")).result(30)
    work = [("look_up", {"order": 7}), "order 7 is late", STOPPED]
    before = ["one\n\ntwo"] if where == "budget" else ["one", *work, "two"]
    assert told(script.requests[-2]) == before
    assert told(script.requests[-1]) == [*before, "B", "three"]


async def test_an_unsafe_call_that_was_cut_short_is_told_as_unknown(dsn):
    began = asyncio.Event()

    async def pay(amount: int) -> str:
        began.set()
        await asyncio.Event().wait()

    script = Script(call("pay", amount=5), "B")
    async with running(Bus(dsn, agents=[support(script, pay, once=["pay"])])) as bus:
        task = await say(bus, "one")
        await began.wait()
        await task.cancel()
        await (await say(bus, "two")).result(30)
    assert "Whether it took effect is unknown" in told(script.requests[-1])[2]


async def test_a_turn_that_is_cancelled_in_the_queue_keeps_its_place(dsn, sql):
    async def waits(history, ctx):
        return await ctx.wait_for("go")

    agent = talker("Support", waits, waits, "C")
    async with Bus(dsn, agents=[agent]) as bus:
        one, two, three = [await say(bus, text) for text in ("one", "two", "three")]
        await two.cancel()
        await bus.run_until_idle()
        await one.signal("go", "A")
        await bus.run_until_idle()
        assert (await three.result(5))["text"] == "C"
    assert [texts(turn) for turn in agent.turns] == [["one"], ["one"], ["one", "A", "two", "three"]]
    assert await history(sql) == ["one", "A", "two", "three", "C"]


async def test_a_timed_out_turn_that_is_replayed_after_another_is_there_once(dsn, sql):
    agent = talker("Support", "B", "A", "C", history_limit=5)
    async with Bus(dsn, agents=[agent]) as bus:
        one = await say(bus, "one", deadline=600)
        await sql.skip(600)
        await say(bus, "two")
        await bus.run_until_idle()
        await one.replay(deadline=600, out_of_order=True)
        await say(bus, "three")
        await bus.run_until_idle()
    assert [texts(turn) for turn in agent.turns] == [
        ["one", "two"],
        ["two", "B", "one"],
        ["one", "two", "B", "A", "three"],
    ]


async def test_what_interventions_or_the_participant_refused_stays_out(dsn, sql):
    class Guard(Intervention):
        async def on_send(self, message, envelope):
            return message.model_copy(update={"text": message.text.replace("1234", "****")})

        async def on_receive(self, message, envelope):
            if message.text == "rude":
                raise Drop("rude")
            return message

    agent = talker("Support", Reject("too long"))
    async with Bus(dsn, agents=[agent], interventions=[Guard()]) as bus:
        await say(bus, "failed")
        await bus.run_until_idle()
        start = "SELECT postbus.start('postbus.ChatMessage', $1::text, key => 'chat', to_agent => 'Support')"
        for payload in ('{"text": "pin 1234"}', '{"text": "rude"}', '{"text": 5}'):
            await bus.task(await sql.value(start, payload)).cancel()
        await bus.task("failed").cancel()
        await say(bus, "next")
        await bus.run_until_idle()
    assert texts(agent.turns[-1]) == ["pin ****", "next"]


async def test_a_rebuild_gives_each_turn_the_history_that_it_had(dsn):
    class Seen(BaseModel):
        turns: list[list[str]] = []

    class Support(Participant[Seen]):
        async def reply(self, history, ctx):
            self.state.turns.append(texts(history))
            return "ok"

    async with Bus(dsn, agents=[Support]) as bus:
        for stopped, answered in (("one", "two"), ("three", "four")):
            await (await say(bus, stopped)).cancel()
            await say(bus, answered)
            await bus.run_until_idle()
        declared = bus._declared
        found = rebuild(bus._connections.db, declared, declared["Support"], None, version=bus._version, check=True)
        (rebuilt,) = [each async for each in found]
    assert (rebuilt.refusal, rebuilt.derived) == (None, rebuilt.stored)
    assert '[["one","two"],["one","two","ok","three","four"]]' in rebuilt.stored


@pytest.mark.slow
async def test_prune_keeps_a_stopped_turn_as_long_as_its_conversation(dsn, sql):
    agent, day = talker("Support", "A", "D"), 86_400

    async def prune(days):
        await sql.skip(days * day)
        await Cli(dsn).ok("prune", "--older-than", "10d")

    async with Bus(dsn, agents=[agent]) as bus:
        await say(bus, "one")
        await bus.run_until_idle()
        await (await say(bus, "two")).cancel()
        await bus.run_until_idle()
        await sql.skip(9 * day)
        await (await say(bus, "three")).cancel()
        await bus.run_until_idle()
        await prune(15)
        await say(bus, "four")
        await bus.run_until_idle()
        assert texts(agent.turns[-1]) == ["one", "A", "two", "three", "four"]
        await prune(24)
        assert await history(sql) == ["one", "A", "two", "three", "four", "D"]
        await (await say(bus, "five")).cancel()
        await bus.run_until_idle()
        await prune(40)
    assert await sql.count("tasks") == await sql.count("_chat_entries") == 0


async def test_a_stopped_turn_that_revision_0002_went_past_is_not_added_out_of_order(dsn, sql):
    agent = talker("Support", "B")
    async with Bus(dsn, agents=[agent]) as bus:
        await (await say(bus, "one")).cancel()
        await sql.value("UPDATE postbus._withdrawn SET reason = 'unseen'")
        await say(bus, "two")
        await bus.run_until_idle()
        await (await say(bus, "three")).cancel()
        await sql.value("UPDATE postbus._withdrawn SET reason = 'cancelled'")
        await sql.value("UPDATE postbus._steps SET version = NULL")
        await say(bus, "four")
        await bus.run_until_idle()
    assert texts(agent.turns[-1]) == ["two", "B", "three", "four"]


async def test_a_team_takes_a_task_by_name_and_hears_one_that_was_cancelled_unopened(dsn):
    ann = talker("ann", "A", "B", "C", "D")
    team = RoundRobinTeam("desk", [ann], stop=MaxTurns(2))
    async with Bus(dsn, agents=team.agents) as bus:
        await say(bus, "one", to=team.name)
        assert (await team.run(bus, task_id="one")).messages[-1].text == "B"
        await (await say(bus, "two", to=team.name)).cancel()
        three = await say(bus, "three", to=team.name)
        await bus.run_until_idle()
        assert (await three.result(5))["text"] == "D"
    assert texts(ann.turns[2]) == ["one", "A", "B", "two", "three"]


@pytest.mark.slow
@pytest.mark.timeout(180)
async def test_a_stopped_turn_is_added_once_when_every_commit_is_followed_by_a_kill(dsn, sql, tmp_path):
    async with Bus(dsn, agents=[Forecaster]) as bus:
        await (await say(bus, "one", to=Forecaster)).cancel()
        task = await say(bus, "two", to=Forecaster)
        assert await Kills(dsn, tmp_path, "tests.apps.forecaster:bus").chain(task) >= 5
    assert await history(sql) == ["one", "two", "Take a coat."]
    assert await sql.count("_chat_histories") == 3
