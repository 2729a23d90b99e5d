"""One connection that hears notifications, which only save time: polling alone is correct."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import asyncpg

from postbus._db.database import DEADLINE
from postbus._db.dsn import Dsn
from postbus._db.statements import Statements
from postbus._model.errors import PostbusError

log = logging.getLogger("postbus")
sql = Statements(__file__)

MAIL = "postbus"  # see Mail
ANSWERS = "postbus_answers"  # a request was answered, or a signal sent

_POOLED_POLL = 0.1

# Gets the channel and the payload, which is None after a reconnect: anything may have been missed.
Hearer = Callable[[str, str | None], None]


class Mail(NamedTuple):
    """The payload of postbus._notify."""

    transaction_id: int
    deliveries: int
    agent: str

    @classmethod
    def read(cls, payload: str | None) -> "Mail | None":
        """None for any other payload, which tells everyone to look."""
        try:
            transaction_id, deliveries, agent = (payload or "").split(" ", 2)
            return cls(int(transaction_id), int(deliveries), agent)
        except ValueError:
            return None


class Listener:
    """Connects when it gets its first hearer."""

    def __init__(self, dsn: Dsn) -> None:
        self._dsn = dsn
        self._hearers: set[Hearer] = set()
        self._task: asyncio.Task[None] | None = None

    def add(self, hearer: Hearer) -> None:
        self._hearers.add(hearer)
        if self._task is None:
            work = self._keep_prompting() if self._dsn.pooled else self._keep_listening()
            self._task = asyncio.create_task(work, name="postbus listener")

    def remove(self, hearer: Hearer) -> None:
        self._hearers.discard(hearer)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _tell(self, channel: str, payload: str | None) -> None:
        for hearer in self._hearers:
            hearer(channel, payload)

    async def _keep_prompting(self) -> None:
        """A transaction pooler passes no notifications on. Those who wait for answers poll often enough anyway."""
        while True:
            await asyncio.sleep(_POOLED_POLL)
            self._tell(MAIL, None)

    async def _keep_listening(self) -> None:
        while True:
            try:
                await self._listen()
            except (
                PostbusError,
                OSError,
                asyncpg.PostgresError,
                asyncpg.InterfaceError,
                asyncpg.InternalClientError,
            ) as error:
                log.debug("Polling until notifications are back: %s", error)
                await asyncio.sleep(1)

    async def _listen(self) -> None:
        connection = await self._dsn.connect()
        lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        try:
            for channel in (MAIL, ANSWERS):
                async with asyncio.timeout(DEADLINE):
                    await connection.add_listener(channel, lambda _, __, on, text: self._tell(on, str(text)))
                self._tell(channel, None)
            while not lost.is_set():
                await connection.execute(sql.ping, timeout=DEADLINE)
                with suppress(TimeoutError):
                    async with asyncio.timeout(DEADLINE):
                        await lost.wait()
        finally:
            connection.terminate()
