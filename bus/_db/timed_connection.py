"""A connection with a deadline on each call."""

import asyncio
from contextvars import Context
from math import inf
from time import monotonic

from postbus._db.dsn import Connection


class TimedConnection:
    """Ends a connection that stays silent. One timer serves many calls, and looks which is due when it fires."""

    __slots__ = ("_due", "_fires_at", "_timer", "connection", "is_new", "is_overdue")

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.is_new = True
        self.is_overdue = False
        self._due: float | None = None
        self._fires_at = inf
        self._timer: asyncio.TimerHandle | None = None

    def lend(self, seconds: float) -> None:
        self._due = due = monotonic() + seconds - 1
        if due < self._fires_at:
            self._set_timer(due)

    def take_back(self) -> None:
        self._due = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.connection.is_closed():
            self.connection.terminate()

    def _set_timer(self, at: float, was_late: float | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        self._fires_at = at
        self._timer = asyncio.get_running_loop().call_later(
            at - monotonic(), self._on_timer, was_late, context=Context()
        )

    def _on_timer(self, was_late: float | None) -> None:
        due, now, self._fires_at = self._due, monotonic(), inf
        if due is None:
            return
        if due == was_late:
            self.is_overdue = True
            self.connection.terminate()
        elif due > now:
            self._set_timer(due)
        else:  # in two parts: after the event loop was blocked, the answer is there but not yet read
            self._set_timer(now + 1, due)
