"""Hubs and teams write through a Bus, not a handler's claim. Neither brings an erased tenant's text back."""

import asyncio
import contextvars

import pytest

from postbus import Agent, Bus, Context, PostbusError, Reject, handler
from postbus.agents.hub import Hub
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from tests.support import running
from tests.support.jobs import Go
from tests.support.talkers import talker

TABLES = ("outbox", "_states", "_chat_entries", "_chat_histories", "_chat_hubs", "_chat_hub_calls")


async def left_of(sql, tenant):
    return [table for table in TABLES if await sql.count(f"{table} WHERE tenant = '{tenant}'")]


@pytest.mark.parametrize("address", [{}, {"key": "k"}, {"task_id": "job"}])
async def test_an_open_hub_says_nothing_more_once_its_tenant_is_erased(dsn, sql, address):
    ann = talker("ann")
    async with running(Bus(dsn, agents=[ann])) as bus, Hub(bus, "room", [ann], tenant="a", **address) as hub:
        await hub.ask(ann, "secret")
        await bus.erase(tenant="a")
        for call in (hub.ask(ann, "secret"), hub.broadcast("secret"), hub.add(ann)):
            with pytest.raises(PostbusError, match="tenant was erased"):
                await call
        assert await left_of(sql, "a") == []
        assert await sql.count("subscriptions WHERE key IS NOT NULL") == 0


async def test_what_outlasts_an_erased_handler_begins_no_hub_or_team(dsn, sql):
    team, strays = RoundRobinTeam("solo", [talker("ann")], stop=MaxTurns(1)), []

    async def late():
        hub = Hub(bus, "room", ["ann"], key="k", announcement="secret")
        for call in (hub.__aenter__(), team.start(bus, "secret"), team.load_state(bus, "k", {})):
            with pytest.raises(Reject, match="has been erased"):
                await call

    class Chair(Agent):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            strays.append(contextvars.copy_context())

    async with running(Bus(dsn, agents=[Chair, *team.agents])) as bus:
        await bus.ask(Go(), to=Chair, tenant="a")
        await bus.erase(tenant="a")
        await asyncio.create_task(late(), context=strays[0])
    assert await left_of(sql, "a") == []
