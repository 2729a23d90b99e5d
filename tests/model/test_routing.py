"""Who gets a message, at which key, and in which handler."""

import asyncpg
import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, DeclarationError, InvalidInput, Message, handler
from tests.support import running


class Animal(Message):
    name: str = ""


class Dog(Animal):
    pass


class Puppy(Dog, name="puppy.v1"):
    pass


class Stone(Message):
    pass


class Names(BaseModel):
    names: list[str] = []


def collector(name, topic=None, **keywords):
    class Collector(Agent[Names], name=name, **keywords):
        @handler(topic=topic)
        async def on_animal(self, message: Animal, ctx):
            self.state.names.append(message.name)

    return Collector


async def states(sql):
    return {(a, k): s["names"] for a, k, s in await sql.rows("SELECT agent, key, state FROM postbus.agent_states")}


async def test_topics_prefixes_and_types_fan_out(dsn, sql):
    agents = [collector("Exact", "zoo.a"), collector("Prefix", "zoo.*"), collector("Typed"), collector("Like", "z_o%*")]
    async with Bus(dsn, agents=agents) as bus:
        await bus.publish(Dog(name="a"), topic="zoo.a")
        await bus.publish(Animal(name="b"), topic="zoo.b")
        await bus.publish(Puppy(name="c"))
        await bus.publish(Stone(), topic="zoo.a")
        await bus.run_until_idle()
    assert await states(sql) == {
        ("Exact", "default"): ["a"],
        ("Prefix", "default"): ["a", "b"],
        ("Typed", "default"): ["c"],
    }
    assert await sql.rows("SELECT topic, type FROM postbus.unrouted") == [("zoo.a", "Stone")]


async def test_one_delivery_goes_to_the_most_specific_handler(dsn, sql):
    calls = []

    class Keeper(Agent):
        @handler(topic="*")
        async def anything(self, message: Animal | Stone, ctx):
            calls.append((message.__class__, ctx.topic, "anything"))

        @handler(topic=["zoo.*", "farm"])
        def in_zoo(self, message: Animal, ctx):
            calls.append((message.__class__, ctx.topic, "in_zoo"))

        @handler(topic="zoo.kennel")
        async def in_kennel(self, message: "Dog", ctx):
            calls.append((message.__class__, ctx.topic, "in_kennel"))

    expected = [
        (Puppy, "zoo.kennel", "in_kennel"),
        (Animal, "zoo.kennel", "in_zoo"),
        (Dog, "farm", "in_zoo"),
        (Dog, "street", "anything"),
        (Stone, "zoo.kennel", "anything"),
    ]
    async with Bus(dsn, agents=[Keeper]) as bus:
        for kind, topic, _ in expected:
            await bus.publish(kind(), topic=topic)
        await bus.run_until_idle()
    assert sorted(calls, key=str) == sorted(expected, key=str)
    assert await sql.column("SELECT topic FROM postbus.unrouted ORDER BY 1") == ["street", "zoo.kennel"]


async def test_keys_are_inherited_and_per_task_agents_use_the_task(dsn, sql):
    class Relay(Agent[Names], per="task"):
        @handler
        async def on_stone(self, message: Stone, ctx):
            ctx.publish(Animal(name=ctx.key))
            ctx.publish(Animal(name="named"), key="own")

    async with Bus(dsn, agents=[Relay, collector("Keyed"), collector("PerTask", per="task")]) as bus:
        await bus.start(Stone(), task_id="t1", key="k")
        await bus.run_until_idle()
        await bus.start(Stone(), task_id="t2")
        await bus.run_until_idle()
    assert {place: names for place, names in (await states(sql)).items() if place[0] != "Relay"} == {
        ("Keyed", "k"): ["t1"],
        ("Keyed", "t2"): ["t2"],
        ("Keyed", "own"): ["named", "named"],
        ("PerTask", "t1"): ["t1", "named"],
        ("PerTask", "t2"): ["t2", "named"],
    }
    assert await sql.column(
        "SELECT DISTINCT sender || caused_by FROM postbus.messages WHERE type = 'Animal' ORDER BY 1"
    ) == [
        "Relaypostbus.start:t1",
        "Relaypostbus.start:t2",
    ]


async def test_publish_skips_the_sending_mailbox_and_send_does_not(dsn, sql):
    heard = []

    class Talker(Agent[Names]):
        @handler
        async def on_animal(self, message: Animal, ctx):
            self.state.names.append(message.name)
            if message.name == "go":
                ctx.publish(Animal(name="skipped"))
                ctx.publish(Animal(name="neighbour"), key="other")
                ctx.send(Animal(name="sent"), to=Talker)

    class Stateless(Agent):
        @handler
        async def on_stone(self, message: Stone, ctx):
            heard.append(ctx.sender)
            if ctx.sender is None:
                ctx.publish(Stone())

    async with Bus(dsn, agents=[Talker, Stateless]) as bus:
        await bus.publish_many([Animal(name="go"), Stone()])
        await bus.run_until_idle()
    assert await states(sql) == {("Talker", "default"): ["go", "sent"], ("Talker", "other"): ["neighbour"]}
    assert heard == [None, "Stateless"]
    assert await sql.count("unrouted") == 1  # nobody else heard it, and it must not vanish


async def test_send_reaches_one_agent_whatever_its_subscriptions(dsn, sql):
    one = collector("One", "elsewhere")
    async with Bus(dsn, agents=[one, collector("Two")]) as bus:
        await bus.send(Dog(name="by class"), to=one)
        await bus.send(Dog(name="by name"), to="One")
        await bus.send(Dog(name="early"), to="Three")
        with pytest.raises(InvalidInput, match="One has no handler for Stone"):
            await bus.send(Stone(), to=one)
        assert await sql.column("SELECT recipient FROM postbus.unrouted") == ["Three"]
        await bus.run_until_idle()
    await Bus(dsn, agents=[collector("Three")]).run_until_idle()
    assert await states(sql) == {("One", "default"): ["by class", "by name"], ("Three", "default"): ["early"]}


async def test_an_offline_agent_gets_its_mail_when_it_returns(dsn, sql):
    away = Bus(dsn, agents=[collector("Away")])
    await away.run_until_idle()
    async with Bus(dsn, agents=[collector("Here")]) as bus:
        await bus.publish(Dog(name="a"))
        await bus.run_until_idle()
    assert await sql.column("SELECT agent FROM postbus.pending") == ["Away"]
    await away.run_until_idle()
    assert await states(sql) == {("Here", "default"): ["a"], ("Away", "default"): ["a"]}


async def test_subscriptions_at_run_time_may_name_an_instance(dsn, sql):
    async with Bus(dsn, agents=[collector("Member", "unused")]) as bus:
        await bus.publish(Dog(name="before"), topic="room.1")
        await bus.subscribe("room.*", to="Member", key="ann")
        await bus.subscribe("room.1", to="Member", key="ann")
        await bus.subscribe("room.1", to="Member", key="bob")
        await bus.publish(Dog(name="both"), topic="room.1")
        assert await bus.unsubscribe("room.1", to="Member", key="bob")
        assert not await bus.unsubscribe("room.1", to="Member", key="bob")
        await bus.publish(Dog(name="after"), topic="room.1")
        await bus.run_until_idle()
    assert await states(sql) == {("Member", "ann"): ["before", "both", "after"], ("Member", "bob"): ["both"]}


async def test_unrouted_mail_arrives_in_order_and_only_once_at_a_wildcard(dsn, sql):
    names = [str(n) for n in range(50)]
    async with Bus(dsn, agents=[collector("Audit", "*")]) as bus:
        await bus.publish_many([Dog(name=name) for name in names[:25]])
        await bus.run_until_idle()
        await bus.publish_many([Dog(name=name) for name in names[25:]])
        assert await sql.count("unrouted") == 50
    await Bus(dsn, agents=[collector("Audit", "*"), collector("Late")]).run_until_idle()
    assert await states(sql) == {("Audit", "default"): names, ("Late", "default"): names}
    assert await sql.count("unrouted") == await sql.count("failures") == 0


async def test_a_subscription_that_races_a_publish_still_gets_it(dsn, sql):
    publisher = await asyncpg.connect(dsn)
    transaction = publisher.transaction()
    await transaction.start()
    await Bus().publish(Dog(name="raced"), session=publisher)
    async with running(Bus(dsn, agents=[collector("Late")])):  # neither sees the other
        await transaction.commit()
        await sql.until_count("handled", 1)
    await publisher.close()
    assert await sql.count("unrouted") == 0


async def test_a_delayed_message_joins_its_mailbox_when_due(dsn, sql):
    async with Bus(dsn, agents=[collector("Line")]) as bus:
        await bus.publish(Dog(name="due at 100"), delay=100)
        await bus.publish(Dog(name="due at 50"), delay=50)
        await bus.publish(Dog(name="never"), delay=1000)
        await bus.publish_many([Dog(name="first"), Dog(name="second")])
        await sql.skip(200)
        await bus.publish(Dog(name="at 200"))
        await bus.run_until_idle()
    assert await states(sql) == {("Line", "default"): ["first", "second", "due at 50", "due at 100", "at 200"]}


async def test_a_clock_that_steps_back_does_not_reorder_a_mailbox(dsn, sql):
    async with Bus(dsn, agents=[collector("Line")]) as bus:
        await sql.skip(60)
        await bus.publish(Dog(name="first"))
        await sql.skip(0)
        await bus.publish(Dog(name="second"))
        await sql.skip(61)
        await bus.run_until_idle()
    assert await states(sql) == {("Line", "default"): ["first", "second"]}


async def test_an_old_worker_leaves_a_new_type_alone(dsn, sql):
    class New(Agent[Names], name="Line"):
        @handler
        async def on_any(self, message: Animal | Stone, ctx):
            self.state.names.append(type(message).__name__)

    new, old = Bus(dsn, agents=[New]), Bus(dsn, agents=[collector("Line")])
    await new.run_until_idle()
    async with old:
        await old.publish_many([Dog(name="old"), Stone(), Dog()])
        await old.run_until_idle()
    assert await sql.column("SELECT type FROM postbus.pending ORDER BY 1") == ["Dog", "Stone"]
    await new.run_until_idle()
    assert await states(sql) == {("Line", "default"): ["old", "Stone", "Dog"]}


async def test_mailboxes_cannot_change_under_unfinished_deliveries(dsn):
    async with Bus(dsn, agents=[collector("Line")]) as bus:
        await bus.publish(Dog())
        changed = Bus(dsn, agents=[collector("Line", per="task")])
        with pytest.raises(DeclarationError, match="had state per key and now has state per task"):
            await changed.run_until_idle()
        await bus.run_until_idle()
    await changed.run_until_idle()


async def test_a_clock_that_steps_back_strands_no_delayed_message(dsn, sql):
    class Line(Agent[Names]):
        @handler
        async def on_dog(self, message: Dog, ctx):
            if message.name == "head":
                await sql.skip(100)
                await sql.until_count("_deliveries WHERE state = 'parked'", 1)
                await sql.skip(0)
            self.state.names.append(message.name)

    async with Bus(dsn, agents=[Line]) as bus:
        await bus.publish(Dog(name="head"))
        await bus.publish(Dog(name="delayed"), delay=50)
        await bus.run_until_idle()
        await sql.skip(100)
        await bus.run_until_idle()
    assert await states(sql) == {("Line", "default"): ["head", "delayed"]}
