"""What all kinds of team share."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any, TypedDict, Unpack

from postbus import Budget, Bus, Chunk, DeclarationError, InvalidInput, NotFound, Task
from postbus._engine.hosting import Statements, acting_tenant, checks, refuse_erased_handler
from postbus.agents.chat._message import ChatMessage, as_message
from postbus.agents.chat._names import Member, checked_name, class_of, name_of, require_known
from postbus.agents.chat._protocol import NO_KEY, conversation_of
from postbus.agents.teams import _saving
from postbus.agents.teams._agent import Rules, Stop, agent_of
from postbus.agents.teams._stop import StopCondition, TextMention, positive
from postbus.agents.teams._watching import Question, TeamResult, Watcher
from postbus.agents.teams._worker import shared_worker

sql = Statements(__file__)


class _StartOptions(TypedDict, total=False):
    task_id: str | None
    key: str | None
    deadline: float | timedelta | datetime | None
    budget: Budget | None
    tenant: str | None


class Team(Rules):
    """A declaration, with no state of its own. List `team.agents` in a Bus.

    name          its agent's name, and its speaker's name in an outer team
    participants  classes, factories, other teams, or the names of participants that are declared elsewhere
    stop          when it has finished
    max_turns     stops a task whose condition never comes true; None lifts it
    """

    def __init__(
        self,
        name: str,
        participants: Iterable["Member | Team"],
        *,
        stop: StopCondition,
        description: str = "",
        max_turns: int | None = 1000,
    ) -> None:
        self.name = name
        self.description = description
        self._stop = stop
        self._max_turns = None if max_turns is None else positive("max_turns=", max_turns)
        self._descriptions, self._turns = {}, {}
        self._inner: dict[str, Team] = {}
        self._factories: list[Callable[[], Any]] = []
        try:
            self.topic = f"postbus.team:{checked_name('its name', name)}"
            self._add_participants(participants)
        except InvalidInput as error:
            raise DeclarationError(f"Team {name!r}: {error}") from None
        self._agent = agent_of(self)
        self._factories.append(self._agent)

    def _add_participants(self, participants: Iterable["Member | Team"]) -> None:
        if isinstance(participants, str) or not isinstance(participants, Iterable):
            raise InvalidInput(f"participants is {participants!r}; pass a list, as in [Writer, Critic].")
        for member in participants:
            name = member.name if isinstance(member, Team) else name_of(member)
            if name in self._descriptions or self.name in (member._names() if isinstance(member, Team) else [name]):
                name = name if name in self._descriptions else self.name
                raise InvalidInput(f"the name {name!r} is used twice. Rename one, as with Writer.named('second').")
            if isinstance(member, Team):
                self._descriptions[name], self._inner[name] = member.description, member
                self._factories += member._factories
            elif isinstance(member, str):
                self._descriptions[name] = ""
            else:
                self._descriptions[name] = class_of(member).description
                self._factories.append(member)
        if not self._descriptions:
            raise InvalidInput("it has no participants; pass at least one.")
        if not isinstance(self._stop, StopCondition):
            raise InvalidInput(f"stop is {self._stop!r}; pass a condition, such as MaxTurns(10) | TextMention('DONE').")
        speakers = {leaf._speaker for leaf in self._stop._leaves() if isinstance(leaf, TextMention) and leaf._speaker}
        if unknown := speakers - self._descriptions.keys():
            raise InvalidInput(f"stop names the speaker {min(unknown)!r}. Use: {', '.join(self._descriptions)}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def agents(self) -> list[Callable[[], Any]]:
        """For Bus(agents=): the team's own agent, and its participants but those given by name."""
        return list(dict.fromkeys(self._factories))

    async def start(self, bus: Bus, task: ChatMessage | str, **options: Unpack[_StartOptions]) -> Task:
        """Starts a task and returns at once. The same `task_id` twice is one task.

        `key` names the conversation, by default after the task. A later task with that key and tenant continues it.
        Inside a handler, `tenant` is inherited.
        """
        message = as_message("task", task)
        if fault := self._fault_in_opening(message):
            raise InvalidInput(fault)
        if isinstance(key := options.get("key") or options.get("task_id"), str):
            self._check_key(key)
        options["tenant"] = acting_tenant(options.get("tenant")) or None
        await require_known(bus, self._names(), "Check the name, and list team.agents in a Bus here or in a worker.")
        started = await bus.start(message, topic=self.topic, **options)
        await self._key_of(bus, started.id)
        return started

    async def run(
        self, bus: Bus, task: ChatMessage | str | None = None, *, host: bool = True, **options: Unpack[_StartOptions]
    ) -> TeamResult:
        """Starts a task, or takes up the one with that `task_id`, and returns its result. Raises TaskFailed.

        With `host`, this process works for the bus's agents meanwhile. Pass False where workers run anyway.
        """
        async with bus:
            watcher = await self._watcher(bus, task, options)
            async with shared_worker(bus, watcher.task.id, host) as wait:
                result: TeamResult = await wait(watcher.result())
                return result

    async def run_stream(
        self,
        bus: Bus,
        task: ChatMessage | str | None = None,
        *,
        host: bool = True,
        after: int = 0,
        **options: Unpack[_StartOptions],
    ) -> AsyncGenerator[ChatMessage | Chunk | Question | TeamResult]:
        """Like `run`. Yields the task's messages but the first `after`, live chunks, questions, and the result."""
        async with bus:
            watcher = await self._watcher(bus, task, options)
            async with (
                shared_worker(bus, watcher.task.id, host) as wait,
                aclosing(watcher.events(after)) as events,
            ):
                while (event := await wait(anext(events, None))) is not None:
                    yield event

    async def stop(self, bus: Bus, task_id: str) -> None:
        """Has the team finish, with a result, once the turn under way is over. See also Outside."""
        await bus.send(Stop(), to=self.name, key=await self._key_of(bus, task_id), task_id=task_id)

    async def save_state(self, bus: Bus, key: str, *, tenant: str | None = None) -> dict[str, Any]:
        """A conversation between tasks as plain JSON: its messages, and each participant's state and history."""
        return await _saving.save(bus, acting_tenant(tenant), list(self._instances(key)))

    async def load_state(self, bus: Bus, key: str, state: Mapping[str, Any], *, tenant: str | None = None) -> None:
        """Makes a new conversation from a saved one. Participants are matched by name."""
        self._check_key(key)
        await refuse_erased_handler(bus)
        await _saving.load(bus, acting_tenant(tenant), list(self._instances(key)), state)

    async def _watcher(self, bus: Bus, task: ChatMessage | str | None, options: _StartOptions) -> Watcher:
        if task is not None:
            task_id = (await self.start(bus, task, **options)).id
        elif not (task_id := options.get("task_id") or ""):
            raise InvalidInput("Pass a task to start, or the task_id= of one to take up.")
        key = await self._key_of(bus, task_id, options.get("tenant", ...))
        return Watcher(bus, bus.task(task_id), conversation_of(key, self.name))

    async def _key_of(self, bus: Bus, task_id: str, tenant: str | EllipsisType | None = ...) -> str:
        owner = (acting_tenant() or None) if tenant is ... else acting_tenant(tenant)
        rows = await bus.fetch(sql.conversation_key, bus.task(task_id).id, self.topic, self.name, owner)
        if not rows:
            raise NotFound(f"There is no task {task_id!r}. To start it, give the team its task too.")
        if rows[0]["key"] is None:
            raise InvalidInput(f"The task {task_id!r} exists, and is not one of the team {self.name}. Use another id.")
        return str(rows[0]["key"])

    def _instances(self, key: str, path: str = "") -> Iterator[_saving.Instance]:
        """The team's own instance for that key, then those of its participants and of theirs."""
        yield _saving.Instance(path, self.name, key, is_team=True)
        conversation = conversation_of(key, self.name)
        for name in self._descriptions:
            inner_path = f"{path}/{name}" if path else name
            if name in self._inner:
                yield from self._inner[name]._instances(conversation, inner_path)
            else:
                yield _saving.Instance(inner_path, name, conversation, is_team=False)

    def _names(self) -> set[str]:
        return {instance.agent for instance in self._instances("")}

    def _check_key(self, key: str) -> None:
        if key == NO_KEY:
            raise InvalidInput(f"The key {NO_KEY!r} is that of all that comes with none; pass another.")
        # The participants' key is the conversation's name, which the bus would refuse only in mid-task.
        if any(len(instance.key.encode(errors="replace")) > checks.MAX_ID_BYTES for instance in self._instances(key)):
            raise InvalidInput(
                f"The key or task id and the teams' names exceed {checks.MAX_ID_BYTES:,} bytes; pass a shorter one."
            )
