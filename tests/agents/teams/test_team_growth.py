"""What is said is stored once, however many hear it and however long they talk."""

import pytest

from postbus import Bus
from postbus.agents.hub import Hub
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from tests.support import running
from tests.support.talkers import talker

TABLES = "SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r'"


async def over_all_rows(sql, measure):
    return sum([await sql.value(f"SELECT coalesce({measure}, 0) FROM {name} t") for name in await sql.column(TABLES)])


async def test_a_message_is_in_one_row_of_the_database_whoever_heard_it(dsn, sql):
    members = [talker("ann", "said-in-team", "said-in-hub"), talker("bob"), talker("cy")]
    team = RoundRobinTeam("trio", members, stop=MaxTurns(3))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        await team.run(bus, "said-to-open", host=False)
        async with Hub(bus, "room", members, announcement="said-to-all") as hub:
            await hub.ask("ann")
            await hub.until_observed()
    for text in ("said-to-open", "said-in-team", "said-to-all", "said-in-hub"):
        assert await sql.count(f"transcripts WHERE text = '{text}'") == 1
        assert await over_all_rows(sql, f"count(*) FILTER (WHERE t::text LIKE '%{text}%')") == 1, text


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_thousand_turns_store_ten_times_what_a_hundred_do(dsn, sql):
    sizes = [await over_all_rows(sql, "sum(length(t::text))")]
    for turns in (100, 1000):
        members = [talker(name, *["x" * 1000] * turns, history_limit=2) for name in ("ann", "bob")]
        team = RoundRobinTeam("pair", members, stop=MaxTurns(turns))
        assert len((await team.run(Bus(dsn, agents=team.agents), "Go")).messages) == turns + 1
        sizes.append(await over_all_rows(sql, "sum(length(t::text))"))
    assert 9 < (sizes[2] - sizes[1]) / (sizes[1] - sizes[0]) < 11
