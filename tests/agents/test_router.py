"""Routing by content and by predicate. What matches nothing is visible."""

import pytest

from postbus import Agent, Bus, DeclarationError, Message, handler
from postbus.agents.router import Router
from tests.support import running


class Ticket(Message):
    text: str


class Command(Message):
    action: str


async def test_a_router_forwards_in_order_and_hides_nothing(dsn, sql):
    rules = {"invoice": "billing", "both": ["billing", "legal", "billing"], "odd": 7}

    class Triage(Router[Ticket], topic="tickets"):
        def route(self, message, ctx):
            return rules.get(message.text.split()[0])

    class Billing(Agent):
        @handler(topic="tickets.billing")
        async def on_ticket(self, message: Ticket, ctx): ...

    texts = [*(f"invoice {n}" for n in range(20)), "both", "puzzle", "odd"]
    async with Bus(dsn, agents=[Triage, Billing]) as bus:
        await bus.publish_many([Ticket(text=text) for text in texts], topic="tickets", task_id="t")
        await bus.run_until_idle()
        billed = "SELECT payload::json ->> 'text' FROM postbus.outbox WHERE topic = 'tickets.billing' ORDER BY position"
        assert await sql.column(billed) == texts[:21]
        assert await sql.column("SELECT topic FROM postbus.unrouted") == ["tickets.legal"]
        no_route, not_a_name = await sql.column("SELECT error FROM postbus.dead_letters ORDER BY failed_at")
        assert "Triage has no route for this Ticket" in no_route
        assert "route returned 7" in not_a_name

        rules.update(puzzle="billing", odd="billing")
        await bus.task("t").replay()
        await bus.run_until_idle()
    assert await sql.column(billed) == texts
    assert await sql.count("handled WHERE agent = 'Billing'") == len(texts)


async def test_a_router_with_no_state_may_ask_a_model_in_a_step(dsn, sql):
    class Triage(Router[Ticket | Command, None]):
        async def route(self, message, ctx):
            return await ctx.step("classify", lambda: "urgent")

    async with Bus(dsn, agents=[Triage]) as bus:
        await bus.publish_many([Ticket(text="a"), Command(action="b")])
        await bus.run_until_idle()
    assert await sql.column("SELECT topic FROM postbus.unrouted ORDER BY 1") == ["Command.urgent", "Ticket.urgent"]
    assert await sql.count("agent_states") == 0


def test_a_wrong_router_or_predicate_is_refused_with_the_remedy():
    with pytest.raises(DeclarationError, match=r"Router\[YourMessage\]"):

        class Untyped(Router):
            def route(self, message, ctx): ...

    with pytest.raises(DeclarationError, match="it would get what it forwards"):

        class Looping(Router[Ticket], topic="tickets*"):
            def route(self, message, ctx): ...

    with pytest.raises(DeclarationError, match="function of the message alone"):

        class Desk(Agent):
            @handler(match=lambda message, ctx: True)
            async def on_command(self, message: Command, ctx): ...


async def test_predicates_pick_the_handler_with_its_own_settings(dsn, sql):
    class Desk(Agent):
        @handler(match=lambda message: message.action == "count")
        async def count(self, message: Command, ctx) -> tuple[int, int]:
            return 1, 2

        @handler(match=lambda message: message.action.startswith("c"))
        def greet(self, message: Command, ctx) -> str:
            return "hello"

    class Lenient(Desk):
        @handler
        async def other(self, message: Command, ctx) -> str:
            return "other"

    async with running(Bus(dsn, agents=[Desk, Lenient])) as bus:
        assert await bus.ask(Command(action="count"), to=Desk) == (1, 2)
        assert await bus.ask(Command(action="call"), to=Lenient) == "hello"
        assert await bus.ask(Command(action="shred"), to=Lenient) == "other"
        await bus.send(Command(action="shred"), to=Desk)
        await sql.until_count("dead_letters", 1)
    error, attempts = await sql.row("SELECT error, attempts FROM postbus.dead_letters")
    assert "No handler of Desk matches this Command; the match= of Desk.count, Desk.greet" in error
    assert attempts == 1
