"""The bus for code with no event loop: scripts, Flask and Django views, plain `def` handlers."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import EllipsisType
from typing import Any, TypeVar
from weakref import WeakSet

from postbus._client import Client
from postbus._db import callers
from postbus._engine import tenants, tracing
from postbus._engine.publish import in_transaction, require_no_conflict
from postbus._model import addressing, origins
from postbus._model.addressing import M, Recipient, encoded
from postbus._model.checks import Duration
from postbus._model.interventions import Chain
from postbus._model.message import Message
from postbus._model.policies import Budget
from postbus._model.rows import MessageRow
from postbus._operations import answers
from postbus._task import Task, encoded_signal
from postbus.events import Chunk, Event
from postbus.recovery import Erased, Explanation, Replay

T = TypeVar("T")


class BlockingBus:
    """`bus.blocking`. Each method takes the arguments of its namesake on Bus, and is safe from any thread.

    `session` is a SQLAlchemy Session or Connection, or a psycopg or Django connection. Without one,
    calls run on a background thread that opens its connections on first use.
    """

    def __init__(self, make_bus: Callable[[], Client], chain: Chain) -> None:
        self._chain = chain
        self._make_bus = make_bus
        self._lock = threading.Lock()
        self._open: tuple[asyncio.AbstractEventLoop, Client] | None = None
        _all.add(self)

    def migrate(self) -> None:
        self._call(lambda bus: bus.migrate())

    def publish(self, message: Message, *, session: Any = None, **address: Any) -> str:
        row = origins.for_id(address.get("id"), addressing.addressed(encoded(message), **address), message)
        return self._publish([row], [message], session, address.get("id") is None)[0]

    def publish_many(
        self,
        messages: Iterable[M],
        *,
        key: str | Callable[[M], str] | None = None,
        session: Any = None,
        **address: Any,
    ) -> list[str]:
        messages = addressing.listed(messages)
        return self._publish(addressing.many(messages, key=key, **address), messages, session, True)

    def send(self, message: Message, *, to: Recipient, session: Any = None, **address: Any) -> str:
        return self.publish(message, to=to, session=session, **address)

    def ask(self, message: Message, *, to: Recipient, **options: Any) -> Any:
        return self._call(lambda bus: bus.ask(message, to=to, **options))

    def start(
        self, message: Message, *, task_id: str | None = None, session: Any = None, **options: Any
    ) -> "BlockingTask":
        task = self.task(addressing.new_id() if task_id is None else task_id)
        row = addressing.starting(encoded(message), task_id=task.id, **options)
        self._publish([origins.for_id(task_id, row, message)], [message], session)
        return task

    def task(self, task_id: str, *, tenant: str | EllipsisType = ...) -> "BlockingTask":
        return BlockingTask(task_id, self, tenants.reached_tenant(tenant))

    def answer(self, wait_id: str, value: Any, *, by: str | None = None, tenant: str | EllipsisType = ...) -> None:
        self._call(lambda bus: bus.answer(wait_id, value, by=by, tenant=tenant))

    def set_price(self, model: str, *, input: Decimal | float, output: Decimal | float) -> None:
        self._call(lambda bus: bus.set_price(model, input=input, output=output))

    def fetch(self, sql: str, *args: Any) -> list[Any]:
        return self._call(lambda bus: bus.fetch(sql, *args))

    def execute(self, sql: str, *args: Any) -> list[Any]:
        return self._call(lambda bus: bus.execute(sql, *args))

    def erase(self, *, tenant: str, dry_run: bool = False) -> Erased:
        return self._call(lambda bus: bus.erase(tenant=tenant, dry_run=dry_run))

    def close(self) -> None:
        """Closes its connections. A later call opens new ones."""
        with self._lock:
            opened, self._open = self._open, None
        if opened:
            loop, bus = opened
            asyncio.run_coroutine_threadsafe(bus.__aexit__(), loop).result()
            loop.call_soon_threadsafe(loop.stop)

    def _publish(
        self, rows: list[MessageRow], messages: Sequence[Message], session: Any, has_new_ids: bool = False
    ) -> list[str]:
        if session is None:
            self._call(lambda bus: bus._store(rows, messages, None, has_new_ids))
        else:
            if tenants.acting_tenant():
                rows = tenants.inheriting(rows)
                self._call(tenants.refuse_erased_handler)
            if self._chain.sees_outgoing:  # not through _call, which connects
                with ThreadPoolExecutor(1) as thread:
                    rows = thread.submit(asyncio.run, self._chain.all_outgoing(rows, messages)).result()
            with tracing.sending(rows) as traced:
                require_no_conflict(callers.run_blocking_in(session, *in_transaction(traced)))
        return [row.message_id for row in rows]

    def _call(self, work: Callable[[Client], Awaitable[T]]) -> T:
        loop, bus = self._opened()

        async def call() -> T:
            return await work(bus)

        future = asyncio.run_coroutine_threadsafe(call(), loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _iterate(self, source: Callable[[Client], AsyncIterator[T]]) -> Iterator[T]:
        """The source must hold nothing between its items, as it is left to the garbage collector."""
        items = source(self._opened()[1])
        while (item := self._call(lambda _: anext(items, None))) is not None:
            yield item

    def _opened(self) -> tuple[asyncio.AbstractEventLoop, Client]:
        with self._lock:
            if self._open is None:
                loop, bus = asyncio.new_event_loop(), self._make_bus()
                threading.Thread(target=_serve, args=[loop], name="postbus blocking", daemon=True).start()
                try:
                    asyncio.run_coroutine_threadsafe(bus.__aenter__(), loop).result()
                except BaseException:
                    loop.call_soon_threadsafe(loop.stop)
                    raise
                self._open = loop, bus
            return self._open


_all: WeakSet[BlockingBus] = WeakSet()
_inherited: list[object] = []


def _start_afresh() -> None:
    """Threads do not survive a fork. The parent's connections are kept, because collecting them would close them."""
    for blocking in _all:
        _inherited.append(blocking._open)
        blocking._open, blocking._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()


class BlockingTask:
    """Each method takes the arguments of its namesake on Task."""

    def __init__(self, id: str, bus: BlockingBus, tenant: str | None = None) -> None:
        self.id = id
        self._bus = bus
        self._tenant = tenant

    def __repr__(self) -> str:
        return f"BlockingTask({self.id!r})"

    def status(self) -> str:
        return self._bus._call(lambda bus: self._on(bus).status())

    def result(self, timeout: Duration | None = None, *, returns: Any = None) -> Any:
        return self._bus._call(lambda bus: self._on(bus).result(timeout, returns=returns))

    def stream(self) -> Iterator[Chunk]:
        return self._bus._iterate(lambda bus: self._on(bus).stream())

    def events(self, *, after: int | None = None, follow: bool = False) -> Iterator[Event]:
        return self._bus._iterate(lambda bus: self._on(bus).events(after=after, follow=follow))

    def signal(self, name: str, value: Any = None, *, id: str | None = None, session: Any = None) -> None:
        if session is None:
            self._bus._call(lambda bus: self._on(bus).signal(name, value, id=id))
        else:
            signal = encoded_signal(self.id, name, value, id, self._tenant)
            signal.require_sent(callers.run_blocking_in(session, answers.sql.send_signal, *signal))

    def cancel(self, *, if_status: str | None = None) -> bool:
        return self._bus._call(lambda bus: self._on(bus).cancel(if_status=if_status))

    def pause(self) -> bool:
        return self._bus._call(lambda bus: self._on(bus).pause())

    def resume(self) -> bool:
        return self._bus._call(lambda bus: self._on(bus).resume())

    def set_budget(self, budget: Budget) -> bool:
        return self._bus._call(lambda bus: self._on(bus).set_budget(budget))

    def replay(self, **options: Any) -> Replay:
        return self._bus._call(lambda bus: self._on(bus).replay(**options))

    def fork(self, **options: Any) -> "BlockingTask":
        return BlockingTask(self._bus._call(lambda bus: self._on(bus).fork(**options)).id, self._bus, self._tenant)

    def explain(self) -> Explanation:
        return self._bus._call(lambda bus: self._on(bus).explain())

    def _on(self, bus: Client) -> Task:
        return bus.task(self.id, tenant=self._tenant or ...)
