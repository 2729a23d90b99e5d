"""A router, a writer, a reviewer and a coordinator on AutoGen's core API. It runs on either runtime."""

from dataclasses import dataclass

from autogen_core import (
    AgentId,
    DefaultTopicId,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TopicId,
    event,
    rpc,
    type_subscription,
)
from autogen_core.models import UserMessage
from pydantic import BaseModel

from postbus.agents.autogen import DurableRuntime
from tests.apps.autogen_teams import model

TYPES = ("router", "writer", "reviewer", "coordinator")


@dataclass
class Order:
    topics: list[str]


@dataclass
class Assignment:
    topic: str
    rest: list[str]


class Draft(BaseModel):
    text: str


class Reviewed(Draft):
    verdict: str
    rest: list[str] = []


@dataclass
class Sources:
    text: str = ""


class Keeper(RoutedAgent):
    def __init__(self):
        super().__init__(type(self).__name__)
        self.seen = []

    async def save_state(self):
        return {"seen": list(self.seen)}

    async def load_state(self, state):
        self.seen = list(state["seen"])

    async def think(self, prompt):
        client = model(self.id.type, f"{self.id.type} on ({prompt})")
        return (await client.create([UserMessage(content=prompt, source="user")])).content


@type_subscription("orders")
class Router(Keeper):
    @event
    async def on_order(self, message: Order, ctx: MessageContext) -> None:
        self.seen.append(message)
        await self.publish_message(Assignment(message.topics[0], message.topics[1:]), DefaultTopicId("assignments"))


@type_subscription("assignments")
class Writer(Keeper):
    @event
    async def on_assignment(self, message: Assignment, ctx: MessageContext) -> None:
        self.seen.append(message.topic)
        draft = Draft(text=await self.think(f"{message.topic}, part {len(self.seen)}"))
        reviewed = await self.send_message(draft, AgentId("reviewer", self.id.key))
        await self.publish_message(reviewed.model_copy(update={"rest": message.rest}), DefaultTopicId("parts"))

    @rpc
    async def on_sources(self, message: Sources, ctx: MessageContext) -> Sources:
        self.seen.append("asked")
        return Sources(f"{len(self.seen)} sources")


class Reviewer(Keeper):
    @rpc
    async def on_draft(self, message: Draft, ctx: MessageContext) -> Reviewed:
        sources = await self.send_message(Sources(), ctx.sender)  # while the writer waits for this review
        self.seen.append(sources)
        return Reviewed(text=message.text, verdict=await self.think(f"{message.text} with {sources.text}"))


@type_subscription("parts")
class Coordinator(Keeper):
    @event
    async def on_part(self, message: Reviewed, ctx: MessageContext) -> None:
        self.seen.append(message)
        if message.rest:
            await self.publish_message(Order(message.rest), DefaultTopicId("orders"))


async def register(runtime, types=TYPES):
    for name, kind in zip(TYPES, (Router, Writer, Reviewer, Coordinator), strict=True):
        if name in types:
            await kind.register(runtime, name, kind)


async def order(runtime, key):
    await runtime.publish_message(Order(["outboxes", "inboxes"]), TopicId("orders", key), message_id=key)


async def states(runtime, key):
    return {name: await runtime.agent_save_state(AgentId(name, key)) for name in TYPES}


async def on_stock():
    await register(runtime := SingleThreadedAgentRuntime(ignore_unhandled_exceptions=False))
    runtime.start()
    await order(runtime, "job")
    await runtime.stop_when_idle()
    return await states(runtime, "job")


async def serve(*types):
    async with DurableRuntime(namespace="test", strict=True) as runtime:
        await register(runtime, types or TYPES)
        runtime.start()
        await runtime.stop_when_signal()
