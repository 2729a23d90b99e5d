"""A Postbus worker whose agents come and go while it runs, as AutoGen's registrations do."""

import asyncio
import contextvars
import json
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar, cast

from postbus import Bus, Context, PostbusError, Retry
from postbus._engine.connections import Connections
from postbus._engine.registration import register
from postbus._engine.run import Run
from postbus._engine.service import Service
from postbus._model.agent import AgentOptions, HandlerOptions
from postbus._model.declaration import Declaration
from postbus._model.interventions import Chain
from postbus._model.routing import Handler, Routing
from postbus._model.rows import Claimed, MessageRow, Registration
from postbus.agents.autogen._delivery import Delivery

T = TypeVar("T")
# Takes the delivery, its payload and the stored state. Returns the reply and the new state.
Handle = Callable[[Delivery, Any, str | None], Awaitable[tuple[Any, str | None]]]

_DRAIN = 8.0
# What is parked waits for one of these. What no live worker can take would never end.
_HAS_WORK = """
SELECT EXISTS (
    SELECT FROM postbus._workers w, jsonb_each(w.handles) h (agent, types)
    WHERE h.agent ^@ ANY ($1::text[]) AND (
        SELECT true FROM postbus._deliveries d
        WHERE d.agent = h.agent AND h.types ?| ARRAY[d.type, '*'] AND d.state IN ('ready', 'running') LIMIT 1))
"""


class _AnyType(Routing):
    def __init__(self, name: str) -> None:
        self.types = {}
        self.has_predicates = False
        # As on AutoGen, a handler is neither retried nor timed.
        self._handler = Handler(name, lambda: None, True, HandlerOptions((), Retry(attempts=1), None), {})

    def handler_for(self, type_name: str, topic: str) -> Handler:
        return self._handler


class _Declared(Declaration):
    """An agent that takes every type, with its payload and state as plain JSON."""

    def __init__(self, name: str, handle: Handle, has_state: bool) -> None:
        self.name = name
        self.has_state = has_state
        self.is_limited = False
        self.chain = Chain()
        self.options = AgentOptions(name, max_depth=None)
        self.routing = _AnyType(name)
        self._handle = handle

    def registration(self) -> Registration:
        return Registration(self.name, "key" if self.has_state else None, ["*"], [])

    async def receive(self, claim: Claimed, payload: str) -> tuple[Any, None]:
        return json.loads(payload), None

    async def invoke(
        self,
        handler: Handler,
        message: Any,
        stored_state: str | None,
        context: Context,
        before_close: Callable[[], Awaitable[None]] | None = None,
    ) -> tuple[Any, str | None]:
        delivery = Delivery(context)
        try:
            result = await self._handle(delivery, message, stored_state)
        finally:
            if before_close:
                await before_close()
        await delivery.finish()
        return result


class Host:
    def __init__(self, dsn: str | None, concurrency: int, wanted: Callable[[], dict[str, list[str]]]) -> None:
        """`wanted` gives the message types to claim now, by agent."""
        self.bus = Bus(dsn, concurrency=concurrency, max_sessions=1, drain_timeout=0.1)
        self._wanted = wanted
        self._declared: dict[str, Declaration] = {}
        self._opening = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._service: Service | None = None
        self._serving: asyncio.Task[None] | None = None

    async def open(self) -> None:
        async with self._opening:
            if self.bus._connections is None:
                await self.bus.__aenter__()

    async def connections(self) -> Connections:
        await self.open()
        return await self.bus._ready()

    async def declare(self, name: str, handle: Handle, *, has_state: bool) -> None:
        if name not in self._declared:
            declared = _Declared(name, handle, has_state)
            await register((await self.connections()).db, [declared.registration()])
            self._declared.setdefault(name, declared)

    async def store(self, *rows: MessageRow) -> None:
        await self.connections()
        await self.bus._store(list(rows), [], None)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """For calls that cannot wait. Whatever makes them fail also fails the next call that can."""

        async def quietly() -> None:
            with suppress(PostbusError):
                await work

        self._tasks.add(task := asyncio.create_task(quietly(), context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)

    async def update(self) -> None:
        """Claims what is wanted now, and nothing else. Running handlers go on."""
        async with self._changing:
            handles = self._wanted()
            if self._service is None and not handles:
                return
            connections = await self.connections()
            if self._service is None:
                self._service = self.bus._new_service(connections, self._declared, [])
                # Were only the worker to stop at SIGTERM, the program around it would wait for ever.
                serving = self._service.run(None, takes_sigterm=False)
                self._serving = asyncio.create_task(serving, context=contextvars.Context())
            await self.watching(self._service.worker.offer(handles))

    async def ensure(self) -> None:
        """Raises what kept `start`, which cannot wait, from starting the worker."""
        if self._service is None:
            await self.update()

    async def watching(self, work: Awaitable[T]) -> T:
        """Awaits it, unless the worker fails first: then nobody might ever do what it waits for."""
        task, serving = asyncio.ensure_future(work), self._serving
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
        if (service := self._service) is None:
            return
        db = (await self.connections()).db
        while await db.value(_HAS_WORK, prefixes) or await service.sweeper.finish_chores():
            await self.watching(asyncio.sleep(0.03))

    def lending_slot(self, run: Run) -> AbstractContextManager[None]:
        """A handler that waits for another must leave room for it."""
        return self._service.worker.lending_slot() if self._service else nullcontext()

    async def hand_back(self, is_meant: Callable[[Claimed], bool], *, drain: bool, at_rest: bool = False) -> None:
        """Ends those runs, for another worker or a later start.

        With `drain` they get some time to finish or, `at_rest`, to finish just their running steps.
        """

        def runs() -> list[Run]:
            active = self._service.worker.runs if self._service else ()
            return [run for run in active if is_meant(run.claim) and run.task is not asyncio.current_task()]

        if drain and runs():
            for run in runs() if at_rest else ():
                run.journal.yield_at_rest()
            await asyncio.wait([run.task for run in runs() if run.task], timeout=_DRAIN)
        for run in runs():
            run.interrupt("release")

    async def rest(self) -> None:
        """Stops the worker, if nothing is wanted."""
        async with self._changing:
            if self._service and not self._wanted():
                service, serving = self._service, cast(asyncio.Task[None], self._serving)
                self._service = self._serving = None
                service.stop()
                await serving

    async def close(self) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_DRAIN)
            await self.rest()
        finally:
            if self.bus._connections:
                await self.bus.__aexit__()
