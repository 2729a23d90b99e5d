"""Hands outcomes to the branches of one scope: one at a time, in order, with the event loop settled in between.

Live outcomes and stored ones pass alike, so a race has the same winner in every run. A scope with one task has no gate.
"""

import asyncio
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import count

from postbus._engine.retrace.entries import Entry, Place

_QUIET_TURNS = 4  # of the event loop, in which no branch began, ended or came to the gate
# How long a branch may take to come to a stored entry whose turn it is, and how long while one is seen to be at work.
PATIENCE = 5.0
_LONGEST_PATIENCE = 60.0
_SHORT_PATIENCE = 0.5  # for an entry that this code need not come to at all
_LAST = datetime.max.replace(tzinfo=UTC)


class Ticket:
    """A place in the order. It holds up the later ones until it is used or torn up."""

    __slots__ = ("is_stored", "is_void", "number", "waiter")

    def __init__(self, number: int, is_stored: bool) -> None:
        self.number = number
        self.is_stored = is_stored
        self.is_void = False
        self.waiter: asyncio.Future[None] | None = None

    def __lt__(self, other: "Ticket") -> bool:
        return self.number < other.number


class Gate:
    def __init__(
        self, stored: list[Entry], version: str, numbers: Iterator[int], is_at_work: Callable[[], bool]
    ) -> None:
        """`stored` are the scope's entries from earlier runs. `is_at_work` tells of work outside steps."""
        self._loop = asyncio.get_running_loop()
        self._version = version
        self._numbers = numbers
        self._is_at_work = is_at_work
        self._coming = deque(sorted((e for e in stored if (e.seen or 0) > 0 and e.has_outcome), key=_number))
        self._following: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for entry in stored:
            self._following[entry.follows].append(entry)
        self._tickets: list[Ticket] = []
        self._due: list[tuple[datetime, int, str, asyncio.Future[Ticket]]] = []
        self._arrivals = count()
        self._taking: deque[Ticket] = deque()  # of the waits that were last found due
        self._settling: list[asyncio.Future[None]] = []
        self._held: list[asyncio.Future[None]] = []
        self._turns_left = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_patient = True
        self.retraced_at = 0.0  # by the loop's clock, when a stored outcome was last handed over
        self.looking = 0  # waits whose first look at the database is under way

    @property
    def has_stored_outcomes(self) -> bool:
        return any(ticket.is_stored and not ticket.is_void for ticket in self._tickets)

    def ticket(self, stored: int | None = None) -> Ticket:
        """For the stored outcome of that number, or else for a new one."""
        ticket = Ticket(next(self._numbers) if stored is None else stored, stored is not None)
        heapq.heappush(self._tickets, ticket)
        return ticket

    def turn(self, ticket: Ticket) -> asyncio.Future[None]:
        """Resolves once all earlier tickets are torn up."""
        ticket.waiter = self._loop.create_future()
        self.wake()
        return ticket.waiter

    def tear_up(self, ticket: Ticket) -> None:
        ticket.is_void = True
        if ticket.is_stored:
            self.retraced_at = self._loop.time()
        self.stir()

    def ticket_when_due(self, kind: str, due_at: datetime | None) -> asyncio.Future[Ticket]:
        """For a wait that has an outcome to take. Tickets go by when the outcomes came."""
        future: asyncio.Future[Ticket] = self._loop.create_future()
        heapq.heappush(self._due, (due_at or _LAST, next(self._arrivals), kind, future))
        self.wake()
        return future

    def settled(self) -> asyncio.Future[None]:
        return self._join(self._settling)

    def caught_up(self) -> asyncio.Future[None]:
        """Resolves once the stored outcomes are handed over. Until then, a branch may yet lose its race."""
        return self._join(self._held)

    def let_go(self, place: Place) -> Entry | None:
        """A branch was cancelled there. In an earlier run it may have got further before that, by mere timing.

        Returns the first outcome that it got then.
        """
        if not self._is_patient:  # an outcome was handed over ahead of its turn
            return None
        places, lost = [place], None
        for after, way in places:
            for entry in self._following.get(after, ()):
                if not entry.is_reached and entry.fork == way:
                    lost = lost or (entry if entry.has_outcome and entry.is_binding else None)
                    entry.is_forgone = True
                    places.append((entry.name, ""))
        return lost

    def stir(self) -> None:
        """The handler's code has run, and may have more to do."""
        self.wake()
        self._turns_left = _QUIET_TURNS

    def wake(self) -> None:
        if not self._turns_left:
            self._turns_left = _QUIET_TURNS
            self._loop.call_soon(self._tick)

    def _join(self, waiters: list[asyncio.Future[None]]) -> asyncio.Future[None]:
        waiters.append(self._loop.create_future())
        self.stir()
        return waiters[-1]

    def _tick(self) -> None:
        self._turns_left -= 1
        if self._turns_left:
            self._loop.call_soon(self._tick)
        else:
            self._open()

    def _open(self) -> None:
        if self._settling:
            return self._release(self._settling)
        while self._tickets and self._tickets[0].is_void:
            heapq.heappop(self._tickets)
        head = self._tickets[0] if self._tickets else None
        if not (head or self._held or self._due) or self._waits_for_straggler(head):
            return None
        if not (head and head.is_stored):
            if self._held:
                return self._release(self._held)
            self._number_the_due()
        if head and head.waiter and not head.waiter.done():
            head.waiter.set_result(None)
        return None

    def _release(self, waiters: list[asyncio.Future[None]]) -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        waiters.clear()
        self.stir()

    def _waits_for_straggler(self, head: Ticket | None) -> bool:
        while self._coming and (self._coming[0].is_reached or self._coming[0].is_forgone):
            self._coming.popleft()
            self._stop_timer()
        if not (self._coming and self._is_patient and (head is None or _number(self._coming[0]) < head.number)):
            return False
        if self._timer is None:
            is_owed = self._is_owed(self._coming[0])
            self._timer = self._loop.call_later(PATIENCE if is_owed else _SHORT_PATIENCE, self._give_up, is_owed)
        return True

    def _is_owed(self, entry: Entry) -> bool:
        is_due = entry.is_binding or (entry.is_an_expiry and not (entry.excused or entry.is_forgone))
        return is_due and entry.version == self._version

    def _give_up(self, was_owed: bool, rounds: int = 1) -> None:
        """The straggler may be behind a semaphore that a branch here holds, or be gone from the code."""
        if was_owed and rounds * PATIENCE < _LONGEST_PATIENCE and self._is_at_work():
            self._timer = self._loop.call_later(PATIENCE, self._give_up, was_owed, rounds + 1)
            return
        self._timer = None
        self._is_patient = not was_owed
        bound = min((t.number for t in self._tickets if not t.is_void), default=None)
        while self._coming and (bound is None or _number(self._coming[0]) < bound):
            if self._is_owed(self._coming[0]) and not was_owed:
                break
            self._coming.popleft()
        self.wake()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _number_the_due(self) -> None:
        """One kind at a time, and one signal at a time: an outcome may cancel the waits behind it, or begin others."""
        while self._taking and self._taking[0].is_void:
            self._taking.popleft()
        if self._taking or self.looking:
            return
        first = None
        while self._due and (first is None or self._due[0][2] == first != "signal"):
            _, _, kind, future = heapq.heappop(self._due)
            if not future.done():
                first = kind
                self._taking.append(self.ticket())
                future.set_result(self._taking[-1])


def _number(entry: Entry) -> int:
    return entry.seen or 0
