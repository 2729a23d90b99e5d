"""The part of the AgentRuntime protocol that does not depend on where messages are kept."""

import asyncio
import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from autogen_core import (
    Agent,
    AgentId,
    AgentInstantiationContext,
    AgentMetadata,
    AgentRuntime,
    AgentType,
    CancellationToken,
    MessageSerializer,
    Subscription,
    TopicId,
)
from autogen_core.exceptions import MessageDroppedException
from autogen_core.logging import AgentConstructionExceptionEvent

from postbus._engine.hosting import new_id
from postbus.agents.autogen._envelope import MessageEnvelope
from postbus.agents.autogen._internals import is_within_team
from postbus.agents.autogen._objects import existing
from postbus.agents.autogen._outcomes import INTERRUPTIONS
from postbus.agents.autogen._pipeline import Pipeline, events, log, log_error
from postbus.agents.autogen._scope import current_scope, derived_id
from postbus.agents.autogen._tenants import for_tenant
from postbus.agents.autogen._values import Codec

T = TypeVar("T", bound=Agent)


class BaseRuntime(AgentRuntime):
    def __init__(self, codec: Codec, pipeline: Pipeline, allow_truncated: bool) -> None:
        self._codec = codec
        self._pipeline = pipeline
        self._allow_truncated = allow_truncated
        self._factories: dict[str, tuple[Callable[[], Any], type | None]] = {}
        self._instance_classes: dict[str, type] = {}  # of the types that were registered as instances
        self._agents: dict[tuple[str, AgentId], Agent] = {}  # by tenant and id
        self._building: dict[tuple[str, AgentId], asyncio.Lock] = {}
        self._subscriptions: list[Subscription] = []

    @abstractmethod
    def _tenant(self) -> str:
        """Whose agent an id means here and now. Empty for none."""

    @abstractmethod
    async def _request(self, envelope: MessageEnvelope, token: CancellationToken) -> Any:
        """Returns the reply."""

    @abstractmethod
    async def _publish(self, envelope: MessageEnvelope, token: CancellationToken) -> None: ...

    @abstractmethod
    async def _dropped(self, envelope: MessageEnvelope, reason: str) -> None: ...

    async def _registered(self, agent_type: str) -> None:
        """A hook that is called for each registration of a factory or an instance."""

    async def _prepare(self, agent: Agent, outside: Mapping[int, object] | None) -> None:
        """A hook that is called for each agent before its first message, with what existed before its factory ran."""

    async def _current(self, id: AgentId) -> Agent:
        return await self._agent(id)

    async def send_message(
        self,
        message: Any,
        recipient: AgentId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        tenant: str | None = None,
    ) -> Any:
        token = cancellation_token or CancellationToken()
        envelope = _enveloped(message, recipient, sender, message_id)
        with for_tenant(tenant), self._pipeline.creating(envelope):
            if (refusal := await self._intercept(envelope, token)) is not None:
                raise refusal
            request, scope = partial(self._request, envelope, token), current_scope()
            task = scope.run.sections.in_callers_place(request) if scope else asyncio.ensure_future(request())
            value = await token.link_future(task)
        with for_tenant(tenant):
            return await self._pipeline.respond(value, recipient, sender)

    async def publish_message(
        self,
        message: Any,
        topic_id: TopicId,
        *,
        sender: AgentId | None = None,
        cancellation_token: CancellationToken | None = None,
        message_id: str | None = None,
        tenant: str | None = None,
    ) -> None:
        token = cancellation_token or CancellationToken()
        envelope = _enveloped(message, topic_id, sender, message_id)
        with for_tenant(tenant), self._pipeline.creating(envelope):
            if (refusal := await self._intercept(envelope, token)) is None:
                await self._publish(envelope, token)
            elif not isinstance(refusal, MessageDroppedException):
                log_error(f"An intervention handler raised on a published {envelope.type}", refusal)

    async def _intercept(self, envelope: MessageEnvelope, token: CancellationToken) -> BaseException | None:
        """Returns what an intervention handler raised, if one did, once the drop is recorded."""
        try:
            await self._pipeline.intercept(envelope, token)
        except INTERRUPTIONS:
            raise
        except BaseException as error:
            refused = f"refused by an intervention handler: {type(error).__name__}: {error}"
            is_drop = isinstance(error, MessageDroppedException)
            await self._dropped(envelope, "dropped by an intervention handler" if is_drop else refused)
            return error
        return None

    async def register_factory(
        self,
        type: str | AgentType,
        agent_factory: Callable[[], T | Awaitable[T]],
        *,
        expected_class: type[T] | None = None,
    ) -> AgentType:
        name = type if isinstance(type, str) else type.type
        if self._knows(name):
            raise ValueError(f"Agent with type {name} already exists.")
        # Stored messages may be claimed before the caller gets to add the serializers.
        for _, serializers in getattr(expected_class, "_handles_types", list)():
            self.add_message_serializer(serializers)
        self._factories[name] = agent_factory, expected_class
        try:
            await self._registered(name)
        except BaseException:
            del self._factories[name]
            raise
        return AgentType(name)

    async def register_agent_instance(self, agent_instance: Agent, agent_id: AgentId) -> AgentId:
        if (instance := (self._tenant(), agent_id)) in self._agents:
            raise ValueError(f"Agent with id {agent_id} already exists.")
        if agent_id.type in self._factories:
            raise ValueError("Agent factories and agent instances cannot be registered to the same type.")
        if self._instance_classes.get(agent_id.type, type(agent_instance)) is not type(agent_instance):
            raise ValueError("Agent instances must be the same object type.")
        await agent_instance.bind_id_and_runtime(id=agent_id, runtime=self)
        await self._prepare(agent_instance, None)
        self._instance_classes[agent_id.type] = type(agent_instance)
        self._agents[instance] = agent_instance
        await self._registered(agent_id.type)
        return agent_id

    async def try_get_underlying_agent_instance(self, id: AgentId, type: type[T] = Agent) -> T:  # type: ignore[assignment]
        agent = await self._current(id)
        if not isinstance(agent, type):
            raise TypeError(f"Agent {id} is a {agent.__class__.__name__}, not of type {type.__name__}.")
        return agent

    async def get(
        self, id_or_type: AgentId | AgentType | str, /, key: str = "default", *, lazy: bool = True
    ) -> AgentId:
        id = id_or_type if isinstance(id_or_type, AgentId) else AgentId(id_or_type, key)
        if not lazy:
            await self._current(id)
        return id

    async def save_state(self) -> Mapping[str, Any]:
        ids = [id for tenant, id in self._agents if tenant == self._tenant()]
        return {str(id): dict(await self.agent_save_state(id)) for id in ids}

    async def load_state(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            if self._knows((id := AgentId.from_str(name)).type):
                await self.agent_load_state(id, saved)

    async def agent_metadata(self, agent: AgentId) -> AgentMetadata:
        return (await self._agent(agent)).metadata

    async def agent_save_state(self, agent: AgentId) -> Mapping[str, Any]:
        return await (await self._current(agent)).save_state()

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        await (await self._agent(agent)).load_state(state)

    async def add_subscription(self, subscription: Subscription) -> None:
        if subscription in self._subscriptions:
            raise ValueError("Subscription already exists")
        self._subscriptions.append(subscription)

    async def remove_subscription(self, id: str) -> None:
        self._subscriptions.remove(self._subscription(id))

    def add_message_serializer(self, serializer: MessageSerializer[Any] | Sequence[MessageSerializer[Any]]) -> None:
        self._codec.add_serializer(serializer)

    def _subscription(self, id: str) -> Subscription:
        for subscription in self._subscriptions:
            if subscription.id == id:
                return subscription
        raise ValueError("Subscription does not exist")

    def _knows(self, agent_type: str) -> bool:
        return agent_type in self._factories or agent_type in self._instance_classes

    async def _agent(self, id: AgentId) -> Agent:
        if (instance := (tenant := self._tenant(), id)) not in self._agents:
            if id.type in self._instance_classes:
                whose = f" for the tenant {tenant!r}. Register one inside `with for_tenant(...)`" if tenant else ""
                raise RuntimeError(f"{id.type} is registered as instances, and none has the key {id.key!r}{whose}.")
            if id.type not in self._factories:
                raise LookupError(f"Agent with name {id.type} not found.")
            async with self._building.setdefault(instance, asyncio.Lock()):
                if instance not in self._agents:
                    outside = existing(self._factories[id.type][0])
                    await self._prepare(agent := await self._build(id), outside)
                    self._agents[instance] = agent
                    del self._building[instance]
        return self._agents[instance]

    async def _build(self, id: AgentId) -> Agent:
        factory, expected = self._factories[id.type]
        try:
            with AgentInstantiationContext.populate_context((self, id)):
                made = factory()
                agent: Agent = await made if inspect.isawaitable(made) else made
            if expected and not isinstance(agent, expected):
                raise ValueError(
                    f"Factory registered using the wrong type: expected {expected.__name__}, got {type(agent).__name__}"
                )
        except Exception as error:
            events.info(AgentConstructionExceptionEvent(agent_id=id, exception=error))
            log.error(f"Error constructing agent {id}", exc_info=True)
            raise
        return agent


def _enveloped(message: Any, to: AgentId | TopicId, sender: AgentId | None, id: str | None) -> MessageEnvelope:
    call = None
    if scope := current_scope():
        kind = f"{'send' if isinstance(to, AgentId) else 'publish'}:{to}:{type(message).__name__}"
        key = derived_id(scope.origin, scope.label(kind, message))
        if scope.old_steps is None and not is_within_team(message):
            call = scope.call(kind, message)
    else:
        key = new_id() if id is None else id
    return MessageEnvelope(key=key, id=key if id is None else id, message=message, to=to, sender=sender, call=call)
