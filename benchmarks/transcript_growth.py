"""How many bytes a conversation stores as it grows.

python benchmarks/transcript_growth.py postgresql://postgres@localhost/postgres [--turns 100 1000]

Each run has a scratch database, which it creates on that server and drops at the end. Two participants take turns,
and each turn is 1,000 random characters. A size is that of all tables and indexes in the schema after VACUUM FULL,
less the same before the conversation.
"""

import argparse
import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence

from pydantic_ai import ModelMessage, ModelResponse, TextPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from scratch import scratch_database, value

from postbus import Bus, Context
from postbus.agents.assistant import Assistant
from postbus.agents.chat import ChatMessage, Participant
from postbus.agents.hub import Hub
from postbus.agents.teams import MaxTurns, RoundRobinTeam

TURN_BYTES = 1000
SIZE = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r'
"""
SAID = f"SELECT count(*) FROM postbus.transcripts WHERE length(text) = {TURN_BYTES}"


def noise() -> str:
    return secrets.token_urlsafe(TURN_BYTES)[:TURN_BYTES]


class Talker(Participant):
    async def reply(self, history: Sequence[ChatMessage], ctx: Context) -> str:
        return noise()


async def answer(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    return ModelResponse([TextPart(noise())])


TALKERS = [Talker.named(name) for name in ("ann", "bob")]
ASSISTANTS = [Assistant.declare(name, model=FunctionModel(answer)) for name in ("ann", "bob")]


async def in_team(dsn: str, turns: int, members: Sequence[type[Participant]] = TALKERS) -> None:
    team = RoundRobinTeam("pair", members, stop=MaxTurns(turns), max_turns=None)
    await team.run(Bus(dsn, agents=team.agents), "Go")


async def in_team_of_assistants(dsn: str, turns: int) -> None:
    await in_team(dsn, turns, ASSISTANTS)


async def in_hub(dsn: str, turns: int) -> None:
    async with Bus(dsn, agents=TALKERS) as bus, asyncio.TaskGroup() as group:
        group.create_task(bus.run())
        async with Hub(bus, "room", TALKERS) as hub:
            for turn in range(turns):
                await hub.ask(TALKERS[turn % 2])
            await hub.until_observed()
        bus.stop()


async def size(dsn: str) -> int:
    await value(dsn, "VACUUM FULL")
    return int(await value(dsn, SIZE))


async def stored(server: str, talk: Callable[[str, int], Awaitable[None]], turns: int) -> int:
    async with scratch_database(server) as dsn:
        empty = await size(dsn)
        await talk(dsn, turns)
        if (said := await value(dsn, SAID)) != turns:
            raise RuntimeError(f"The transcript has {said} turns, not {turns}.")
        return await size(dsn) - empty


async def measure(server: str, lengths: list[int]) -> None:
    print(f"Postgres {await value(server, 'SHOW server_version')}\n")
    print(f"{'Conversation':<20}{'Turns':>7}{'Stored':>11}{'Per turn':>11}")
    for name, talk in (("Hub", in_hub), ("Team", in_team), ("Team of assistants", in_team_of_assistants)):
        for turns in lengths:
            total = await stored(server, talk, turns)
            print(f"{name:<20}{turns:7,}{total / 1e6:8.2f} MB{total / turns / 1e3:8.1f} kB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dsn", help="a server on which this user may create databases")
    parser.add_argument("--turns", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    if min(options.turns) < 1:
        parser.error("--turns must be at least 1")
    asyncio.run(measure(options.dsn, options.turns))


if __name__ == "__main__":
    main()
