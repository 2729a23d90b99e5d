"""The same key under two tenants, and under none, is three conversations: alone, in a hub and in a team."""

import asyncio
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import pytest
from pydantic import BaseModel

from postbus import Agent, AskFailed, Bus, Conflict, Context, InvalidInput, NotFound, Reject, handler
from postbus.agents.chat import ChatMessage, Participant, Person
from postbus.agents.chat._protocol import Overheard, hub_topic
from postbus.agents.coordinator import Coordinator
from postbus.agents.hub import Hub
from postbus.agents.router import Router
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.jobs import Go
from tests.support.talkers import texts
from tests.support.trees import Part

TENANTS = ("a", "b", None)


class Turns(BaseModel):
    n: int = 0


class Echo(Participant[Turns]):
    """Says all that it has heard from others, and how often it has spoken."""

    async def reply(self, history, ctx):
        self.state.n += 1
        return f"{self.state.n}({' '.join(each.text for each in history if each.speaker != ctx.agent)})"


ann, bob = Echo.named("ann"), Echo.named("bob")


async def say(bus, to, text, tenant):
    return (await bus.ask(ChatMessage(text=text), to=to, key="k", tenant=tenant, returns=ChatMessage)).text


async def transcript(sql, tenant):
    query = "SELECT position, text FROM postbus.transcripts WHERE tenant IS NOT DISTINCT FROM $1 ORDER BY 1"
    return await sql.rows(query, tenant)


async def test_a_participant_has_a_history_and_a_transcript_for_each_tenant(dsn, sql):
    async with running(Bus(dsn, agents=[ann])) as bus:
        for text in ("one", "two"):
            for tenant in TENANTS:
                await say(bus, ann, f"{text}-{tenant}", tenant)
    for t in TENANTS:
        assert await transcript(sql, t) == [
            *enumerate([f"one-{t}", f"1(one-{t})", f"two-{t}", f"2(one-{t} two-{t})"], 1)
        ]


async def test_a_cancelled_turn_joins_only_its_tenants_history(dsn):
    async with Bus(dsn, agents=[ann]) as bus:
        await (await bus.start(ChatMessage(text="stopped"), to=ann, key="k", tenant="a")).cancel()
        tasks = [await bus.start(ChatMessage(text="next"), to=ann, key="k", tenant=t) for t in ("b", None, "a")]
        await bus.run_until_idle()
        assert [(await task.result(5))["text"] for task in tasks] == ["1(next)", "1(next)", "1(stopped next)"]


async def test_the_id_of_another_tenants_entry_gives_nothing(dsn, sql):
    async with running(Bus(dsn, agents=[ann, bob])) as bus:
        await say(bus, ann, "secret", "a")
        said = await sql.value("SELECT id::text FROM postbus._chat_entries WHERE position = 1")
        for tenant in TENANTS:
            await bus.send(Overheard(said=said), to=bob, key="k", tenant=tenant)
        assert [await say(bus, bob, "hi", tenant) for tenant in TENANTS] == ["1(secret hi)", "1(hi)", "1(hi)"]


async def test_a_failure_to_observe_stops_only_its_tenants_instance(dsn):
    class Picky(Echo):
        async def observe(self, message, ctx):
            raise Reject("no")

    async with running(Bus(dsn, agents=[Picky])) as bus:
        async with Hub(bus, "room", [Picky], key="k", tenant="a", announcement="hello") as hub:
            with pytest.raises(AskFailed, match="failed to observe"):
                await hub.ask(Picky)
        assert [await say(bus, Picky, "hi", tenant) for tenant in ("b", None)] == ["1(hi)"] * 2


async def test_a_question_shows_its_tenant(dsn, sql):
    async with running(Bus(dsn, agents=[Person.named("boss")])) as bus:
        for tenant in TENANTS:
            await bus.start(ChatMessage(text=f"From {tenant}?"), to="boss", key="k", tenant=tenant)
        await until(lambda: sql.value("SELECT count(*) = 3 FROM postbus.questions"))
        assert dict(await sql.rows("SELECT tenant, prompt FROM postbus.questions")) == {
            t: f"From {t}?" for t in TENANTS
        }


async def test_a_conversation_in_use_keeps_no_other_tenants_from_pruning(dsn, sql):
    async with running(Bus(dsn, agents=[ann])) as bus:
        for tenant in TENANTS:
            await say(bus, ann, "old", tenant)
        await sql.skip(timedelta(days=10).total_seconds())
        await say(bus, ann, "new", "a")
        await Cli(dsn).ok("prune", "--older-than", "5d")
    assert await sql.rows("SELECT tenant, count(*) FROM postbus.transcripts GROUP BY 1") == [("a", 4)]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["k", None])
async def test_hubs_of_one_name_are_open_at_once_and_hear_nothing_of_each_other(dsn, sql, key):
    async with running(Bus(dsn, agents=[ann, bob])) as bus:
        async with AsyncExitStack() as stack:
            hubs = {
                t: await stack.enter_async_context(Hub(bus, "room", [ann, bob], key=key, tenant=t, announcement="go"))
                for t in TENANTS
            }
            await hubs["b"].delete(ann)
            async with Hub(bus, "room", key=key, tenant="c"):  # leaving closes no other
                pass
            for tenant, hub in hubs.items():
                await hub.broadcast(f"{tenant}")
                await hub.ask(ann)
            replies = [(await hub.ask(bob)).text for hub in hubs.values()]
            assert replies == ["1(go a 1(go a))", "1(go b)", "1(go None 1(go None))"]
            assert texts(await hubs["b"].transcript()) == ["go", "b", "1(go b)"]
            assert await Hub(bus, "room", key=hubs["b"].key, tenant="b").members() == ["bob"]
        assert await sql.count("_chat_hubs") == await sql.count("subscriptions WHERE key IS NOT NULL") == 0
        assert await sql.count("unrouted") == 0


async def test_a_hub_or_team_in_a_handler_inherits_its_tenant(dsn, sql):
    team = RoundRobinTeam("solo", [bob], stop=MaxTurns(1))

    class Chair(Agent):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> list[str]:
            if ctx.tenant:
                with pytest.raises(InvalidInput, match="it is inherited"):
                    await Hub(bus, "room", tenant="other").__aenter__()
            async with Hub(bus, "room", [ann], key="k", announcement=f"{ctx.tenant}") as hub:
                reply = await hub.ask(ann)
            return [reply.text, (await team.run(bus, f"{ctx.tenant}", key="k", host=False)).messages[-1].text]

    async with running(Bus(dsn, agents=[Chair, ann, *team.agents])) as bus:
        for tenant in TENANTS:
            assert await bus.ask(Go(), to=Chair, tenant=tenant) == [f"1({tenant})"] * 2
    assert set(await sql.column("SELECT tenant FROM postbus._chat_hub_calls")) == {"a", "b", ""}


async def test_a_handler_of_no_tenant_holds_the_same_hub_for_each(dsn):
    class Chair(Agent):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> list[str]:
            replies = []
            for tenant in TENANTS:
                async with Hub(bus, "room", [ann], key="k", tenant=tenant) as hub:
                    replies.append((await hub.ask(ann, "hi")).text)
            return replies

    async with running(Bus(dsn, agents=[Chair, ann])) as bus:
        assert await bus.ask(Go(), to=Chair) == ["1(hi)"] * 3


async def test_a_hub_takes_its_tasks_tenant_and_is_pruned_with_it(dsn, sql):
    async with running(Bus(dsn, agents=[ann, bob, Person.named("boss")])) as bus:
        task = await bus.start(ChatMessage(), to="boss", task_id="job", tenant="a")
        with pytest.raises(Conflict, match="unique across tenants"):
            await Hub(bus, "room", task_id="job", tenant="b").__aenter__()
        with suppress(asyncio.CancelledError):
            async with Hub(bus, "room", [ann, bob], task_id="job") as hub:
                await hub.ask(ann)
                assert (await hub.ask(bob)).text == "1(1())"
                await hub.until_observed()
                raise asyncio.CancelledError  # leaves it open, as a crash does
        assert texts(await Hub(bus, "room", task_id="job").transcript()) == ["1()", "1(1())"]
        assert await sql.count(f"subscriptions WHERE topic = '{hub_topic('a', 'job', 'room')}'") == 2
        await task.cancel()
    async with bus:
        await bus.run_until_idle()
    await sql.skip(3600)
    await Cli(dsn).ok("prune", "--older-than", "1m")
    assert await sql.count("_chat_hubs") == await sql.count("subscriptions WHERE key IS NOT NULL") == 0


@pytest.mark.parametrize("tenant", ["", " ", "x" * 201, 7])
async def test_a_bad_tenant_is_refused_at_the_call(dsn, tenant):
    team, bus = RoundRobinTeam("pair", [ann], stop=MaxTurns(1)), Bus(dsn)
    with pytest.raises(InvalidInput, match="tenant"):
        Hub(bus, "room", tenant=tenant)
    for call in (team.start(bus, "Go", tenant=tenant), team.save_state(bus, "k", tenant=tenant)):
        with pytest.raises(InvalidInput, match="tenant"):
            await call


async def test_a_team_has_a_conversation_for_each_tenant(dsn):
    team = RoundRobinTeam("office", [ann, RoundRobinTeam("inner", [bob], stop=MaxTurns(1))], stop=MaxTurns(2))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        for word in ("go", "on"):
            runs = (team.run(bus, f"{word}-{t}", key="k", tenant=t, host=False) for t in TENANTS)
            results = await asyncio.gather(*runs)
        first = results[0]
        assert await team.run(bus, task_id=first.task_id, host=False) == first
        for other in ("b", None):
            with pytest.raises(NotFound):
                await team.run(bus, task_id=first.task_id, tenant=other, host=False)
        for tenant, result in zip(TENANTS, results, strict=True):
            assert await team.run(bus, task_id=result.task_id, tenant=tenant, host=False) == result
        with pytest.raises(Conflict, match="unique across tenants"):
            await team.run(bus, "on-a", key="k", task_id=first.task_id, tenant="b", host=False)
    for tenant, result in zip(TENANTS, results, strict=True):
        said = " ".join(texts(result.messages))
        assert said.startswith(f"on-{tenant} 2(go-{tenant} ")
        assert [other for other in TENANTS if f"-{other}" in said] == [tenant]


async def test_a_team_is_watched_and_stopped_by_its_task_alone(dsn, sql):
    team = RoundRobinTeam("desk", [Person.named("boss")], stop=MaxTurns(9))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        for tenant in TENANTS:
            await team.start(bus, f"{tenant}", key="k", task_id=f"job-{tenant}", tenant=tenant)
        await until(lambda: sql.value("SELECT count(*) = 3 FROM postbus.questions"))
        await team.stop(bus, "job-a")
        await bus.task("job-a").signal("boss", "yes")
        *messages, result = [
            event async for event in team.run_stream(bus, task_id="job-a", host=False) if not hasattr(event, "prompt")
        ]
        assert texts(messages) == texts(result.messages) == ["a", "yes"]
        assert set(await sql.column("SELECT tenant FROM postbus.questions")) == {"b", None}


async def test_a_saved_conversation_is_one_tenants_and_loads_under_the_same_key_for_others(dsn):
    team = RoundRobinTeam("solo", [ann], stop=MaxTurns(1))
    async with running(Bus(dsn, agents=team.agents)) as bus:
        for tenant in ("a", "b"):
            await team.run(bus, f"go-{tenant}", key="k", tenant=tenant, host=False)
        with pytest.raises(NotFound, match="tenant="):
            await team.save_state(bus, "k")
        state = await team.save_state(bus, "k", tenant="a")
        with pytest.raises(InvalidInput, match="already has"):
            await team.load_state(bus, "k", state, tenant="b")
        for tenant in ("c", None):
            await team.load_state(bus, "k", state, tenant=tenant)
            assert (await team.run(bus, "on", key="k", tenant=tenant, host=False)).messages[-1].text == "2(go-a on)"


async def test_routed_parts_are_joined_within_their_tenant(dsn, sql):
    class Sort(Router[Part], topic="parts"):
        def route(self, message, ctx):
            return "sorted"

    class Sum(Coordinator[Part], topic="parts.sorted"):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            await self.expect(ctx, 2)
            for _ in range(2):
                ctx.publish(Part(n=TENANTS.index(ctx.tenant)), topic="parts", key="k")

        async def joined(self, result, ctx):
            ctx.complete([ctx.tenant, *(part.n for part in result.parts)])

    async with running(Bus(dsn, agents=[Sort, Sum])) as bus:
        tasks = [await bus.start(Go(), key="k", tenant=tenant) for tenant in TENANTS]
        assert [await task.result(30) for task in tasks] == [["a", 0, 0], ["b", 1, 1], [None, 2, 2]]
    assert await sql.count("agent_states WHERE agent = 'Sort'") == 3
