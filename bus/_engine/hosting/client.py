"""What an adapter stores and reads outside its handlers."""

import asyncio
from typing import Any, NamedTuple, Protocol

from postbus._db.database import DEADLINE, LONG_DEADLINE, Database
from postbus._db.statements import Statements
from postbus._engine.connections import Connections
from postbus._engine.service import Service
from postbus._model import addressing
from postbus._model.declaration import Declaration
from postbus._model.errors import AskFailed
from postbus._model.rows import MessageRow

sql = Statements(__file__)


class HostedBus(Protocol):
    """A `Bus`, which lies above this layer."""

    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *_: object) -> None: ...
    async def _ready(self) -> Connections: ...
    async def _store(self, rows: list[MessageRow], messages: list[Any], session: None) -> None: ...
    def _new_service(
        self, connections: Connections, declared: dict[str, Declaration], hosted: list[str]
    ) -> Service: ...


class FirstMessage(NamedTuple):
    """The texts are empty for a task that began with a plain publish."""

    topic: str
    key: str
    type: str
    payload: str
    recipient: str | None
    task_status: str


class Holder(NamedTuple):
    run_number: int
    beats: int  # grows while the run's worker lives


def opening_message(
    task_id: str, type_name: str, payload: str, topic: str, *, ends_when_idle: bool = False, **address: str | None
) -> MessageRow:
    """A task's first message. A task that `ends_when_idle` completes, or ends as proposed, where another stalls."""
    row = addressing.starting((type_name, payload), task_id=task_id, deadline=None, budget=None, topic=topic, **address)
    return row._replace(task_settings='{"idle_outcome": "completed"}') if ends_when_idle else row


class Client:
    """Opens its bus on first use, for frameworks whose programs have no `async with`."""

    def __init__(self, bus: HostedBus) -> None:
        self.is_open = False
        self._bus = bus
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        async with self._opening:
            if not self.is_open:
                await self._bus.__aenter__()
                self.is_open = True

    async def close(self) -> None:
        if self.is_open:
            self.is_open = False
            await self._bus.__aexit__()

    async def publish(self, *rows: MessageRow) -> None:
        await self.open()
        await self._bus._store(list(rows), [], None)

    async def answer(self, request_id: str) -> str:
        """Waits for the reply. Raises AskFailed."""
        answer = await (await self._connections()).answer(request_id)
        if answer["result"] is None:
            raise AskFailed(answer["error"])
        return str(answer["result"])

    async def signal(self, task_id: str, name: str, value: str, *, id: str) -> None:
        await (await self._db()).fetch(sql.send_signal, task_id, name, value, id)

    async def agents(self, prefix: str) -> list[str]:
        """The names that begin so, of all the agents that any process has declared."""
        return list(await (await self._db()).value(sql.agent_names, prefix))

    async def keys(self, agent: str) -> list[str]:
        """The keys under which the agent has a state."""
        return list(await (await self._db()).value(sql.state_keys, agent))

    async def state(self, agent: str, key: str) -> str | None:
        return await self._text(sql.state, agent, key)

    async def replace_state(self, agent: str, key: str, state: str) -> None:
        """A handler of that mailbox that is in mid-run runs again."""
        await (await self._db()).transact(lambda connection: connection.execute(sql.replace_state, agent, key, state))

    async def first_message(self, task_id: str) -> FirstMessage | None:
        """Returns None if there is no such task."""
        rows = await (await self._db()).fetch(sql.first_message, task_id, deadline=LONG_DEADLINE)
        return FirstMessage(*rows[0]) if rows else None

    async def holder(self, task_id: str) -> Holder | None:
        """The run that is handling the task's first message."""
        rows = await (await self._db()).fetch(sql.first_message_holder, task_id)
        return Holder(*rows[0]) if rows else None

    async def step_result(self, task_id: str, name: str) -> str | None:
        """The result of a step that the handler of the task's first message stored."""
        return await self._text(sql.first_message_step, task_id, name, deadline=LONG_DEADLINE)

    async def dead_letter_error(self, task_id: str) -> str | None:
        """Why the task's first message is a dead letter, if it is one."""
        return await self._text(sql.first_message_error, task_id)

    async def _connections(self) -> Connections:
        await self.open()
        return await self._bus._ready()

    async def _db(self) -> Database:
        return (await self._connections()).db

    async def _text(self, statement: str, *args: str, deadline: float = DEADLINE) -> str | None:
        text: str | None = await (await self._db()).value(statement, *args, deadline=deadline)
        return text
