"""The chain passes, rewrites, drops and refuses, and a drop is never silent."""

import asyncio

import psycopg
import pytest
from pydantic import BaseModel

from postbus import Agent, AskFailed, Bus, DeclarationError, Drop, Intervention, Message, Reject, handler
from tests.support import running


class Memo(Message):
    text: str


class Forward(Message):
    how: str
    text: str


class Guard(Intervention):
    """Obeys words such as `drop-publish` in the text, and otherwise signs it."""

    def __init__(self, mark):
        self.mark = mark
        self.envelopes = []

    def _look(self, hook, message, envelope):
        if not isinstance(message, Memo):
            return message
        self.envelopes.append((hook, envelope.sender, envelope.recipient))
        if f"drop-{hook}" in message.text:
            raise Drop("too rude")
        if f"refuse-{hook}" in message.text:
            raise Reject("not allowed")
        return None if f"forget-{hook}" in message.text else Memo(text=f"{message.text} {hook}{self.mark}")

    async def on_publish(self, message, envelope):
        return self._look("publish", message, envelope)

    def on_send(self, message, envelope):
        return self._look("send", message, envelope)

    async def on_reply(self, message, envelope):
        return self._look("reply", message, envelope)


class Heard(BaseModel):
    texts: list[str] = []


class Reader(Agent[Heard]):
    @handler
    async def on_memo(self, message: Memo, ctx) -> Memo:
        self.state.texts = [each.text for each in [*await ctx.history(Memo), message]]
        return message


class Relay(Agent):
    @handler
    async def on_forward(self, message: Forward, ctx) -> str:
        if message.how == "ask":
            return (await ctx.ask(Memo(text=message.text), to=Reader)).text
        ctx.publish(Memo(text=message.text))
        if message.how == "flush":
            await ctx.flush()
        return "sent"


async def heard(sql, agent="Reader"):
    return await sql.value("SELECT state -> 'texts' FROM postbus.agent_states WHERE agent = $1", agent)


async def test_the_chain_rewrites_in_order_on_every_path(dsn, sql):
    first = Guard(1)
    async with running(Bus(dsn, agents=[Reader, Relay], interventions=[first, Guard(2)])) as bus:
        assert (await bus.ask(Memo(text="a"), to=Reader)).text == "a send1 send2 reply1 reply2"
        assert await bus.ask(Forward(how="ask", text="b"), to=Relay) == "b send1 send2 reply1 reply2"
        assert first.envelopes[2:] == [("send", "Relay", "Reader"), ("reply", "Reader", "Relay")]
        await bus.ask(Forward(how="publish", text="c"), to=Relay)
        await bus.ask(Forward(how="flush", text="d"), to=Relay)
        await bus.publish_many(Memo(text=text) for text in "e")
        await asyncio.to_thread(bus.blocking.publish, Memo(text="f"))
        with psycopg.connect(dsn) as connection:
            bus.blocking.publish(Memo(text="g"), session=connection)
        await asyncio.to_thread(bus.blocking.close)
        await sql.until_count("handled WHERE agent = 'Reader'", 7)
    assert (await heard(sql))[2:] == [f"{text} publish1 publish2" for text in "cdefg"]


async def test_a_drop_is_recorded_explained_and_never_delivered(dsn, sql):
    async with Bus(dsn, agents=[Reader, Relay], interventions=[Guard(1)]) as bus:
        task = await bus.start(Forward(how="publish", text="drop-publish"))
        await bus.publish(Memo(text="drop-publish"), topic="nowhere")
        await bus.run_until_idle()
        assert await bus.backfill(Reader) == 0
        explanation = await task.explain()
    assert await sql.rows("SELECT agent, reason FROM postbus.withdrawn ORDER BY 1") == [
        ("*", "dropped by Guard: too rude"),
        ("Reader", "dropped by Guard: too rude"),
    ]
    assert (explanation.status, explanation.findings[0].kind) == ("stalled", "dropped")
    assert "for Reader was dropped by an intervention:\n  | Guard: too rude" in explanation.findings[0].text
    assert (await heard(sql), await sql.count("unrouted"), await sql.count("messages WHERE type = 'TaskStalled'")) == (
        None,
        0,
        1,
    )


async def test_a_dropped_request_or_reply_raises_in_its_caller(dsn, sql):
    async with running(Bus(dsn, agents=[Reader, Relay], interventions=[Guard(1)])) as bus:
        with pytest.raises(AskFailed, match="request to Reader was withdrawn: dropped by Guard: too rude"):
            await bus.ask(Memo(text="drop-send"), to=Reader)
        with pytest.raises(AskFailed, match=r"Relay failed: AskFailed: .* dropped by Guard"):
            await bus.ask(Forward(how="ask", text="drop-send"), to=Relay)
        with pytest.raises(AskFailed, match="The reply of Reader was dropped by Guard: too rude"):
            await bus.ask(Memo(text="drop-reply"), to=Reader, task_id="t")
        assert "The reply of Reader to Memo" in (await bus.task("t").explain()).findings[0].text
    assert await heard(sql) == ["drop-reply send1"]  # the handler's effects stand


async def test_a_refusal_stores_nothing(dsn, sql):
    async with running(Bus(dsn, agents=[Reader, Relay], interventions=[Guard(1)])) as bus:
        with pytest.raises(Reject, match="not allowed"):
            await bus.publish_many([Memo(text="fine"), Memo(text="refuse-publish")])
        with pytest.raises(Reject, match=r"Guard\.on_send returned None\. Return the message"):
            await bus.send(Memo(text="forget-send"), to=Reader)
        with pytest.raises(AskFailed, match="not allowed"):
            await bus.ask(Forward(how="publish", text="refuse-publish"), to=Relay)
    assert await sql.count("messages WHERE type = 'Memo'") == 0


async def test_each_recipient_has_its_own_hook_also_for_mail_from_sql(dsn, sql):
    class Intern(Reader):
        pass

    class NeedToKnow(Intervention):
        async def on_receive(self, message, envelope):
            if envelope.recipient != "Intern":
                return message
            if message.text == "secret":
                raise Drop
            return Memo(text="[redacted]") if message.text == "salary" else message

    async with Bus(dsn, agents=[Reader, Intern], interventions=[NeedToKnow()]) as bus:
        for text in ("secret", "salary", "lunch"):
            await sql.execute("SELECT postbus.publish('Memo', json_build_object('text', $1::text))", text)
        await bus.run_until_idle()
    assert await heard(sql) == ["secret", "salary", "lunch"]
    assert await heard(sql, "Intern") == ["[redacted]", "lunch"]
    assert await sql.rows("SELECT agent, reason FROM postbus.withdrawn") == [("Intern", "dropped by NeedToKnow")]


def test_a_wrong_intervention_is_refused_at_start_up():
    class Misspelt(Intervention):
        def on_published(self, message, envelope): ...

    with pytest.raises(DeclarationError, match="Misspelt overrides no hook"):
        Bus(interventions=[Misspelt()])
    with pytest.raises(DeclarationError, match="Pass instances"):
        Bus(interventions=[Guard])
