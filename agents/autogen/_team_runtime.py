"""The runtime of one team's job, in the one process that holds it.

Each manager and member handles its messages one at a time. What a handler publishes is delivered only once the handler
is stored, so a later process can load the states, deliver what is still owed, and run the team again.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from autogen_agentchat.base import TaskResult
from autogen_agentchat.teams import BaseGroupChat
from autogen_agentchat.teams._group_chat._base_group_chat_manager import BaseGroupChatManager
from autogen_agentchat.teams._group_chat._chat_agent_container import ChatAgentContainer
from autogen_agentchat.teams._group_chat._events import GroupChatMessage, GroupChatRequestPublish, GroupChatReset
from autogen_core import AgentId, CancellationToken, TopicId

from postbus import DatabaseUnavailable, DeclarationError, PostbusError
from postbus._engine.hosting import HostedRun, old_step_names
from postbus.agents.autogen import _internals, _reuse
from postbus.agents.autogen._base import BaseRuntime
from postbus.agents.autogen._changes import difference
from postbus.agents.autogen._envelope import MessageEnvelope
from postbus.agents.autogen._holdings import Holdings, Turn
from postbus.agents.autogen._keeper import Keeper
from postbus.agents.autogen._outcomes import EXITS
from postbus.agents.autogen._scope import Scope, current_scope, derived_id
from postbus.agents.autogen._snapshots import ManagerSnapshots, MemberSnapshots
from postbus.agents.autogen._team_log import Handling, TeamLog, TeamMessage
from postbus.agents.autogen._team_output import HandlerOutput, Output, handler_output

_HELD = "postbus_held"  # in a team's state, beside AutoGen's own keys
_GRACE = 3.0  # how long cancelled handlers may take to stop


@dataclass
class _TeamAgent:
    """A manager or a member."""

    agent: BaseGroupChatManager | ChatAgentContainer
    output: Output
    snapshots: ManagerSnapshots | MemberSnapshots
    stored: Any = None
    queue: deque[Handling] = field(default_factory=deque)
    task: asyncio.Task[None] | None = None


_handling: ContextVar[Handling | None] = ContextVar("postbus_autogen_handling", default=None)


def _sets_to_work(message: object) -> bool:
    return isinstance(message, GroupChatRequestPublish | GroupChatReset)


class TeamRuntime(BaseRuntime):
    _run: HostedRun
    _log: TeamLog
    _holdings: Holdings
    _context: contextvars.Context
    _broken: asyncio.Future[None]
    _old_steps: set[str] | None

    def __init__(self, outer: BaseRuntime, prefix: str, run_id: str) -> None:
        super().__init__(outer._codec, outer._pipeline, outer._allow_truncated)
        self._outer = outer
        self._prefix = prefix
        self._run_id = run_id
        self._outputs: dict[str, Output] = {}  # by team id
        self._labels: dict[str, str] = {}
        self._team_agents: dict[str, _TeamAgent] = {}
        self._roots: dict[str, object] = {}  # what may hold state, by path
        self._members: list[object] = []
        self._managers: list[ManagerSnapshots] = []
        self._replies: dict[str, Any] = {}
        self._token = CancellationToken()
        self._is_running = False
        # A handler raised, so the team is about to fail. No more is stored, and a replay goes on from before it.
        self._is_failing = False

    # Setting up.

    async def take_over(self, team: object, state: Mapping[str, Any] | None, outside: Mapping[int, object]) -> None:
        """`outside` is what existed before the team was built."""
        if not isinstance(team, BaseGroupChat):
            raise DeclarationError(
                f"make_team returned a {type(team).__name__}. Return a team, such as RoundRobinGroupChat([agent])."
            )
        self.team = team
        await self._add_team(team, "")
        self._conditions = [condition for manager in self._managers for condition in manager.conditions]
        _reuse.require_unused(self._members, self._conditions)
        if state is not None:
            await team.load_state(state)
        self._holdings = await Holdings.of(self._codec, self._roots, outside)
        if state and _HELD in state:
            await self._holdings.restore(state[_HELD])

    async def save_state(self) -> Mapping[str, Any]:
        held = self._holdings.kept
        return {**await self.team.save_state(), **({_HELD: held} if held else {})}

    async def _add_team(self, team: BaseGroupChat, path: str) -> None:
        _internals.check_attributes(team)
        if team._initialized:
            raise DeclarationError(
                f"The team {team.name!r} has been used before. Build a new one, with new agents, in each call of "
                "make_team. To begin from a saved state, pass state= to run_team."
            )
        _internals.move_to(team, self, id := derived_id(self._run_id, path))
        output = self._outputs[id] = team._output_message_queue = Output(team)
        await team._init(self)
        names = dict(zip(team._participant_topic_types, team._participant_names, strict=True))
        names[team._group_chat_manager_topic_type] = team._group_chat_manager_name
        topics = {team._group_topic_type: "group", team._output_topic_type: "output"}
        self._labels |= {topic: f"{self._prefix}{path}/{name}" for topic, name in (names | topics).items()}
        for member in team._participants:
            if isinstance(member, BaseGroupChat):
                await self._add_team(member, f"{path}/{member.name}")
                continue
            self._members.append(_internals.unfiltered(member))
            self._roots[f"{path}/{member.name}"[1:]] = self._members[-1]
            for part in _internals.parts_of(member):
                if isinstance(part, BaseGroupChat) and part._runtime is self._outer and not part._initialized:
                    _internals.embed(part)  # this team runs within its holder's turn
        for agent_type in names:
            _internals.check_attributes(agent := await self._agent(AgentId(agent_type, id)))
            if isinstance(agent, ChatAgentContainer):
                self._team_agents[agent_type] = _TeamAgent(agent, output, MemberSnapshots(self._codec, agent))
            elif isinstance(agent, BaseGroupChatManager):
                self._managers.append(snapshots := ManagerSnapshots(self._codec, agent))
                self._team_agents[agent_type] = _TeamAgent(agent, output, snapshots)
                self._roots |= {f"{path}/({name})"[1:]: part for name, part in snapshots.parts.items() if part}
            else:
                raise DeclarationError(f"The manager {type(agent).__name__} must be a BaseGroupChatManager.")

    async def _restore(self) -> None:
        progress = await self._log.read(self._holdings.kept)
        if gone := (progress.states.keys() | {owed.agent_type for owed in progress.owed}) - self._team_agents.keys():
            names = ", ".join(sorted(agent_type.rpartition("_")[0] for agent_type in gone))
            raise DeclarationError(
                f"Run {self._run_id!r} began with a team that had {names}, and make_team now builds one without. "
                "Build the same team and replay the run, or use a new run_id."
            )
        await self._holdings.restore(progress.held)
        for agent_type, tree in progress.states.items():
            await self._team_agents[agent_type].snapshots.restore(tree)
            self._team_agents[agent_type].stored = tree
        self._replies = progress.replies
        for team_id, items in progress.outputs.items():
            for item in self._codec.decode(items):
                self._outputs[team_id].show(item)
        for owed, stored in progress.owed.items():
            envelope = MessageEnvelope.read(self._codec, owed.key, stored)
            self._enqueue(Handling(TeamMessage(envelope, self._token), owed.agent_type))

    # Running.

    async def run(self, run: HostedRun, show: Callable[[Any], None], **options: Any) -> TaskResult:
        """Runs the team from where it stands. `show` gets all that it yields before its result, from the first."""
        with _reuse.using(self._members, self._conditions):
            try:
                return await self._run_to_end(run, show, options)
            except BaseException:
                for manager in self._managers:
                    manager.reset_conditions()
                raise

    async def _run_to_end(self, run: HostedRun, show: Callable[[Any], None], options: dict[str, Any]) -> TaskResult:
        self._run, self._log = run, TeamLog(run, self._codec, self._labels)
        self._context, self._broken = contextvars.copy_context(), asyncio.get_running_loop().create_future()
        self._old_steps = set(old_step_names(run.ctx)) or None
        self._is_running = True
        driver = asyncio.create_task(self._drive(show, options))
        try:
            endings: list[asyncio.Future[Any]] = [driver, self._broken]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if self._broken.done():
                self._broken.result()
            return driver.result()
        finally:
            self._is_running = False
            if tasks := [task for task in (driver, *self._tasks()) if task.cancel()]:
                self._token.cancel()
                await asyncio.wait(tasks, timeout=_GRACE)

    async def _drive(self, show: Callable[[Any], None], options: dict[str, Any]) -> TaskResult:
        await self._restore()
        with Scope(run=self._run, codec=self._codec, origin=self._run_id, old_steps=self._old_steps).entered():
            async for item in self.team.run_stream(cancellation_token=self._token, **options):
                if isinstance(item, TaskResult):
                    result = item
                else:
                    show(item)
        while tasks := self._tasks():  # the members have yet to hear the last word
            await asyncio.wait(tasks)
        return result

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [each.task for each in self._team_agents.values() if each.task and not each.task.done()]

    def _enqueue(self, handling: Handling) -> None:
        target = self._team_agents[handling.agent_type]
        target.queue.append(handling)
        target.output.unhandled += 1
        if target.task is None or target.task.done():
            target.task = asyncio.create_task(self._work(target), context=self._context.copy())

    async def _work(self, target: _TeamAgent) -> None:
        try:
            while target.queue and self._is_running:
                handling = target.queue.popleft()
                async with self._turn(target, handling) as turn:
                    await self._handle(target, handling, turn)
                target.output.unhandled -= 1
                target.output.end_if_idle()
        except Exception as error:  # the storing failed, not a handler
            if not self._broken.done():
                self._broken.set_exception(error)

    def _turn(self, target: _TeamAgent, handling: Handling) -> AbstractAsyncContextManager[Turn | None]:
        """There is none where no code of the application's runs: in a member that listens, or is a team."""
        if isinstance(target.snapshots, ManagerSnapshots):
            roots = [part for part in target.snapshots.parts.values() if part]
            return self._holdings.turn(*roots) if roots else nullcontext()
        assert isinstance(target.agent, ChatAgentContainer)
        member = _internals.unfiltered(target.agent._agent)
        is_working = _sets_to_work(handling.message.envelope.message) and not isinstance(member, BaseGroupChat)
        return self._holdings.turn(member) if is_working else nullcontext()

    async def _handle(self, target: _TeamAgent, handling: Handling, turn: Turn | None) -> None:
        agent, envelope, began = target.agent, handling.message.envelope, monotonic()
        label = self._labels[agent.id.type]
        origin = derived_id(envelope.key, agent.id.type)
        name = f"{label.rpartition('/')[2][:100]}:{origin[:13]}"
        member = _internals.unfiltered(agent._agent) if isinstance(agent, ChatAgentContainer) else None
        has_worked = _sets_to_work(envelope.message)
        nested = member._team_id if has_worked and isinstance(member, BaseGroupChat) else None
        _handling.set(handling)
        handler_output.set(said := HandlerOutput())
        reply = None
        failure: Exception | None = None
        scope = Scope(run=self._run, codec=self._codec, origin=origin, prefix=f"{name}/", old_steps=self._old_steps)
        scope.allow_truncated = self._allow_truncated
        scope.keeper = Keeper(self._codec, member, self._holdings) if turn else None
        try:
            with scope.entered():
                reply = await self._pipeline.handle(agent, envelope, handling.message.token)
                await self._run.sections.finish()
        except (DatabaseUnavailable, DeclarationError, *EXITS):
            raise
        except asyncio.CancelledError as error:
            if not self._is_running or self._run.is_interrupted:
                raise
            failure = RuntimeError(f"{label} was cancelled in its turn.")
            failure.__cause__ = error
        except Exception as error:
            failure = error
        except BaseException as error:
            failure = RuntimeError(f"{label} raised {error!r}.")
            failure.__cause__ = error
        finally:
            said.hold()
        if failure:  # what the handler published still goes out: that is how the team hears of it
            self._is_failing = True
            target.output.error = target.output.error or failure
        elif not self._is_failing:
            tree = await target.snapshots.take(has_worked=has_worked)
            effects = {"change": difference(target.stored, tree), "team": agent.id.key, "drained": nested}
            if turn and (held := await self._holdings.take(turn)):
                effects["held"] = held
            effects |= self._codec.encode({"reply": reply, "said": said.kept}, f"The output of {label}")
            await self._log.write(name, handling, effects, monotonic() - began)
            if self._run.is_interrupted:  # the write may have been refused
                raise asyncio.CancelledError
            target.stored = tree
        if nested:
            self._outputs[nested].clear()
        said.release()
        if failure and not handling.sent and not handling.reply:
            target.output.end()
        for sent in handling.sent:
            for recipient in sent.recipients:
                self._enqueue(Handling(sent, recipient))
        if handling.reply and not handling.reply.done():
            if failure:
                handling.reply.set_exception(failure)
            else:
                handling.reply.set_result(reply)

    # What teams call.

    def _tenant(self) -> str:
        """It has one job, and so one agent for each id, whoever asks."""
        return ""

    async def _request(self, envelope: MessageEnvelope, token: CancellationToken) -> Any:
        assert isinstance(envelope.to, AgentId)
        if (target := self._team_agents.get(envelope.to.type)) is None:
            return await self._outer._request(envelope, token)
        if _internals.passes_mailbox(envelope.message):
            return await self._pipeline.handle(target.agent, envelope, token)
        if not self._is_running or current_scope() is None:
            raise PostbusError(
                f"This team belongs to run {self._run_id!r}, and cannot be run or reset by hand. To go on from where "
                "it ended, pass state=await runtime.team_state(run_id) to run_team, with a new run_id."
            )
        if envelope.key in self._replies:
            value = self._codec.decode(self._replies[envelope.key])
        else:
            reply = asyncio.get_running_loop().create_future()
            self._enqueue(Handling(TeamMessage(envelope, token), envelope.to.type, _handling.get(), reply))
            value = await reply
        if _internals.starts_team(envelope.message):
            target.output.has_begun = True
            target.output.end_if_idle()
        return value

    async def _publish(self, envelope: MessageEnvelope, token: CancellationToken) -> None:
        topic, handling = envelope.to, _handling.get()
        assert isinstance(topic, TopicId)
        if topic.type not in self._labels or handling is None:
            await self._outer._publish(envelope, token)
            return
        matches = dict.fromkeys(each.map_to_agent(topic) for each in self._subscriptions if each.is_match(topic))
        recipients = [id.type for id in matches if id != envelope.sender]
        if isinstance(envelope.message, GroupChatMessage) and topic.type == self._outputs[topic.source].topic:
            # The manager only passes this message on to the output, so it must not wait for the turn to end.
            for recipient in recipients:
                manager: Any = self._team_agents[recipient].agent
                await manager.handle_group_chat_message(envelope.message, envelope.context(token))
        else:
            # A replay from a step sends messages again that the outbox already has, so each run has its own keys.
            envelope.key = derived_id(envelope.key, str(self._run.number))
            handling.sent.append(TeamMessage(envelope, token, recipients))

    async def _dropped(self, envelope: MessageEnvelope, reason: str) -> None:
        await self._outer._dropped(envelope, reason)
