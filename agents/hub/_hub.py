"""A hub. Its row decides who the members are. Subscriptions only carry broadcasts, and follow each change."""

import asyncio
import hashlib
import sys
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, Self
from uuid import uuid4

from postbus import Bus, Conflict, InvalidInput, PostbusError
from postbus._engine.hosting import (
    Statements,
    acting_tenant,
    checks,
    has_run_before,
    place_in_handler,
    refuse_erased_handler,
    version_with,
)
from postbus.agents.chat._log import decoded
from postbus.agents.chat._message import ChatMessage, as_message, for_others, with_thinking_apart
from postbus.agents.chat._names import Member, checked_name, name_of, require_known
from postbus.agents.chat._protocol import CatchUp, Turn, conversation_of, hub_topic
from postbus.agents.hub._calls import Calls, Session

sql = Statements(__file__)

_REMEDY = "Check the name, or list it in Bus(agents=[...]) here or in a worker."


class Hub:
    """Inside `async with`, whatever a member replies, to whomever, the other members observe.

        async with Hub(bus, "standup", [Alice, Bob], announcement="What did you do yesterday?") as hub:
            await hub.ask(Alice)
            await hub.ask(Bob)  # has observed Alice

    Leaving removes the hub. A crash does not: a program that enters it again and makes the same calls gets the
    stored replies, and goes on from the first new call. If the same code makes another call, that raises, and the hub
    stays as it is.

    key      the members' instances, and so their histories; by default the task's id, else a new one for each block
    task_id  the task of its messages. Within one, or within a handler, a hub's calls stay stored after it is left.
    tenant   whose hub, messages and histories these are; by default the running handler's, else the task's
    """

    def __init__(
        self,
        bus: Bus,
        name: str,
        members: Iterable[Member] = (),
        *,
        announcement: ChatMessage | str | None = None,
        auto_broadcast: bool = True,
        key: str | None = None,
        task_id: str | None = None,
        tenant: str | None = None,
    ) -> None:
        if isinstance(members, str) or not isinstance(members, Iterable):
            raise InvalidInput(f"members is {members!r}; pass a list, as in [Alice, Bob].")
        self.name = checked_name("A hub's name", name)
        self.task_id = None if task_id is None else bus.task(task_id).id
        self._key = self._given_key = self.task_id if key is None else _checked_key(key)
        self._given_tenant = checks.tenant(tenant) or None
        self._tenant: str | None = None  # known once it is entered, and empty for none
        self._bus = bus
        self._first_members = [name_of(member) for member in members]
        self._announcement = None if announcement is None else as_message("announcement", announcement)
        self._auto_broadcast = bool(auto_broadcast)
        self._changing = asyncio.Lock()
        self._version = version_with(bus, sys._getframe(1).f_globals.get("__name__", ""))
        self._calls: Calls | None = None
        self._own_calls: tuple[list[str] | None, str] = None, ""  # and their prefix, if the key may be another block's

    @property
    def key(self) -> str:
        if self._key is None:
            raise PostbusError(f"The hub {self.name!r} gets its key as it is entered. Enter it first, or pass key=.")
        return self._key

    @property
    def _identity(self) -> tuple[str, str, str]:
        return self._tenant or "", self.key, self.name

    @property
    def _topic(self) -> str:
        return hub_topic(*self._identity)

    @property
    def _address(self) -> dict[str, Any]:
        return {"key": self.key, "task_id": self.task_id, "tenant": self._tenant or None}

    async def __aenter__(self) -> Self:
        if self._calls is not None:
            raise PostbusError(f"The hub {self.name!r} is already entered. Make another Hub for a second one.")
        await require_known(self._bus, self._first_members, _REMEDY)
        await refuse_erased_handler(self._bus)
        self._tenant = tenant = await self._find_tenant()
        session, last_call = await self._open(tenant)
        self._key, calls = session.key, Calls(self._bus, tenant, session, self._version, last_call)
        await calls.load()
        self._calls, self._own_calls = calls, (None if last_call is None else calls.made, calls.prefix)
        try:
            if self._first_members:
                await self._change(f"add({', '.join(self._first_members)})", add=self._first_members)
            if self._announcement is not None:
                await self.broadcast(self._announcement)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        calls, self._calls = self._calls, None
        if calls:
            calls.close()
        # Ctrl-C, cancellation and a stray call stop the program as a crash does, and it may be started again.
        if calls and calls.stop:
            if error is None:
                raise calls.stop
        elif error is None or isinstance(error, Exception):
            async with self._changing:
                await self._subscribe_only([])
                await self._bus.execute(sql.close_hub, *self._identity)

    async def ask(
        self, member: Member, message: ChatMessage | str | None = None, *, timeout: float | timedelta | None = None
    ) -> ChatMessage:
        """Gives a participant a turn, and returns its reply. Only that one gets `message`."""
        name = name_of(member)
        said = None if message is None else as_message("message", message)
        request = said or Turn()
        making = self._call(f"ask({name})", said, "ask", name, request)
        await require_known(self._bus, [name], _REMEDY)
        async with making as call:
            await self._row()
            reply: ChatMessage = await self._bus.ask(
                request, to=name, id=call, timeout=timeout, returns=ChatMessage, **self._address
            )
            return reply

    async def broadcast(self, message: ChatMessage | str) -> None:
        """Has every member but its speaker observe it, without its thinking and notes."""
        said = for_others(with_thinking_apart(as_message("message", message)))
        async with self._call("broadcast", said, "broadcast", said) as call:
            row = await self._row(call)
            if not row["members"]:
                # Noted as a change, or a program that starts again would send the broadcast to members who came later.
                await self._store_change(call, [], [], None)
            elif not row["was_changed"]:
                await self._bus.publish(said, topic=self._topic, id=call, **self._address)

    async def add(self, *members: Member) -> None:
        """The new members hear what is said from now on."""
        names = [name_of(member) for member in members]
        await require_known(self._bus, names, _REMEDY)
        await self._change(f"add({', '.join(names)})", add=names)

    async def delete(self, *members: Member) -> None:
        """These members neither hear nor are heard from now on, even in a turn that has begun."""
        names = [name_of(member) for member in members]
        await self._change(f"delete({', '.join(names)})", delete=names)

    async def set_auto_broadcast(self, enabled: bool) -> None:
        await self._change(f"set_auto_broadcast({bool(enabled)})", auto_broadcast=bool(enabled))

    async def members(self) -> list[str]:
        rows = await self._bus.fetch(sql.find_hub, await self._tenant_to_read(), self.key, self.name, "")
        return [member for row in rows for member in row["members"]]

    async def until_observed(self, *, timeout: float | timedelta | None = None) -> None:
        """Waits until each member has observed all that was said so far."""
        # One call for all, as a program that starts again may find other members.
        async with self._call("until_observed", None, "until_observed") as call:
            for name in (await self._row())["members"]:
                request = f"{call}:{name}"
                await self._bus.ask(CatchUp(), to=name, id=request, timeout=timeout, **self._address)

    async def transcript(self) -> list[ChatMessage]:
        """All that was said under this name and key. A broadcast joins it when its first member takes it."""
        conversation = conversation_of(self.key, self.name)
        rows = await self._bus.fetch(sql.transcript, conversation, *self._own_calls, await self._tenant_to_read())
        return [decoded(row["body"]) for row in rows]

    async def _find_tenant(self) -> str:
        tenant = acting_tenant(self._given_tenant)
        rows = await self._bus.fetch(sql.tenant_of_task, self.task_id) if self.task_id else []
        if rows and tenant not in ("", rows[0]["tenant"]):
            raise Conflict(
                f"The hub {self.name!r} is for the tenant {tenant!r}, and the task id {self.task_id!r} is in use with "
                "another tenant, or with none. Choose another id: ids are unique across tenants."
            )
        return str(rows[0]["tenant"]) if rows else tenant

    async def _tenant_to_read(self) -> str:
        return await self._find_tenant() if self._tenant is None else self._tenant

    async def _open(self, tenant: str) -> tuple[Session, str | None]:
        """The session of a task or a handler is always the same, so even a hub that was left is not paid twice."""
        key, name = self._given_key, self.name
        place = None if self.task_id else place_in_handler(f"hub {hub_topic(tenant, key or '', name)}")
        seed = tenant + repr((self.task_id or place, key, name)) if self.task_id or place else uuid4().hex
        session = hashlib.sha256(seed.encode()).hexdigest()[:24]
        if key is None and (not place or (not tenant and await self._is_open_from_old_version(place.message_id))):
            (row,) = await self._bus.execute(
                sql.open_hub_without_key, tenant, f"hub:{session}", name, session, self._auto_broadcast
            )
            return Session(row["session"], row["key"], name, None, None), row["last_call"]
        key = key or f"hub:{session}"
        (row,) = await self._bus.execute(sql.open_hub, tenant, key, name, self.task_id, session, self._auto_broadcast)
        if row["task_id"] != self.task_id:
            raise InvalidInput(
                f"The hub {name!r} with key {key!r} is still open with task_id={row['task_id']!r}. "
                "Enter it with that task_id to go on or to close it, or use another name or key."
            )
        if place and row["session"] == session:
            return Session(session, key, name, place.task_id, place.message_id), None
        return Session(row["session"], key, name, self.task_id, None), None

    async def _is_open_from_old_version(self, message_id: str) -> bool:
        return has_run_before() and bool(await self._bus.fetch(sql.is_open_from_old_version, self.name, message_id))

    async def _row(self, call: str = "") -> Any:
        """The row of a hub that must be open."""
        if rows := await self._bus.fetch(sql.find_hub, *self._identity, call):
            return rows[0]
        raise PostbusError(
            f"The hub {self.name!r} with key {self.key!r} was closed by another block or program that entered it. "
            "Give each its own name or key." + (" Or else its tenant was erased." if self._tenant else "")
        )

    async def _change(
        self, subject: str, *, add: Iterable[str] = (), delete: Iterable[str] = (), auto_broadcast: bool | None = None
    ) -> None:
        change = (list(add), list(delete), auto_broadcast)
        async with self._call(subject, None, "change", *change) as call:
            await self._store_change(call, *change)

    async def _store_change(self, call: str, *change: object) -> None:
        async with self._changing:
            await self._bus.execute(sql.change_hub, *self._identity, call, *change)
            await self._subscribe_only((await self._row())["members"])

    async def _subscribe_only(self, members: list[str]) -> None:
        subscribed = {row["agent"] for row in await self._bus.fetch(sql.subscribers, self._topic)}
        for agent in subscribed - set(members):
            await self._bus.unsubscribe(self._topic, to=agent, key=self.key)
        for agent in set(members) - subscribed:
            await self._bus.subscribe(self._topic, to=agent, key=self.key)

    def _call(self, subject: str, message: ChatMessage | None, *id_parts: object) -> AbstractAsyncContextManager[str]:
        if self._calls is None:
            raise PostbusError(f"The hub {self.name!r} is not entered. Use it inside `async with hub:`.")
        return self._calls.making(subject, message and (type(message).__name__, message), id_parts)


def _checked_key(key: object) -> str:
    if not isinstance(key, str) or not key or "\0" in key or any("\ud800" <= char <= "\udfff" for char in key):
        raise InvalidInput(f"key is {key!r}; pass text that is not empty, without U+0000 or a lone surrogate.")
    if len(key.encode()) > checks.MAX_ID_BYTES:
        raise InvalidInput(f"key has over {checks.MAX_ID_BYTES:,} bytes; pass a shorter one or a hash.")
    return key
