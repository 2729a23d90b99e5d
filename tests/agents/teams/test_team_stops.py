"""When a team stops."""

import functools
import operator
from datetime import timedelta

import pytest

from postbus import Bus, DeclarationError, NotFound
from postbus.agents.chat import ChatMessage
from postbus.agents.teams import HandoffTo, MaxTokens, MaxTurns, Outside, RoundRobinTeam, TextMention, TimeLimit, When
from tests.support.talkers import talker

STOPS = {
    "text": (TextMention("DONE"), 2, "'DONE' was said"),
    "text from one": (TextMention("DONE", speaker="ann"), 3, "'DONE' was said by ann"),
    "tokens": (MaxTokens(21), 3, "21 tokens were spent"),
    "handoff": (HandoffTo("boss"), 1, "there was a handoff to boss"),
    "test": (When(lambda message: message.data == 2, reason="it was two"), 2, "it was two"),
    "either": (MaxTurns(4) | TextMention("DONE"), 2, "'DONE' was said"),
    "both": (HandoffTo("boss") & MaxTurns(4), 4, "there was a handoff to boss and turn 4 was reached"),
    "nested": ((MaxTurns(1) | MaxTurns(9)) & (MaxTurns(9) | MaxTokens(20)), 2, "turn 1 was reached and 20 tokens"),
    "long": (functools.reduce(operator.or_, map(MaxTurns, range(2000, 0, -1))), 1, "turn 1 was reached"),
    "never": (TextMention("NEVER"), 5, "max_turns=5 was reached"),
}


async def test_each_condition_stops_at_its_turn_and_says_why(dsn):
    class Speaker(talker("speaker")):
        async def reply(self, history, ctx):
            turn = len(history)
            text = "DONE" if turn in (2, 3) else "<think>DONE</think>Not yet"
            return ChatMessage(text=text, data=turn, tokens=10, handoff="boss" if turn == 1 else None)

    members = [Speaker.named("ann"), Speaker.named("bob")]
    teams = [RoundRobinTeam(name, members, stop=stop, max_turns=5) for name, (stop, _, _) in STOPS.items()]
    async with Bus(dsn, agents={agent for team in teams for agent in team.agents}) as bus:
        tasks = [await team.start(bus, "Say DONE at the end") for team in teams]
        for team, task in zip(teams, tasks, strict=True):
            result, (_, turns, reason) = await team.run(bus, task_id=task.id), STOPS[team.name]
            assert result.turns == turns and result.stop_reason.startswith(reason), team


async def test_time_is_the_databases_and_cuts_no_turn_short(dsn, sql):
    async def slow(history, ctx):
        await sql.skip(3601)
        return "Sorry"

    team = RoundRobinTeam("solo", [talker("ann", "Quick", slow)], stop=TimeLimit(timedelta(hours=1)))
    result = await team.run(Bus(dsn, agents=team.agents), "Go")
    assert (result.turns, result.messages[-1].text, result.stop_reason) == (2, "Sorry", "3,600 s passed")


@pytest.mark.parametrize(("stop", "turns"), [(MaxTurns(9), 2), (Outside() & MaxTurns(3), 3)])
async def test_a_stop_from_outside_lets_the_turn_end_and_does_not_outlast_its_task(dsn, sql, stop, turns):
    async def interrupted(history, ctx):
        await team.stop(bus, "job")
        return "Last words"

    team = RoundRobinTeam("solo", [talker("ann", "First", interrupted)], stop=stop, max_turns=4)
    async with Bus(dsn, agents=team.agents) as bus:
        result = await team.run(bus, "Go", task_id="job")
        assert (result.turns, result.messages[2].text) == (turns, "Last words")
        assert "asked to stop" in result.stop_reason
        await team.stop(bus, "job")
        assert (await team.run(bus, "Again", key="job")).turns == 4
        assert await bus.task("job").status() == "completed"
        with pytest.raises(NotFound):
            await team.stop(bus, "other")
    assert await sql.count("dead_letters") == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: MaxTurns(0),
        lambda: MaxTokens(True),
        lambda: TimeLimit(float("nan")),
        lambda: TextMention(""),
        lambda: When("DONE", reason="done"),
        lambda: MaxTurns(1) or MaxTurns(2),
    ],
)
def test_a_condition_that_makes_no_sense_is_refused(make):
    with pytest.raises(DeclarationError):
        make()
