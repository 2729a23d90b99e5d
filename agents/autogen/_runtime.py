"""The runtime that AutoGen programs use in place of SingleThreadedAgentRuntime."""

import asyncio
import re
import signal
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import partial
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

from postbus import InvalidInput
from postbus.agents.autogen import _internals
from postbus.agents.autogen._base import BaseRuntime
from postbus.agents.autogen._host import Host
from postbus.agents.autogen._letters import Letter
from postbus.agents.autogen._loss import LossCheck
from postbus.agents.autogen._mailboxes import Mailboxes
from postbus.agents.autogen._pipeline import Pipeline
from postbus.agents.autogen._teams import TeamFactory, Teams, TeamTask
from postbus.agents.autogen._values import Codec
from postbus.recovery.rebuild.states import replace_states

_IS_DECLARED = "SELECT true FROM postbus._agents WHERE name = $1"
_STATE = "SELECT state FROM postbus._states WHERE agent = $1 AND key = $2"
_STORED_IDS = "SELECT agent, key FROM postbus._states WHERE agent = ANY ($1) ORDER BY agent, key"


class DurableRuntime(BaseRuntime):
    """An AutoGen runtime whose messages and states are in Postgres.

    dsn          a postgresql:// URL; by default POSTBUS_DSN, read on first use
    namespace    runtimes with the same one share their agents, subscriptions and teams
    strict       refuse, and not only warn of, what a crash would lose
    concurrency  how many handlers and team runs this process works on at once

    The other keywords are those of SingleThreadedAgentRuntime. `async with` connects, and closes at its end.
    """

    def __init__(
        self,
        dsn: str | None = None,
        *,
        namespace: str = "autogen",
        strict: bool = False,
        concurrency: int = 100,
        intervention_handlers: list[InterventionHandler] | None = None,
        tracer_provider: TracerProvider | None = None,
        ignore_unhandled_exceptions: bool = True,
    ) -> None:
        if not isinstance(namespace, str) or not re.fullmatch(r"[\w-]{1,40}", namespace, re.ASCII):
            raise InvalidInput(f"namespace is {namespace!r}; pass up to 40 letters, digits, hyphens and underscores.")
        _internals.check_installation()
        codec = Codec()
        super().__init__(codec, Pipeline(codec, intervention_handlers or (), tracer_provider))
        self._loss = loss = LossCheck(codec, strict)
        self._host = host = Host(dsn, concurrency, self._wanted)
        self._mail = Mailboxes(namespace, host, codec, self._pipeline, loss, self._agent, self._note_unhandled)
        self._teams = Teams(namespace, self, host, loss)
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
        await self._host.bus.migrate()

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
        await self._host.hand_back(lambda claim: claim.agent.startswith(self._mail.prefix), drain=True)
        await self._host.rest()
        error, self._unhandled = self._unhandled, None
        self._halted.clear()
        if error:
            raise error

    async def stop_when_idle(self) -> None:
        """Stops once no worker of the namespace has anything to do."""
        self._require_started()
        await self._stop_after(self._host.until_idle([self._mail.prefix, self._teams.prefix]))

    async def stop_when(self, condition: Callable[[], bool]) -> None:
        async def poll() -> None:
            await self._host.update()
            while not condition():
                await self._host.watching(asyncio.sleep(0.05))

        self._require_started()
        await self._stop_after(poll())

    async def stop_when_signal(self, signals: Sequence[signal.Signals] = (signal.SIGTERM, signal.SIGINT)) -> None:
        """The main line of a worker process."""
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
                await self._host.rest()
                for agent in self._agents.values():
                    await agent.close()
            finally:
                await self._mail.close()
                await self._host.close()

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

    def _wanted(self) -> dict[str, list[str]]:
        works = self._is_started and not self._unhandled
        hosted = self._hosted if works or self._teams.is_attending else []  # a team's members may send to them
        return self._teams.wanted(works) | {name: ["*"] for name in hosted}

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
    ) -> TaskResult:
        """Starts the run, resumes it, or returns its stored result. `run_id` is also the id of its Postbus task.

        `make_team(runtime)` builds a fresh team, and may be async; or pass the name of a registered one. A new run
        begins from `state`, which `team_state` or a team's `save_state` gave.
        """
        start = {"task": task, "state": state, "output_task_messages": output_task_messages}
        run = self._teams.follow(make_team, run_id, start, cancellation_token, streams=False)
        results: list[TaskResult] = [result async for result in run]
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
    ) -> AsyncGenerator[BaseAgentEvent | BaseChatMessage | TaskResult, None]:
        """Like `run_team`. Yields the run's messages from its first, then live ones, and last the TaskResult."""
        start = {"task": task, "state": state, "output_task_messages": output_task_messages}
        return self._teams.follow(make_team, run_id, start, cancellation_token, streams=True)

    async def team_state(self, run_id: str) -> Mapping[str, Any]:
        """What the team's `save_state` gave at the end of that run."""
        return await self._teams.final_state(run_id)

    # The rest of the protocol.

    async def save_state(self) -> Mapping[str, Any]:
        for name, key in await (await self._host.connections()).db.fetch(_STORED_IDS, self._hosted):
            if (id := AgentId(name.removeprefix(self._mail.prefix), key)).type in self._factories:
                await self._agent(id)
        return await super().save_state()

    async def agent_load_state(self, agent: AgentId, state: Mapping[str, Any]) -> None:
        instance, states = await self._agent(agent), self._mail.states
        if states.is_busy(agent):  # it commits with the running handler
            await _internals.load_into(instance, state)
            return
        stored = {agent.key: await states.replace(instance, state)}
        db = (await self._host.connections()).db
        await db.transact(partial(replace_states, agent=self._mail.prefix + agent.type, states=stored))

    async def add_subscription(self, subscription: Subscription) -> None:
        await super().add_subscription(subscription)
        if route := self._route(subscription):
            await self._host.connections()
            await self._host.bus.subscribe(route[0], to=route[1])

    async def remove_subscription(self, id: str) -> None:
        if route := self._route(self._subscription(id)):
            await self._host.connections()
            await self._host.bus.unsubscribe(route[0], to=route[1])
        await super().remove_subscription(id)

    def _route(self, subscription: Subscription) -> tuple[str, str] | None:
        """The stored topic and agent. None for a subscription with rules of its own, which only code can apply."""
        kind, prefix = type(subscription), self._mail.prefix
        for base in (TypeSubscription, TypePrefixSubscription):
            if isinstance(subscription, base) and (kind.is_match, kind.map_to_agent) == (
                base.is_match,
                base.map_to_agent,
            ):
                if isinstance(subscription, TypeSubscription):
                    return prefix + subscription.topic_type, prefix + subscription.agent_type
                return f"{prefix}{subscription.topic_type_prefix}*", prefix + subscription.agent_type
        return None

    async def _registered(self, agent_type: str) -> None:
        await self._mail.declare(agent_type)
        if (name := self._mail.prefix + agent_type) not in self._hosted:
            self._hosted.append(name)
            await self._host.update()

    async def _adopt(self, agent: Agent) -> None:
        self._loss.inspect(agent)
        await self._mail.states.adopt(agent)

    async def _current(self, id: AgentId) -> Agent:
        agent, states = await self._agent(id), self._mail.states
        if not states.is_busy(id):
            before = states.version(id)
            stored = await (await self._host.connections()).db.value(_STATE, self._mail.prefix + id.type, id.key)
            if not states.is_busy(id) and states.version(id) == before:
                await states.refresh(agent, stored)
        return agent

    async def _request(self, letter: Letter, key: str, token: CancellationToken) -> Any:
        to = letter.to
        assert isinstance(to, AgentId)
        if not self._knows(to.type):
            db = (await self._host.connections()).db
            if not await db.value(_IS_DECLARED, self._mail.prefix + to.type):
                raise Exception("Recipient not found")
        elif _internals.passes_mailbox(letter.message):
            return await self._pipeline.handle(await self._agent(to), letter, token)
        if _internals.starts_team(letter.message):
            self._loss.warn(
                "This team was started by its own run or run_stream, so a crash loses the whole run. "
                "Start it with runtime.run_team, or build it without runtime= if it runs inside an agent or a tool."
            )
        if self._is_started:
            await self._host.ensure()
        return await self._mail.request(letter, key, token)

    async def _post(self, letter: Letter, key: str, token: CancellationToken) -> None:
        topic = letter.to
        assert isinstance(topic, TopicId)
        also = [s.map_to_agent(topic) for s in self._subscriptions if not self._route(s) and s.is_match(topic)]
        await self._mail.post(letter, key, token, list(dict.fromkeys(also)))

    async def _dropped(self, letter: Letter, key: str, reason: str) -> None:
        await self._mail.record_drop(letter, key, reason)
