"""What all kinds of team share."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, TypedDict, Unpack

from postbus import Budget, Bus, Chunk, Context, DeclarationError, InvalidInput, NotFound, Task
from postbus.agents.chat._message import ChatMessage, as_message
from postbus.agents.chat._names import Member, checked_name, class_of, name_of, require_known
from postbus.agents.chat._protocol import Turn, conversation_of
from postbus.agents.teams import _saving, _stop
from postbus.agents.teams._conductor import Stop, conductor_of
from postbus.agents.teams._hosting import hosting
from postbus.agents.teams._progress import Progress, Run
from postbus.agents.teams._stop import StopCondition
from postbus.agents.teams._watching import Question, TeamResult, Watcher

_MAX_KEY_BYTES = 1000
_KEY = """
SELECT (SELECT key FROM postbus.messages WHERE task_id = $1 AND (topic = $2 OR recipient = $3 AND sender = $3) LIMIT 1)
FROM postbus.tasks WHERE task_id = $1
"""


class _StartOptions(TypedDict, total=False):
    task_id: str | None
    key: str | None
    deadline: float | timedelta | datetime | None
    budget: Budget | None


class Team(ABC):
    """A declaration, with no state of its own. List `team.agents` in a Bus.

    name          its agent's name, and its speaker's name in an outer team
    participants  classes, factories, other teams, or the names of participants that are declared elsewhere
    stop          when it has finished
    max_turns     stops a run whose condition never comes true; None lifts it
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
        self._max_turns = None if max_turns is None else _stop.positive("max_turns=", max_turns)
        self._descriptions: dict[str, str] = {}  # of the participants, in their order
        self._inner: dict[str, Team] = {}
        self._turns: dict[str, type[Turn]] = {}  # for participants that a file declares
        self._factories: list[Callable[[], Any]] = []
        try:
            self.topic = f"postbus.team:{checked_name('its name', name)}"
            self._seat(participants)
        except InvalidInput as error:
            raise DeclarationError(f"Team {name!r}: {error}") from None
        self._factories.append(conductor_of(self))

    def _seat(self, participants: Iterable["Member | Team"]) -> None:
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
        if strangers := _stop.speakers_named(self._stop) - self._descriptions.keys():
            raise InvalidInput(f"stop names the speaker {min(strangers)!r}. Use: {', '.join(self._descriptions)}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def agents(self) -> list[Callable[[], Any]]:
        """For Bus(agents=): the team's own agent, and its participants but those given by name."""
        return list(dict.fromkeys(self._factories))

    async def start(self, bus: Bus, task: ChatMessage | str, **options: Unpack[_StartOptions]) -> Task:
        """Starts a task and returns at once. The same `task_id` twice is one task.

        `key` names the conversation, by default after the task. A later task with that key continues it.
        """
        message = as_message("task", task)
        if fault := self._fault_in_opening(message):
            raise InvalidInput(fault)
        if isinstance(key := options.get("key") or options.get("task_id"), str):
            self._check_room_in(key)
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
            async with hosting(bus, watcher.task.id, host) as unless_stopped:
                result: TeamResult = await unless_stopped(watcher.result())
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
            async with hosting(bus, watcher.task.id, host) as unless_stopped, aclosing(watcher.events(after)) as events:
                while (event := await unless_stopped(anext(events, None))) is not None:
                    yield event

    async def stop(self, bus: Bus, task_id: str) -> None:
        """Has the team finish, with a result, once the turn under way is over. See also Outside."""
        await bus.send(Stop(), to=self.name, key=await self._key_of(bus, task_id), task_id=task_id)

    async def save_state(self, bus: Bus, key: str) -> dict[str, Any]:
        """A conversation between runs as plain JSON: its messages, and each participant's state and history."""
        return await _saving.save(self, bus, key)

    async def load_state(self, bus: Bus, key: str, state: Mapping[str, Any]) -> None:
        """Makes a new conversation from a saved one. Participants are matched by name."""
        self._check_room_in(key)
        await _saving.load(self, bus, key, state)

    async def _watcher(self, bus: Bus, task: ChatMessage | str | None, options: _StartOptions) -> Watcher:
        if task is not None:
            task_id = (await self.start(bus, task, **options)).id
        elif not (task_id := options.get("task_id") or ""):
            raise InvalidInput("Pass a task to start, or the task_id= of one to take up.")
        return Watcher(bus, bus.task(task_id), conversation_of(await self._key_of(bus, task_id), self.name))

    async def _key_of(self, bus: Bus, task_id: str) -> str:
        rows = await bus.fetch(_KEY, bus.task(task_id).id, self.topic, self.name)
        if not rows:
            raise NotFound(f"There is no task {task_id!r}. To start it, give the team its task too.")
        if rows[0][0] is None:
            raise InvalidInput(f"The task {task_id!r} exists, and is not one of the team {self.name}. Use another id.")
        return str(rows[0][0])

    def _names(self) -> set[str]:
        return {self.name, *self._descriptions}.union(*(inner._names() for inner in self._inner.values()))

    def _check_room_in(self, key: str) -> None:
        """The participants' key is the conversation's name, which the bus would refuse only in mid-run."""
        conversation = conversation_of(key, self.name)
        if len(conversation.encode(errors="replace")) > _MAX_KEY_BYTES:
            raise InvalidInput(
                f"The key or task id and the teams' names exceed {_MAX_KEY_BYTES:,} bytes; pass a shorter one."
            )
        for inner in self._inner.values():
            inner._check_room_in(conversation)

    def _reason_to_stop(self, progress: Progress, run: Run) -> str | None:
        if reason := _stop.reason_to_stop(self._stop, run):
            return reason
        if self._max_turns is not None and run.turns >= self._max_turns:
            return f"max_turns={self._max_turns} was reached before the stop condition"
        return None

    def _fault_in_opening(self, message: ChatMessage) -> str | None:
        return None

    @abstractmethod
    async def _next_speaker(self, progress: Progress, run: Run, ctx: Context) -> str: ...
