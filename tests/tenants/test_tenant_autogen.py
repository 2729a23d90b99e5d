"""An AgentId under two tenants, and under none, is three AutoGen agents. A team's run is one tenant's."""

import asyncio
from dataclasses import dataclass

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import AgentId, BaseAgent, CancellationToken, TopicId, TypeSubscription
from autogen_ext.models.replay import ReplayChatCompletionClient

from postbus import Bus, Conflict, DeclarationError, InvalidInput, NotFound
from postbus.agents.autogen import DurableRuntime, current_tenant, for_tenant
from tests.apps.autogen_teams import INFO, calling
from tests.support import until

TENANTS = ("a", "b", None)
DIARY = AgentId("diary", "k")


@dataclass
class Entry:
    text: str


class Diary(BaseAgent):
    def __init__(self):
        super().__init__("Keeps what it is told.")
        self.built_for, self.entries = current_tenant(), []

    async def on_message_impl(self, message, ctx):
        self.entries.append(message.text)
        await asyncio.sleep(0)
        return Entry(f"{self.built_for}: {' '.join(self.entries)}")


class SavingDiary(Diary):
    async def save_state(self):
        return {"entries": self.entries}

    async def load_state(self, state):
        self.entries = list(state["entries"])


class Front(BaseAgent):
    def __init__(self):
        super().__init__("Passes messages on.")

    async def on_message_impl(self, message, ctx):
        if message.text == "for b":
            return await self.runtime.send_message(message, DIARY, tenant="b")
        await self.publish_message(message, TopicId("news", "k"))
        return await self.send_message(Entry("sent"), DIARY)


@pytest.fixture
async def runtime(dsn):
    async with DurableRuntime(dsn) as runtime:
        yield runtime


async def tell(runtime, tenant, text, to=DIARY, **options):
    return (await runtime.send_message(Entry(text), to, tenant=tenant, **options)).text


@pytest.mark.parametrize("kind", [Diary, SavingDiary])
async def test_each_tenant_has_its_own_agent_and_state_in_every_process(dsn, kind):
    for text in ("one", "two"):
        async with DurableRuntime(dsn) as runtime:
            await kind.register(runtime, "diary", kind)
            runtime.start()
            replies = await asyncio.gather(*(tell(runtime, t, f"{text}-{t}") for t in TENANTS))
    assert replies == [f"{t}: one-{t} two-{t}" for t in TENANTS]


class OwnRules(TypeSubscription):
    def is_match(self, topic_id):
        return topic_id.type == "news"


@pytest.mark.parametrize("subscription", [TypeSubscription, OwnRules])
async def test_what_is_published_or_passed_on_stays_with_its_tenant(runtime, subscription):
    await Diary.register(runtime, "diary", Diary)
    await Front.register(runtime, "front", Front)
    await runtime.add_subscription(subscription("news", "diary"))
    runtime.start()
    for t in TENANTS:
        await runtime.publish_message(Entry(f"first-{t}"), TopicId("news", "k"), tenant=t)
    for t in TENANTS:
        assert await tell(runtime, t, f"then-{t}", AgentId("front", "k")) == f"{t}: first-{t} then-{t} sent"
    for tenant, remedy in (("a", "it is inherited"), (None, "outside a handler")):
        with pytest.raises(InvalidInput, match=remedy):
            await tell(runtime, tenant, "for b", AgentId("front", "k"))


async def test_states_are_saved_and_loaded_by_tenant(runtime, dsn):
    await SavingDiary.register(runtime, "diary", SavingDiary)
    runtime.start()
    for tenant in TENANTS:
        await tell(runtime, tenant, f"{tenant}")
    await tell(runtime, "b", "more", AgentId("diary", "other"))
    async with DurableRuntime(dsn) as other:
        await SavingDiary.register(other, "diary", SavingDiary)
        for each in (runtime, other):
            assert await each.save_state() == {"diary/k": {"entries": ["None"]}}
            assert await each.save_state(tenant="a") == {"diary/k": {"entries": ["a"]}}
        await other.load_state(await runtime.save_state(tenant="a"), tenant="b")
    with for_tenant("b"):
        assert await runtime.agent_save_state(DIARY) == {"entries": ["a"]}
    assert [await tell(runtime, t, "on") for t in TENANTS] == ["a: a on", "b: a on", "None: None on"]


@pytest.mark.parametrize("kind", [Diary, SavingDiary])
async def test_the_agent_in_memory_brings_nothing_back_after_an_erase(runtime, dsn, kind):
    await kind.register(runtime, "diary", kind)
    runtime.start()
    await tell(runtime, "a", "secret")
    async with Bus(dsn) as bus:
        await bus.erase(tenant="a")
    assert await tell(runtime, "a", "anew") == "a: anew"


async def test_a_message_id_of_another_tenant_gives_no_reply(runtime):
    await Diary.register(runtime, "diary", Diary)
    runtime.start()
    assert [await tell(runtime, "a", "x", message_id="job") for _ in range(2)] == ["a: x"] * 2
    for tenant in ("b", None):
        with pytest.raises(Conflict, match="unique across tenants"):
            await tell(runtime, tenant, "x", message_id="job")
    with pytest.raises(InvalidInput, match="tenant"):
        await tell(runtime, "", "x")


async def test_a_sender_that_is_refused_an_id_cannot_cancel_what_has_it(runtime, sql):
    class Patient(Diary):
        async def on_message_impl(self, message, ctx):
            return Entry(f"{ctx.cancellation_token.is_cancelled()}")

    await Patient.register(runtime, "diary", Patient)
    asking, token = asyncio.create_task(tell(runtime, "a", "x", message_id="job")), CancellationToken()
    await until(lambda: sql.count("tasks"))
    with pytest.raises(Conflict):
        await tell(runtime, "b", "x", message_id="job", cancellation_token=token)
    token.cancel()
    runtime.start()
    assert await asking == "False"
    await runtime.close()
    assert await sql.count("_signals") == 0


async def test_a_registered_instance_serves_one_tenant(runtime):
    with for_tenant("a"):
        await (diary := Diary()).register_instance(runtime, DIARY)
    with for_tenant("b"), pytest.raises(DeclarationError, match="two tenants"):
        await diary.register_instance(runtime, DIARY)
    runtime.start()
    assert await tell(runtime, "a", "x") == "a: x"
    for tenant in ("b", None):
        with pytest.raises(RuntimeError, match="none has the key 'k'"):
            await tell(runtime, tenant, "y")
    assert diary.entries == ["x"]


async def in_the_loop() -> str:
    """Says whose run this is."""
    return f"{current_tenant()}"


def in_a_thread() -> str:
    """Says whose run this is."""
    return f"{current_tenant()}"


def make_team(runtime):
    client = ReplayChatCompletionClient([calling("in_the_loop", "in_a_thread")] * 2, INFO)
    member = AssistantAgent(f"for_{current_tenant()}", client, tools=[in_the_loop, in_a_thread])
    return RoundRobinGroupChat([member], max_turns=1, runtime=runtime)


async def test_a_teams_run_is_built_and_run_for_its_tenant(runtime, dsn, sql):
    async with DurableRuntime(dsn) as worker:
        await worker.register_team("crew", make_team)
        worker.start()
        for t, team in zip(TENANTS, ("crew", make_team, make_team), strict=True):
            *_, result = [each async for each in runtime.run_team_stream(team, run_id=f"{t}", task="Go", tenant=t)]
            assert (result.messages[-1].source, result.messages[-1].content) == (f"for_{t}", f"{t}\n{t}")
    assert set(await sql.rows("SELECT task_id, tenant FROM postbus.messages")) == {(f"{t}", t) for t in TENANTS}
    for tenant in ("b", None):
        with pytest.raises(Conflict, match="unique across tenants"):
            await runtime.run_team(make_team, run_id="a", task="Go", tenant=tenant)
    assert await runtime.team_state("a", tenant="a") == await runtime.team_state("a")
    with pytest.raises(NotFound):
        await runtime.team_state("a", tenant="b")


@pytest.mark.filterwarnings("ignore::postbus.agents.autogen.StateLossWarning")
async def test_a_team_that_is_run_by_hand_serves_one_tenant(runtime):
    team = make_team(runtime)
    runtime.start()
    with for_tenant("a"):
        assert (await team.run(task="Go")).messages[-1].content == "a\na"
        assert "Go" in str(await team.save_state())
    with pytest.raises(DeclarationError, match="team for each tenant"):
        await team.save_state()
    with for_tenant("b"), pytest.raises(DeclarationError, match="team for each tenant"):
        await team.run(task="Go")
