"""An adapter's side of the bus: a worker whose agents come and go, and what is stored and read outside handlers."""

import asyncio
import contextvars
import json
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from postbus._db.database import DEADLINE, LONG_DEADLINE, Database
from postbus._db.listener import ANSWERS
from postbus._db.watcher import Watcher
from postbus._engine.background import Background
from postbus._engine.connections import Connections, register
from postbus._engine.context import Context
from postbus._engine.hosting.run import HostedRun, sql
from postbus._engine.run import Run
from postbus._engine.service import Service
from postbus._engine.tenants import refuse_erased_handler
from postbus._model import addressing
from postbus._model.agent import AgentOptions, HandlerOptions
from postbus._model.declaration import Declaration
from postbus._model.errors import AskFailed, PostbusError
from postbus._model.interventions import Chain
from postbus._model.policies import Retry
from postbus._model.routing import Handler, Routing
from postbus._model.rows import Claimed, MessageRow, Registration

T = TypeVar("T")

_DRAIN = 8.0


class HostedBus(Protocol):
    """A `Bus`, which lies above this layer."""

    @property
    def blocking(self) -> Any: ...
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
    tenant: str  # the task's, and empty for none


class Holder(NamedTuple):
    run_number: int
    beats: int  # grows while the run's worker lives


def opening_message(
    task_id: str,
    type_name: str,
    payload: str,
    topic: str,
    *,
    ends_when_idle: bool = False,
    key: str | None = None,
    to: str | None = None,
    tenant: str | None = None,
) -> MessageRow:
    """A task's first message. A task that `ends_when_idle` completes, or ends as proposed, where another stalls."""
    row = addressing.addressed((type_name, payload), task_id=task_id, topic=topic, to=to, key=key, tenant=tenant)
    row = row._replace(message_id=addressing.start_id(task_id))
    return row._replace(settings='{"idle_outcome": "completed"}') if ends_when_idle else row


class Handled(NamedTuple):
    reply: Any  # plain JSON values
    state: str | None  # None only for an agent with no state


# Takes the run, the message's payload as plain JSON values, and the stored state.
Handle = Callable[[HostedRun, Any, str | None], Awaitable[Handled]]


class _AnyType(Routing):
    """One handler for every type. It is neither retried nor timed, as frameworks do not expect either."""

    def __init__(self, name: str) -> None:
        self.types = {}
        self.has_predicates = False
        self._handler = Handler(name, lambda: None, True, HandlerOptions((), Retry(attempts=1), None), {})

    def handler_for(self, type_name: str, topic: str) -> Handler:
        return self._handler


class _HostedAgent(Declaration):
    def __init__(self, name: str, handle: Handle, has_state: bool, new_run: Callable[[Context], HostedRun]) -> None:
        self.name = name
        self.has_state = has_state
        self.is_limited = False
        self.chain = Chain()
        self.options = AgentOptions(name, max_depth=None)
        self.routing = _AnyType(name)
        self._handle = handle
        self._new_run = new_run

    def registration(self) -> Registration:
        return Registration(self.name, "key" if self.has_state else None, ["*"], [])

    async def receive(self, claim: Claimed, payload: str, *, was_handled: bool = False) -> tuple[Any, None]:
        return json.loads(payload), None

    async def invoke(
        self,
        handler: Handler,
        message: Any,
        stored_state: str | None,
        context: Context,
        before_close: Callable[[], Awaitable[None]] | None = None,
    ) -> Handled:
        run = self._new_run(context)
        try:
            handled = await self._handle(run, message, stored_state)
        finally:
            if before_close:
                await before_close()
        await run.finish()
        return handled


class _Serving(NamedTuple):
    service: Service
    task: asyncio.Task[None]


class Host:
    """Opens its bus on first use, for frameworks whose programs have no `async with`."""

    def __init__(self, bus: HostedBus, wanted: Callable[[], dict[str, list[str]]]) -> None:
        """`wanted` gives the message types to claim, by agent; "*" is every type. Call `update` when they change."""
        self._bus = bus
        self._is_open = False
        self._has_blocked = False
        self._opening = asyncio.Lock()
        self._wanted = wanted
        self._declared: dict[str, Declaration] = {}
        self._changing = asyncio.Lock()
        self._background = Background()
        self._serving: _Serving | None = None
        self._new_run: Callable[[Context], HostedRun]  # set with each start of the worker

    async def open(self) -> None:
        async with self._opening:
            if not self._is_open:
                await self._bus.__aenter__()
                self._is_open = True

    async def close(self) -> None:
        try:
            if self._background.tasks:
                await asyncio.wait(self._background.tasks, timeout=_DRAIN)
            await self.stop_if_unwanted()
        finally:
            if self._has_blocked:
                await asyncio.to_thread(self._bus.blocking.close)
            if self._is_open:
                self._is_open = False
                await self._bus.__aexit__()

    # The worker.

    async def declare(self, name: str, handle: Handle, *, has_state: bool) -> None:
        """Stores an agent that takes every type. Its messages are claimed only while it is wanted."""
        if name not in self._declared:
            agent = _HostedAgent(name, handle, has_state, lambda context: self._new_run(context))
            await register(await self._db(), [agent.registration()])
            self._declared.setdefault(name, agent)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """For calls that cannot wait. Whatever makes them fail also fails the next call that can."""

        async def quietly() -> None:
            with suppress(PostbusError):
                await work

        self._background.spawn(quietly())

    async def update(self) -> None:
        """Claims what is wanted, and nothing else. Running handlers go on."""
        async with self._changing:
            if (handles := self._wanted()) or self._serving:
                self._serving = self._serving or await self._start()
                await self.watching(self._serving.service.worker.offer(handles))

    async def ensure(self) -> None:
        """Raises what kept a spawned `update` from starting the worker."""
        if self._serving is None:
            await self.update()

    async def watching(self, work: Awaitable[T]) -> T:
        """Awaits the work, unless the worker fails first: then nobody might ever do what the work waits for."""
        task, serving = asyncio.ensure_future(work), self._serving and self._serving.task
        try:
            if serving:
                await asyncio.wait([task, serving], return_when=asyncio.FIRST_COMPLETED)
                if not task.done() and not serving.cancelled():
                    serving.result()
            return await task
        finally:
            task.cancel()

    async def until_idle(self, prefixes: list[str]) -> None:
        """Waits until no worker has anything to do for the agents whose names begin so."""
        await self.update()
        if serving := self._serving:
            db = await self._db()
            while await db.value(sql.has_work, prefixes) or await serving.service.sweeper.finish_chores():
                await self.watching(asyncio.sleep(0.03))

    async def has_mail(self, agents: list[str], tenant: str, key: str) -> bool:
        """Whether one of those agents has a message of that tenant and key that is due or being handled."""
        return bool(await self.watching((await self._db()).value(sql.has_mail, agents, tenant, key)))

    def count_unclaimed(self, prefixes: list[str]) -> int:
        """The messages that wait for the agents whose names begin so. It blocks, and has a connection of its own."""

        async def count(bus: Any) -> int:
            return int(await (await bus._ready()).db.value(sql.count_unclaimed, prefixes))

        self._has_blocked = True
        return int(self._bus.blocking._call(count))

    async def hand_back(
        self, is_meant: Callable[[str, str | None], bool], *, drain: bool, at_rest: bool = False
    ) -> None:
        """Ends the runs whose agent and task id are meant, for another worker or a later start.

        With `drain` those runs get some time to finish or, `at_rest`, to finish just their running steps.
        """

        def runs() -> list[Run]:
            running = self._serving.service.worker.runs if self._serving else ()
            others = (run for run in running if run.task is not asyncio.current_task())
            return [run for run in others if is_meant(run.claim.agent, run.claim.task_id)]

        if drain and runs():
            for run in runs() if at_rest else ():
                run.journal.yield_at_rest()
            await asyncio.wait([run.task for run in runs() if run.task], timeout=_DRAIN)
        for run in runs():
            run.interrupt("release")

    async def stop_if_unwanted(self) -> None:
        async with self._changing:
            if (serving := self._serving) and not self._wanted():
                self._serving = None
                serving.service.stop()
                await serving.task

    async def _start(self) -> _Serving:
        connections = await self._connections()
        service = self._bus._new_service(connections, self._declared, [])
        signals = Watcher(connections.db, sql.signals)
        self._new_run = lambda context: HostedRun(context, service.worker, signals)

        def hear(channel: str, _: str | None) -> None:
            if channel == ANSWERS:
                signals.nudge()

        async def serve() -> None:
            connections.listener.add(hear)
            try:
                # Were only the worker to stop at SIGTERM, the program around it would wait for ever.
                await service.run(None, takes_sigterm=False)
            finally:
                connections.listener.remove(hear)
                await signals.close()

        return _Serving(service, asyncio.create_task(serve(), context=contextvars.Context()))

    # Messages, states and tasks.

    async def publish(self, *rows: MessageRow) -> None:
        await self.open()
        await self._bus._store(list(rows), [], None)

    async def answer(self, request_id: str) -> str:
        """Waits for the reply. Raises AskFailed."""
        answer = await (await self._connections()).answer_to_stored(request_id)
        if answer["result"] is None:
            raise AskFailed(answer["error"])
        return str(answer["result"])

    async def signal(self, task_id: str, tenant: str, name: str, value: str, *, id: str) -> None:
        """Sends nothing to another tenant's task. Raises PostbusError once the bus is closed, and does not open it."""
        await (await self._bus._ready()).db.fetch(sql.send_signal, task_id, name, value, id, tenant)

    async def agents(self, prefix: str) -> list[str]:
        """The names that begin so, of all the agents that any process has declared."""
        return list(await (await self._db()).value(sql.agent_names, prefix))

    async def keys(self, agent: str, tenant: str) -> list[str]:
        """The keys under which the agent has a state for that tenant, which is empty for none."""
        return list(await (await self._db()).value(sql.state_keys, agent, tenant))

    async def state(self, agent: str, tenant: str, key: str) -> str | None:
        return await self._text(sql.state, agent, tenant, key)

    async def replace_state(self, agent: str, tenant: str, key: str, state: str) -> None:
        """A handler of that mailbox that is in mid-run runs again."""
        db = await self._db()
        await refuse_erased_handler(self._bus)
        await db.transact(lambda connection: connection.execute(sql.replace_state, agent, tenant, key, state))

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
