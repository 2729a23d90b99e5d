"""The half of a bus that needs no worker: connecting, publishing, starting tasks and reading."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from types import EllipsisType
from typing import Any, Self, TypeVar, overload

import asyncpg

from postbus._db import callers, schema, user_sql
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._engine import tenants, tracing
from postbus._engine.connections import Connections, register
from postbus._engine.publish import in_transaction, require_no_conflict
from postbus._engine.schedule import Schedule, by_name
from postbus._engine.ticker import Ticker
from postbus._model import addressing, checks, origins
from postbus._model.addressing import M, Recipient, encoded
from postbus._model.checks import Duration
from postbus._model.declaration import Declaration, Factory, declare
from postbus._model.errors import AskFailed, DeclarationError, InvalidInput, PostbusError, SchemaError
from postbus._model.interventions import Chain, Intervention
from postbus._model.message import Message
from postbus._model.policies import Budget
from postbus._model.replies import decode_reply, expected_reply
from postbus._model.rows import MessageRow
from postbus._operations import agents as subscriptions
from postbus._operations import answers, audit, prices
from postbus._task import Task, encoded_value
from postbus.recovery import Erased
from postbus.recovery.erase.erasure import erase
from postbus.recovery.rebuild import states as stored_states
from postbus.recovery.rebuild.backfill import backfill

T = TypeVar("T")


class Client:
    """Users know it as the base of Bus, which says what the arguments mean."""

    def __init__(
        self,
        dsn: str | None,
        agents: Iterable[Factory],
        schedules: Iterable[Schedule],
        interventions: Iterable[Intervention],
    ) -> None:
        if not isinstance(dsn, str | None) or not isinstance(agents, Iterable):
            raise DeclarationError("Bus takes a URL and a list of agents: Bus(dsn, agents=[Writer]).")
        self._dsn = dsn
        self._factories = list(agents)
        self._chain = Chain(interventions)
        self._declared = declare(self._factories, self._chain)
        self._schedules = by_name(schedules)
        self._connections: Connections | None = None
        self._entered = 0
        self._registered = False

    async def __aenter__(self) -> Self:
        if self._connections is None:
            self._declared = declare(self._factories, self._chain)  # message subclasses may have been defined since
            self._connections = Connections(Dsn.resolve(self._dsn))
        self._entered += 1
        try:
            # `await bus.migrate()` may be the next line. Any other call reports the missing schema.
            with suppress(SchemaError):
                await self._ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._entered -= 1
        if not self._entered and self._connections:
            connections, self._connections, self._registered = self._connections, None, False
            await connections.close()

    async def migrate(self) -> None:
        """Creates or upgrades the schema. Any number of processes may call it at once."""
        await schema.migrate(Dsn.resolve(self._dsn))
        if self._connections:
            await self._ready()

    async def publish(
        self,
        message: Message,
        *,
        topic: str | None = None,
        key: str | None = None,
        task_id: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        session: Any = None,
    ) -> str:
        """Returns the message's id once it is committed. The same `id` twice is one message.

        Raises Conflict if that id has other content. Fields that were left to their defaults do not count.

        `tenant` says whose it is. A message for a task takes the task's, and one from a handler the handler's.

        With `session` (a SQLAlchemy session or connection, or an asyncpg connection) the message joins
        that transaction instead, and exists only if the caller commits.
        """
        row = addressing.addressed(
            encoded(message),
            topic=topic,
            key=key,
            task_id=task_id,
            id=id,
            delay=delay,
            priority=priority,
            tenant=tenant,
        )
        await self._store([origins.for_id(id, row, message)], [message], session, id is None)
        return row.message_id

    async def publish_many(
        self,
        messages: Iterable[M],
        *,
        topic: str | None = None,
        key: str | Callable[[M], str] | None = None,
        task_id: str | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        session: Any = None,
    ) -> list[str]:
        """Publishes all or none, in order. `key` may be a function of the message."""
        messages = addressing.listed(messages)
        rows = addressing.many(messages, topic=topic, key=key, task_id=task_id, priority=priority, tenant=tenant)
        await self._store(rows, messages, session, True)
        return [row.message_id for row in rows]

    async def send(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = None,
        task_id: str | None = None,
        id: str | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        session: Any = None,
    ) -> str:
        """Like `publish`, to one agent whatever its subscriptions. Unrouted until that agent first starts."""
        row = addressing.addressed(
            encoded(message), to=to, key=key, task_id=task_id, id=id, delay=delay, priority=priority, tenant=tenant
        )
        await self._store([origins.for_id(id, row, message)], [message], session)
        return row.message_id

    @overload
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = ...,
        timeout: Duration | None = ...,
        returns: type[T],
        task_id: str | None = ...,
        id: str | None = ...,
        priority: int | None = ...,
        tenant: str | None = ...,
    ) -> T: ...
    @overload
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = ...,
        timeout: Duration | None = ...,
        returns: Any = ...,
        task_id: str | None = ...,
        id: str | None = ...,
        priority: int | None = ...,
        tenant: str | None = ...,
    ) -> Any: ...
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        task_id: str | None = None,
        id: str | None = None,
        priority: int | None = None,
        tenant: str | None = None,
    ) -> Any:
        """Like `send`, and returns what the handler returned. Asking again with the same `id` gets that
        same reply. Raises AskFailed, or TimeoutError, after which the request is still handled.
        """
        seconds = checks.optional_seconds("timeout", timeout)
        row = addressing.addressed(
            encoded(message), to=to, key=key, task_id=task_id, id=id, priority=priority, tenant=tenant
        )
        await self._store([origins.for_id(id, row, message)._replace(wants_reply=True)], [message], None)
        try:
            answer = await asyncio.wait_for((await self._ready()).answer_from_outside(row.message_id), seconds)
        except TimeoutError:
            raise TimeoutError(
                f"{row.recipient} did not answer message {row.message_id!r} in {seconds:g} s. "
                "Check that a worker hosts it: SELECT * FROM postbus.workers."
            ) from None
        if answer["result"] is None:
            raise AskFailed(answer["error"] or f"The id {id!r} belongs to a message that was no request.")
        expected = expected_reply(row, message, to, self._declared)
        return decode_reply(answer["result"], answer["result_type"], returns, expected)

    async def start(
        self,
        message: Message,
        *,
        to: Recipient | None = None,
        topic: str | None = None,
        key: str | None = None,
        task_id: str | None = None,
        deadline: Duration | datetime | None = None,
        budget: Budget | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        session: Any = None,
    ) -> Task:
        """Publishes the first message of a task. The same `task_id` twice is one task, or raises Conflict.

        With `to`, it goes to that agent alone, and the task completes with what the handler returns.
        """
        task = self.task(addressing.new_id() if task_id is None else task_id)
        row = addressing.starting(
            encoded(message),
            to=to,
            topic=topic,
            key=key,
            task_id=task.id,
            deadline=deadline,
            budget=budget,
            priority=priority,
            tenant=tenant,
        )
        await self._store([origins.for_id(task_id, row, message)], [message], session)
        return task

    def task(self, task_id: str, *, tenant: str | EllipsisType = ...) -> Task:
        """With `tenant`, or in a tenant's handler, a task of another tenant or of none is missing. None is an error."""
        return Task(task_id, self._ready, self._declared, tenants.reached_tenant(tenant))

    async def answer(
        self, wait_id: str, value: Any, *, by: str | None = None, tenant: str | EllipsisType = ...
    ) -> None:
        """Answers that one wait of the view `postbus.waits`. `by` goes on record in place of the system user.

        Raises InvalidInput if the value does not fit, and TooLate if the wait has an answer or has ended.
        With `tenant`, or in a tenant's handler, any other's wait is missing. None is an error.
        """
        with audit.acting_as(None if by is None else checks.text("by", by, checks.MAX_NAME_BYTES)):
            text = encoded_value("The answer", value)
            await answers.answer((await self._ready()).db, wait_id, text, tenants.reached_tenant(tenant))

    async def set_price(self, model: str, *, input: Decimal | float, output: Decimal | float) -> None:
        """States what a million of the model's tokens cost. Tasks that the lack of a price paused go on."""
        await prices.set_price((await self._ready()).db, model, input, output)

    async def fetch(self, sql: str, *args: Any) -> list[asyncpg.Record]:
        """Runs one statement that only reads, with $1 parameters. JSON comes back as text."""
        return await user_sql.fetch((await self._ready()).queries, sql, args, may_write=False)

    async def execute(self, sql: str, *args: Any) -> list[asyncpg.Record]:
        """Like `fetch`, and may write. It takes effect once, even if the connection is lost on the way."""
        return await user_sql.fetch((await self._ready()).queries, sql, args, may_write=True)

    async def subscribe(self, topic: str, *, to: Recipient, key: str | None = None) -> None:
        """Stores a subscription to a topic, or a prefix ending in `*`, for every type that the agent handles.

        With `key`, messages go to that one instance whatever their own keys.
        """
        await subscriptions.subscribe((await self._ready()).db, *self._subscription(topic, to, key))

    async def unsubscribe(self, topic: str, *, to: Recipient, key: str | None = None) -> bool:
        """Removes a subscription, and says whether there was one. Deliveries already made still run.

        One that a handler declares comes back when that agent next starts.
        """
        return await subscriptions.unsubscribe_instance((await self._ready()).db, *self._subscription(topic, to, key))

    async def backfill(self, agent: Recipient, *, since: Duration | datetime | None = None) -> int:
        """Delivers the past messages that match the agent's subscriptions now, and returns how many.

        `since` is an age or an instant. What an instance has had, it does not get again.
        """
        return await backfill((await self._ready()).db, addressing.agent_name(agent), since)

    async def export_state(
        self, agent: Recipient, *, keys: Iterable[str] | None = None, tenant: str | EllipsisType | None = ...
    ) -> dict[str, Any]:
        """The committed state of each of the agent's instances, or of those in `keys`, as plain JSON, by key.

        Once the agent has states for tenants, `tenant` must say whose. None means those of no tenant.
        """
        only = None if keys is None else [checks.text("key", k) for k in ([keys] if isinstance(keys, str) else keys)]
        db, name = (await self._ready()).db, addressing.agent_name(agent)
        return await stored_states.export_state(db, name, await stored_states.meant_tenant(db, name, tenant), only)

    async def import_state(
        self, agent: Recipient, states: Mapping[str, Any], *, tenant: str | EllipsisType | None = ...
    ) -> None:
        """Replaces the state of those keys of one of this bus's agents. A handler in mid-run runs again."""
        db, declaration = (await self._ready()).db, self._declaration(agent)
        owner = await stored_states.meant_tenant(db, declaration.name, tenant)
        await tenants.refuse_erased_handler(self)
        await stored_states.import_states(db, [(declaration, owner, states)])

    async def erase(self, *, tenant: str, dry_run: bool = False) -> Erased:
        """Stops the tenant's work, with no clean-up or undo, and deletes all its data and tokens, for good.

        Meanwhile a publish for it raises Conflict. If it is interrupted, the tenant stays stopped until a later call
        has finished. Then the name is a new, empty tenant.
        """
        return await erase((await self._ready()).db, tenant, dry_run=dry_run)

    def _opened(self) -> Connections:
        connections = self._connections
        if connections is None:
            raise PostbusError("The bus is not open. Use it inside `async with bus:`, or use bus.blocking.")
        if connections.loop is not asyncio.get_running_loop():
            raise PostbusError("The bus was opened in another event loop. From a thread, use bus.blocking.")
        return connections

    async def _ready(self) -> Connections:
        connections = self._opened()
        if not self._registered:
            await schema.require(connections.db)
            if self._declared:
                await register(connections.db, [each.registration() for each in self._declared.values()])
            await self._ticker(connections.db).store()
            self._registered = True
        return connections

    async def _store(
        self, rows: list[MessageRow], messages: Sequence[Message], session: Any, has_new_ids: bool = False
    ) -> None:
        if tenants.acting_tenant():
            rows = tenants.inheriting(rows)
            await tenants.refuse_erased_handler(self)
        if self._chain.sees_outgoing:
            rows = await self._chain.all_outgoing(rows, messages)
        with tracing.sending(rows) as rows:
            if session is not None:
                require_no_conflict(await callers.run_in(session, *in_transaction(rows)))
            elif rows:
                await (await self._ready()).publisher.publish(rows, has_new_ids)

    def _ticker(self, db: Database) -> Ticker:
        return Ticker(db, self._schedules, self._declared)

    def _declaration(self, agent: Recipient) -> Declaration:
        name = addressing.agent_name(agent)
        if name not in self._declared:
            raise InvalidInput(f"This bus has no agent {name!r}. It has: {', '.join(self._declared) or 'none'}.")
        return self._declared[name]

    def _subscription(self, topic: str, to: Recipient, key: str | None) -> tuple[str, str, str | None]:
        name = addressing.agent_name(to)
        if key is not None:
            checks.text("key", key)
            if name in self._declared and not self._declared[name].has_state:
                raise InvalidInput(f"{name} has no state, and so no instances for key= to name. Leave it out.")
        return checks.topic_pattern(topic), name, key
