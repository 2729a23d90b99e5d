"""The runtime that AutoGen programs use in place of SingleThreadedAgentRuntime."""

import asyncio
import re
import signal
import sys
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from autogen_agentchat.base import TaskResult
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage
from autogen_core import (
    Agent,
    AgentId,
    CancellationToken,
    InterventionHandler,
    Subscription,
    TopicId,
    TypePrefixSubscription,
    TypeSubscription,
)
from opentelemetry.trace import TracerProvider

from postbus import Bus, InvalidInput
from postbus._engine.hosting import Host
from postbus.agents.autogen import _internals
from postbus.agents.autogen._base import BaseRuntime
from postbus.agents.autogen._envelope import MessageEnvelope
from postbus.agents.autogen._identity import code_version
from postbus.agents.autogen._mailboxes import Mailboxes
from postbus.agents.autogen._pipeline import Pipeline
from postbus.agents.autogen._plain_runs import PlainRuns
from postbus.agents.autogen._teams import TeamFactory, Teams, TeamTask
from postbus.agents.autogen._tenants import for_tenant, meant_tenant
from postbus.agents.autogen._values import Codec


class DurableRuntime(BaseRuntime):
    """An AutoGen runtime whose messages and states are in Postgres.

    dsn              a postgresql:// URL; by default POSTBUS_DSN, read on first use
    namespace        runtimes with the same one share their agents, subscriptions and teams
    strict           refuse, and not only warn of, a team that is started by its own `run`
    allow_truncated  takes a model's text that was cut off at the length limit, which is an error otherwise
    concurrency      how many handlers and team runs this process works on at once
    version          of the code, as for a Bus; by default a digest of the source of each agent or team

    The other keywords are those of SingleThreadedAgentRuntime. `async with` connects, and closes at its end.
    """

    def __init__(
        self,
        dsn: str | None = None,
        *,
        namespace: str = "autogen",
        strict: bool = False,
        allow_truncated: bool = False,
        concurrency: int = 100,
        version: str | None = None,
        intervention_handlers: list[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
        ignore_unhandled_exceptions: bool = True,
    ) -> None:
        if not isinstance(namespace, str) or not re.fullmatch(r"[\w-]{1,40}", namespace, re.ASCII):
            raise InvalidInput(f"namespace is {namespace!r}; pass up to 40 letters, digits, hyphens and underscores.")
        _internals.check_installation()
        codec = Codec()
        super().__init__(codec, Pipeline(codec, intervention_handlers or (), tracer_provider), allow_truncated)
        self._bus = bus = Bus(dsn, concurrency=concurrency, drain_timeout=0.1, version=version)  # `stop` drains
        self._given_version = version
        self._home = sys._getframe(1).f_globals.get("__name__", "")  # the module that gives the agents their settings
        self._host = host = Host(bus, self._wanted)
        self._mailboxes = Mailboxes(namespace, self, host, self._note_unhandled)
        self._teams = Teams(namespace, self, host, bus.task, self._version)
        self._plain_runs = PlainRuns(self._is_team_busy, strict)
        self._ignores_unhandled = ignore_unhandled_exceptions
        self._unhandled: BaseException | None = None
        self._halted = asyncio.Event()
        self._hosted: list[str] = []
        self._is_started = False

    async def __aenter__(self) -> Self:
        await self._host.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def migrate(self) -> None:
        """Creates or upgrades the schema, as `postbus migrate` does."""
        await self._bus.migrate()

    # Running.

    def start(self) -> None:
        """Begins to work, in the background, for the registered agents and teams."""
        if self._is_started:
            raise RuntimeError("Runtime is already started")
        self._is_started = True
        self._host.spawn(self._host.update())

    async def stop(self) -> None:
        """Takes no more messages, and gives running handlers a few seconds. What is unhandled stays stored."""
        self._require_started()
        self._is_started = False
        await self._host.update()
        await self._teams.release()
        await self._host.hand_back(lambda agent, _: agent.startswith(self._mailboxes.prefix), drain=True)
        await self._host.stop_if_unwanted()
        error, self._unhandled = self._unhandled, None
        self._halted.clear()
        if error:
            raise error

    async def stop_when_idle(self) -> None:
        """Stops once no worker of the namespace has anything to do."""
        self._require_started()
        await self._stop_after(self._host.until_idle([self._mailboxes.prefix, self._teams.prefix]))

    async def stop_when(self, condition: Callable[[], bool]) -> None:
        async def poll() -> None:
            await self._host.update()
            while not condition():
                await self._host.watching(asyncio.sleep(0.05))

        self._require_started()
        await self._stop_after(poll())

    async def stop_when_signal(self, signals: Sequence[signal.Signals] = (signal.SIGTERM, signal.SIGINT)) -> None:
        """Stops at one of the signals. A worker process awaits this after `start`."""
        loop, received = asyncio.get_running_loop(), asyncio.Event()
        for number in signals:
            loop.add_signal_handler(number, received.set)
        try:
            await self.stop_when(received.is_set)
        finally:
            for number in signals:
                loop.remove_signal_handler(number)

    async def close(self) -> None:
        """Stops, closes the agents and disconnects."""
        try:
            if self._is_started:
                await self.stop()
        finally:
            try:
                await self._teams.close()
                await self._host.stop_if_unwanted()
                for agent in self._agents.values():
                    await agent.close()
            finally:
                await self._host.close()

    @property
    def unprocessed_messages_count(self) -> int:
        """How many messages of the namespace wait for a handler to begin. It blocks for one query."""
        return self._host.count_unclaimed([self._mailboxes.prefix, self._teams.prefix])

    def _require_started(self) -> None:
        if not self._is_started:
            raise RuntimeError("Runtime is not started")

    async def _stop_after(self, wait: Any) -> None:
        tasks = [asyncio.ensure_future(wait), asyncio.create_task(self._halted.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()
        if self._is_started:
            await self.stop()

    def _version(self, *makers: object) -> str:
        return self._given_version or code_version(self._home, *makers)

    def _wanted(self) -> dict[str, list[str]]:
        works = self._is_started and not self._unhandled
        hosted = self._hosted if works or self._teams.has_local_job else []  # a team's members may send to them
        return self._teams.wanted(works) | {name: ["*"] for name in hosted}

    async def _is_team_busy(self, team_id: str) -> bool:
        agents = [name for name in self._wanted() if name.endswith(team_id)]
        return bool(agents) and await self._host.has_mail(agents, self._tenant(), team_id)

    def _note_unhandled(self, error: BaseException) -> None:
        if not self._ignores_unhandled and not self._unhandled:
            self._unhandled = error
            self._halted.set()
            self._host.spawn(self._host.update())

    # Teams.

    async def register_team(self, name: str, make_team: TeamFactory) -> None:
        """Lets this process, while it is started, take up any run of that name: a new one, or a dead worker's."""
        await self._teams.register(name, make_team)

    async def run_team(
        self,
        make_team: TeamFactory | str,
        *,
        run_id: str,
        task: TeamTask = None,
        state: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
        tenant: str | None = None,
    ) -> TaskResult:
        """Starts the run, resumes it, or returns its stored result. `run_id` is also the id of its Postbus task.

        `make_team(runtime)` builds a fresh team, and may be async; or pass the name of a registered one. A new run
        begins from `state`, which `team_state` or a team's `save_state` gave. `tenant` says whose run it is.
        """
        start = {"task": task, "state": state, "output_task_messages": output_task_messages}
        job = self._teams.follow(make_team, run_id, meant_tenant(tenant), start, cancellation_token, streams=False)
        results: list[TaskResult] = [result async for result in job]
        return results[0]

    def run_team_stream(
        self,
        make_team: TeamFactory | str,
        *,
        run_id: str,
        task: TeamTask = None,
        state: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
        tenant: str | None = None,
    ) -> AsyncGenerator[BaseAgentEvent | BaseChatMessage | TaskResult, None]:
        """Like `run_team`. Yields the run's messages from its first, then live ones, and last the TaskResult."""
        start = {"task": task, "state": state, "output_task_messages": output_task_messages}
        return self._teams.follow(make_team, run_id, meant_tenant(tenant), start, cancellation_token, streams=True)

    async def team_state(self, run_id: str, *, tenant: str | None = None) -> Mapping[str, Any]:
        """What the team's `save_state` gave at the end of that run. With a tenant, another's run is not found."""
        return await self._teams.final_state(run_id, meant_tenant(tenant))

    # The rest of the protocol.

    async def save_state(self, *, tenant: str | None = None) -> Mapping[str, Any]:
        """Covers the agents of one tenant, or those of none."""
        with for_tenant(tenant):
            for agent_type in sorted(self._factories):
                for key in await self._host.keys(self._mailboxes.prefix + agent_type, self._tenant()):
                    await self._agent(AgentId(agent_type, key))
            return await super().save_state()

    async def load_state(self, state: Mapping[str, Any], *, tenant: str | None = None) -> None:
        with for_tenant(tenant):
            await super().load_state(state)

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        instance, states = await self._agent(agent), self._mailboxes.states
        await self._plain_runs.before_state(agent.key)
        name = self._mailboxes.prefix + agent.type
        if states.is_busy(instance):  # the state commits with the running handler
            await _internals.load_into(instance, state)
        else:
            stored = await states.replace(instance, state, await self._host.state(name, self._tenant(), agent.key))
            await self._host.replace_state(name, self._tenant(), agent.key, stored)

    async def add_subscription(self, subscription: Subscription) -> None:
        await super().add_subscription(subscription)
        if route := self._route(subscription):
            await self._host.open()
            await self._bus.subscribe(route[0], to=route[1])

    async def remove_subscription(self, id: str) -> None:
        if route := self._route(self._subscription(id)):
            await self._host.open()
            await self._bus.unsubscribe(route[0], to=route[1])
        await super().remove_subscription(id)

    def _tenant(self) -> str:
        return meant_tenant()

    def _route(self, subscription: Subscription) -> tuple[str, str] | None:
        """The stored topic and agent. None for a subscription with rules of its own, which only code can apply."""
        kind, prefix = type(subscription), self._mailboxes.prefix

        def keeps_rules(base: type[Subscription]) -> bool:
            return kind.is_match is base.is_match and kind.map_to_agent is base.map_to_agent

        if isinstance(subscription, TypeSubscription) and keeps_rules(TypeSubscription):
            return prefix + subscription.topic_type, prefix + subscription.agent_type
        if isinstance(subscription, TypePrefixSubscription) and keeps_rules(TypePrefixSubscription):
            return f"{prefix}{subscription.topic_type_prefix}*", prefix + subscription.agent_type
        return None

    async def _registered(self, agent_type: str) -> None:
        makers = self._factories.get(agent_type) or [self._instance_classes[agent_type]]
        await self._mailboxes.declare(agent_type, self._version(*makers))
        if (name := self._mailboxes.prefix + agent_type) not in self._hosted:
            self._hosted.append(name)
            await self._host.update()

    async def _prepare(self, agent: Agent, outside: Mapping[int, object] | None) -> None:
        await self._mailboxes.states.add(agent, self._tenant(), outside)

    async def _current(self, id: AgentId) -> Agent:
        agent = await self._agent(id)
        await self._plain_runs.before_state(id.key)
        mailbox = self._mailboxes.prefix + id.type, self._tenant(), id.key
        await self._mailboxes.states.catch_up(agent, lambda: self._host.state(*mailbox))
        return agent

    async def _request(self, envelope: MessageEnvelope, token: CancellationToken) -> Any:
        to = envelope.to
        assert isinstance(to, AgentId)
        if not self._knows(to.type):
            if (name := self._mailboxes.prefix + to.type) not in await self._host.agents(name):
                raise Exception("Recipient not found")
        elif _internals.passes_mailbox(envelope.message):
            return await self._pipeline.handle(await self._agent(to), envelope, token)
        elif _internals.is_within_team(envelope.message):
            await self._plain_runs.before_request(await self._agent(to), envelope.message, token)
        if self._is_started:
            await self._host.ensure()
        return await self._mailboxes.request(envelope, token)

    async def _publish(self, envelope: MessageEnvelope, token: CancellationToken) -> None:
        topic = envelope.to
        assert isinstance(topic, TopicId)
        self._plain_runs.note_published(envelope.message, topic)
        also = [s.map_to_agent(topic) for s in self._subscriptions if not self._route(s) and s.is_match(topic)]
        await self._mailboxes.publish(envelope, token, list(dict.fromkeys(also)))

    async def _dropped(self, envelope: MessageEnvelope, reason: str) -> None:
        await self._mailboxes.record_drop(envelope, reason)
