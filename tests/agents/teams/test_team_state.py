"""Saving a conversation, and loading it by participant name."""

import json

import pytest
from pydantic import BaseModel

from postbus import Bus, InvalidInput, NotFound
from postbus.agents.chat import Participant, Person
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from tests.support import running, until
from tests.support.talkers import talker, texts


class Count(BaseModel):
    turns: int = 0


class Counter(Participant[Count]):
    async def reply(self, history, ctx):
        self.state.turns += 1
        thoughts = [message.thinking for message in history if message.thinking]
        return f"<think>{ctx.agent}</think>{ctx.agent} {self.state.turns} after {len(history)} {thoughts}"


ann, bob, cy = (Counter.named(name) for name in ("ann", "bob", "cy"))


async def test_a_loaded_conversation_goes_on_as_the_original_does(dsn):
    team = RoundRobinTeam("office", [ann, RoundRobinTeam("inner", [bob, cy], stop=MaxTurns(1))], stop=MaxTurns(3))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        await team.run(bus, "Go", key="old", host=False)
        state = json.loads(json.dumps(await team.save_state(bus, "old")))
        await team.load_state(bus, "new", state)
        assert await team.save_state(bus, "new") == state
        old, new = [await team.run(bus, "More", key=key, host=False) for key in ("old", "new")]

    assert list(state["participants"]) == ["ann", "inner", "inner/bob", "inner/cy"]
    assert state["participants"]["ann"]["state"] == {"turns": 2}
    assert new.messages == old.messages
    assert texts(new.messages)[1:] == ["cy 1 after 5 []", "ann 3 after 6 ['ann', 'ann']", "bob 2 after 7 ['bob']"]


async def test_state_goes_by_name_to_another_team_with_another_order_and_a_newcomer(dsn):
    first, second = (
        RoundRobinTeam("a", [ann, bob], stop=MaxTurns(1)),
        RoundRobinTeam("b", [bob, cy, ann], stop=MaxTurns(3)),
    )
    async with running(Bus(dsn, agents={*first.agents, *second.agents})) as bus:
        await first.run(bus, "Go", key="chat", host=False)
        await second.load_state(bus, "chat", await first.save_state(bus, "chat"))
        result = await second.run(bus, "More", key="chat", host=False)
    assert texts(result.messages)[1:] == ["bob 1 after 3 []", "cy 1 after 2 []", "ann 2 after 5 ['ann']"]


async def test_what_cannot_be_saved_or_loaded_is_refused_and_changes_nothing(dsn, sql):
    team = RoundRobinTeam("pair", [ann, talker("dee"), Person.named("boss")], stop=MaxTurns(2))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        with pytest.raises(NotFound, match="no conversation 'chat'"):
            await team.save_state(bus, "chat")
        await team.run(bus, "Go", key="chat", host=False)
        state = await team.save_state(bus, "chat")
        await team.start(bus, "More", key="chat")
        await until(lambda: sql.count("questions"))
        with pytest.raises(InvalidInput, match="still under way"):
            await team.save_state(bus, "chat")
        with pytest.raises(InvalidInput, match="already has a conversation"):
            await team.load_state(bus, "chat", state)
        for wrong, complaint in [
            ([], "not what save_state returned"),
            (state | {"version": 2}, "version"),
            (state | {"messages": []}, "missing"),
            (state | {"participants": {"anne": {}}}, "participant 'anne'"),
            (state | {"participants": {"ann": {"state": {"turns": "many"}}}}, "turns"),
        ]:
            with pytest.raises(InvalidInput, match=complaint):
                await team.load_state(bus, "new", wrong)
    assert await sql.count("agent_states WHERE key LIKE 'new%'") == 0
    assert await sql.count("transcripts WHERE conversation LIKE 'new%'") == 0
