"""A hub's stored calls: which one a call of a program that starts again means, and whether that program has strayed."""

import asyncio
import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, NoReturn
from uuid import uuid4

from postbus import Bus
from postbus._engine.hosting import Diverged, Statements, TrustedId, are_apart, call_site, closest, fingerprint

sql = Statements(__file__)

_PATIENCE = 5.0  # how long another task may take to come to a stored call
_SHORT_PATIENCE = 0.5  # if other code stored it
_QUIET_TURNS = 8  # of the event loop, in which the program acts on one outcome before it gets the next

# By session: the call that this task, or the one that made it, began last. Then earlier ones that new code has passed.
_places: ContextVar[dict["Calls", tuple[str | None, ...]]] = ContextVar("postbus_hub_places")


class Session(NamedTuple):
    id: str
    key: str
    name: str
    # Calls that have a task, or the message of a handler, are kept for as long as that is.
    task_id: str | None
    message_id: str | None


@dataclass(eq=False)
class _Call:
    """The fields up to `timed_out` are columns of postbus._chat_hub_calls."""

    id: str
    subject: str
    digest: str | None
    version: str | None  # None if version 0.1.0 made it
    follows: str | None
    site: str | None = None
    is_beside: bool = False
    seen: int | None = None
    timed_out: bool = False
    number: int = 0
    is_reached: bool = False
    has_ended: bool = False

    def __str__(self) -> str:
        return f"call {self.number}, {self.subject}"


class Calls:
    def __init__(self, bus: Bus, tenant: str, session: Session, version: str, last_call: str | None) -> None:
        """`last_call` is that of a hub with no key, in which a second block may be another user's."""
        self.stop: Diverged | None = None
        self.made: list[str] = []  # the ids of this block's calls
        self._bus = bus
        self._tenant = tenant
        self._session = session
        self._version = version
        self._last_call = last_call
        self._block_id = uuid4().hex
        self.prefix = f"postbus.hub:{session.id}:"
        self._task = asyncio.current_task()
        self._block = call_site()  # which entered the hub
        self._counts: Counter[str] = Counter()
        self._by_id: dict[str, _Call] = {}
        self._after: defaultdict[str | None, list[_Call]] = defaultdict(list)  # these two hold the unreached
        self._alike: defaultdict[tuple[str, str | None], list[_Call]] = defaultdict(list)
        self._lent: dict[object, _Call] = {}  # given by their place to a call with another message
        self._of_other_code: list[_Call] = []  # that the block's own task made
        self._coming: deque[_Call] = deque()  # in the order in which the program saw them end
        self._unsaved: list[_Call] = []
        self._moved = asyncio.Event()

    async def load(self) -> None:
        calls = [_Call(*row) for row in await self._bus.fetch(sql.stored_calls, self._session.id)]
        if self._last_call is not None:  # with no key, only the same calls show that it is the same conversation
            calls = [replace(call, version=self._version) for call in calls]
        old: list[_Call] = []
        for id, member in await self._bus.fetch(sql.old_calls, self._session.id, self.prefix):
            old.append(_Call(id, f"ask({member})" if member else "broadcast", None, None, old[-1].id if old else None))
        for number, call in enumerate([*old, *calls], 1):
            call.number, self._by_id[call.id] = number, call
            block, _, site = (call.site or "").partition(">")
            call.site = None if are_apart(block, self._block) else site  # another block's statements tell nothing
            if call.version != self._version and not call.is_beside:
                self._of_other_code.append(call)
            self._after[call.follows].append(call)
            self._alike[call.subject, call.digest].append(call)
        self._coming += sorted((call for call in calls if call.seen), key=lambda call: call.seen or 0)
        self._numbers = count((self._coming[-1].seen or 0) + 1 if self._coming else 1)

    def close(self) -> None:
        _places.set({calls: places for calls, places in _places.get({}).items() if calls is not self})

    @asynccontextmanager
    async def making(self, subject: str, message: object, id_parts: tuple[object, ...]) -> AsyncIterator[str]:
        """Surrounds a call, and gives its id. Raises Diverged, or the time-out that the last run went on from."""
        if self.stop:
            raise self.stop
        places = _places.get({}).get(self, (None,))
        digest, is_beside = fingerprint(message), asyncio.current_task() is not self._task
        new = _Call(self._next_id(id_parts), subject, digest, self._version, places[0], call_site(), is_beside)
        if call := await self._find(new, places):
            call.is_reached = True
            self._after[call.follows].remove(call)
            self._alike[call.subject, call.digest].remove(call)
            self._stir()
        else:
            while new.id in self._by_id:
                new.id = self._next_id(id_parts)
            self._by_id[new.id] = call = new
            await self._store(new)
        self.made.append(call.id)
        _places.set(_places.get({}) | {self: (call.id, *(place for place in places if self._after.get(place)))})
        try:
            if call.timed_out:
                raise TimeoutError(f"The hub's {call}, timed out in an earlier run, which went on without it.")
            yield TrustedId(call.id)  # new code may have changed the message
        except Exception as error:
            call.timed_out = isinstance(error, TimeoutError)
            await self._hand_over(call)
            raise
        await self._hand_over(call)

    def _next_id(self, parts: tuple[object, ...]) -> str:
        """As version 0.1.0 made them. It stored no calls, so only an id tells that it has made one."""
        digest = hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
        self._counts[digest] += 1
        return f"{self.prefix}{digest}:{self._counts[digest]}"

    async def _find(self, new: _Call, places: tuple[str | None, ...]) -> _Call | None:
        if (old := self._by_id.get(new.id)) and old.version is None and not old.is_reached:
            return old
        same = self._alike[new.subject, new.digest]
        if stored := next((call for call in same if call.follows in places), None):
            return stored

        def owed() -> list[_Call]:
            return [call for call in self._after[new.follows] if call.version == self._version]

        def may_be_edited(call: _Call) -> bool:
            return call.subject == new.subject and call.version != self._version and not are_apart(call.site, new.site)

        def in_its_place() -> list[_Call]:
            here = (call for place in places for call in self._after[place])
            return [call for call in here if may_be_edited(call)]

        rivals = [*same, *owed(), *in_its_place()]
        if new.is_beside or any(call.is_beside for call in rivals):  # other tasks may be on their way to those
            await self._until(lambda: not (same or owed() or in_its_place()), rivals)
        if (left := owed()) and not (same and new.is_beside):
            stored = next((call for call in left if call.subject == new.subject), left[0])
            other = "the same with another message" if stored.subject == new.subject else new.subject
            key = "" if self._last_call is None else f" with key={self._session.key!r} and"
            self._stop(
                f"The last run of the hub {self._session.name!r} made {stored}, and this run has {other} in its place. "
                "Keep whatever varies between runs, such as the time or a new id, out of the calls and their order. To "
                f"go on with the stored calls all the same, run it once{key} under another Bus(version=)."
            )
        if same:
            return same[0]
        if lent := self._lent.get((new.subject, new.digest)) or self._lent.get(new.id):
            self._stop(
                f"New code came to the place of {lent} of the hub {self._session.name!r} with another message, and was "
                "given its outcome. Now its own message has come too. Make the new call after the stored ones."
            )
        unreached = (call for call in (() if new.is_beside else self._of_other_code) if not call.is_reached)
        stored, is_sure = closest(new.site, next(iter(in_its_place()), None), filter(may_be_edited, unreached))
        if not is_sure:
            self._stop(
                f"New code has another message in the place of {stored} of the hub {self._session.name!r}, and has "
                "also added or removed such calls, so it may be another. Make one of those changes at a time."
            )
        if stored:
            self._lent[(stored.subject, stored.digest) if stored.version else stored.id] = stored
        return stored

    async def _store(self, call: _Call) -> None:
        """What the program has seen so far is stored with the first call that can depend on it."""
        seen = list(self._unsaved)
        outcomes = [each.id for each in seen], [each.seen for each in seen], [each.timed_out for each in seen]
        own = (
            call.id,
            call.subject,
            call.digest,
            call.version,
            call.follows,
            f"{self._block}>{call.site}",
            call.is_beside,
        )
        block = self._block_id, self._last_call
        if await self._bus.execute(sql.store_call, *self._session, *own, *outcomes, *block, self._tenant):
            self.stop = Diverged(
                f"Another block has gone on with the hub {self._session.name!r}. Give hubs that are open at once "
                "different names, or each a key=."
            )
            raise self.stop
        self._unsaved = [each for each in self._unsaved if each not in seen]

    async def _hand_over(self, call: _Call) -> None:
        """Outcomes reach the program in the order in which it first saw them, so a race has the same winner."""

        def is_next() -> bool:
            while self._coming and self._coming[0].has_ended:
                self._coming.popleft()
            return call.has_ended or not self._coming or self._coming[0] is call

        while not is_next():
            first = self._coming[0]
            if not await self._until(lambda first=first: first.has_ended, [first]):  # type: ignore[misc]
                for each in self._coming:  # it is not coming, and those that followed it may not be
                    each.has_ended = each.has_ended or each is first or not each.is_reached
        for _ in range(_QUIET_TURNS if call.is_beside and call.is_reached else 0):
            await asyncio.sleep(0)
        if call.seen is None:
            call.seen = next(self._numbers)
            self._unsaved.append(call)
        call.has_ended = True
        self._stir()

    async def _until(self, condition: Callable[[], bool], awaited: list[_Call]) -> bool:
        is_owed = any(call.version == self._version or call.is_reached for call in awaited)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE if is_owed else _SHORT_PATIENCE):
                while not condition():
                    await self._moved.wait()
        if self.stop:
            raise self.stop
        return condition()

    def _stir(self) -> None:
        self._moved.set()
        self._moved = asyncio.Event()

    def _stop(self, text: str) -> NoReturn:
        is_kept = self._session.task_id or self._session.message_id
        anew = "give the hub another name" if is_kept else "enter the hub with no members, and leave it"
        self.stop = Diverged(f"{text} To begin anew, {anew}.")
        raise self.stop
