"""A handler's one message is claimed as it is stored, but only where a claim would have taken it anyway."""

import asyncio

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Message, Rate, Reject, handler
from postbus._engine.commits import Commits
from tests.support import running, until
from tests.support.proxy import Proxy

HANDED_OFF = """
SELECT o.payload::json ->> 'name' FROM postbus.outbox o JOIN postbus.inbox i USING (message_id)
WHERE i.started_at = o.published_at ORDER BY o.position
"""


class Go(Message):
    pass


class Baton(Message):
    name: str = "passed"
    load: str = ""


class Seen(BaseModel):
    names: list[str] = []
    load: str = ""


class Second(Agent[Seen], on_dead_letter="hold"):
    @handler
    async def on_baton(self, message: Baton, ctx):
        if message.name == "bad":
            raise Reject("on purpose")
        self.state.names.append(message.name)
        self.state.load += message.load


def first(action=lambda ctx: ctx.publish(Baton())):
    class First(Agent):
        @handler
        async def on_go(self, message: Go, ctx):
            action(ctx)

    return First


@pytest.fixture(autouse=True)
def no_exchange_fails(monkeypatch):
    """An exchange that an index refuses is made again with no claim, which would hide a wrong hand-off."""
    failed, commit_alone = [], Commits.commit_alone
    monkeypatch.setattr(Commits, "commit_alone", lambda *args: failed.append(args) or commit_alone(*args))
    yield
    assert failed == []


async def names(sql):
    return await sql.value("SELECT state -> 'names' FROM postbus.agent_states WHERE agent = 'Second'")


@pytest.mark.parametrize("action", [lambda ctx: ctx.publish(Baton()), lambda ctx: ctx.send(Baton(), to=Second)])
@pytest.mark.parametrize("load", ["", "x" * 5000], ids=["small state", "large state"])
async def test_the_next_handler_gets_its_message_and_state(dsn, sql, action, load):
    async with Bus(dsn, agents=[first(action), Second]) as bus:
        await bus.publish(Baton(name="earlier", load=load))
        await bus.run_until_idle()
        cause = await bus.publish(Go())
        await bus.run_until_idle()
    assert await sql.column(HANDED_OFF) == ["passed"]
    assert await sql.value("SELECT state FROM postbus.agent_states") == {"names": ["earlier", "passed"], "load": load}
    assert await sql.rows("SELECT sender, depth FROM postbus.outbox WHERE caused_by = $1", cause) == [("First", 1)]


async def test_a_large_payload_arrives_whole(dsn, sql):
    async with Bus(dsn, agents=[first(lambda ctx: ctx.publish(Baton(load="x" * 5000))), Second]) as bus:
        await bus.publish(Go())
        await bus.run_until_idle()
    assert await sql.column(HANDED_OFF) == ["passed"]
    assert await sql.value("SELECT state ->> 'load' FROM postbus.agent_states") == "x" * 5000


async def test_it_waits_behind_a_dead_letter_that_holds_the_mailbox(dsn, sql):
    async with Bus(dsn, agents=[first(), Second]) as bus:
        for message in (Baton(name="bad"), Go()):
            await bus.publish(message)
            await bus.run_until_idle()
    assert (await sql.count("dead_letters"), await sql.count("pending"), await names(sql)) == (1, 1, None)


async def test_an_endless_conversation_does_not_keep_other_mail_from_its_worker(dsn, sql):
    class Chatter(Agent, max_depth=None):
        @handler
        async def on_go(self, message: Go, ctx):
            ctx.send(Go(), to=Chatter)

    async with running(Bus(dsn, agents=[Chatter, Second])) as bus:
        await bus.publish(Go())
        await until(lambda: sql.column(HANDED_OFF))
        await bus.publish(Baton(name="outsider"))
        assert await until(lambda: names(sql)) == ["outsider"]
    assert await sql.count("dead_letters") == 0


async def test_every_subscriber_gets_it(dsn, sql):
    class Third(Agent):
        @handler
        async def on_baton(self, message: Baton, ctx): ...

    async with Bus(dsn, agents=[first(), Second, Third]) as bus:
        await bus.publish(Go())
        await bus.run_until_idle()
    assert sorted(await sql.column("SELECT agent FROM postbus.handled")) == ["First", "Second", "Third"]


async def test_mail_for_an_agent_that_the_worker_does_not_host_is_left_for_another(dsn, sql):
    async with Bus(dsn, agents=[Second]), Bus(dsn, agents=[first()]) as bus:
        await bus.publish(Go())
        await bus.run_until_idle()
    assert await sql.rows("SELECT agent, worker FROM postbus.pending") == [("Second", None)]


async def test_a_delay_holds(dsn, sql):
    async with Bus(dsn, agents=[first(lambda ctx: ctx.publish(Baton(), delay=3600)), Second]) as bus:
        await bus.publish(Go())
        await bus.run_until_idle()
    assert await sql.rows("SELECT agent, worker FROM postbus.pending") == [("Second", None)]


async def test_a_rate_holds(dsn, sql):
    class Paced(Agent, rate=Rate(1, per=3600)):
        @handler
        async def on_baton(self, message: Baton, ctx): ...

    async with running(Bus(dsn, agents=[first(), Paced])) as bus:
        await bus.publish(Baton())
        await sql.until_count("handled", 1)
        await bus.publish(Go())
        await sql.until_count("handled WHERE agent = 'First'", 1)
        assert await sql.rows("SELECT agent, worker FROM postbus.pending") == [("Paced", None)]


async def test_the_commit_that_spends_a_budget_starts_nothing_more(dsn, sql):
    def spend(ctx):
        ctx.spend(tokens=11)
        ctx.publish(Baton())

    async with Bus(dsn, agents=[first(spend), Second]) as bus:
        task = await bus.start(Go(), budget=Budget(tokens=10))
        await bus.run_until_idle()
        assert (await task.status(), await names(sql)) == ("paused", None)


async def test_a_hand_off_whose_answer_is_lost_runs_once(dsn, sql):
    lost = []

    def marking(ctx):
        lost.append(asyncio.ensure_future(proxy.lose_answer(to=b"marked")))
        ctx.publish(Baton(name="marked"))

    async with Proxy(dsn) as proxy, running(Bus(proxy.url, agents=[first(marking), Second])) as bus:
        await bus.publish(Go())
        await sql.until_count("handled", 2)
        await lost[0]
    assert (len(lost), await names(sql), await sql.count("failures")) == (1, ["marked"], 0)
