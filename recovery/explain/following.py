"""Follows the outbox, and misses no message whose transaction commits late.

Positions are drawn before the commit, so a missing one may yet appear. Whoever drew it holds a lock on the table
until it ends. A gap is so read again until all who held that lock when the gap was found are gone.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Iterator
from dataclasses import astuple, dataclass, replace

import asyncpg

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import PostbusError

sql = Statements(__file__)

LOOK_BACK = 100_000  # positions searched at the start, for past messages and for gaps
_POLL = 0.2
_PAGE = 5000
_ROWS_A_FETCH = 50
_END = 2**63 - 1


@dataclass(frozen=True)
class Filter:
    """Every part that is set must hold. A topic may be a prefix that ends in *."""

    task_id: str | None = None
    types: list[str] | None = None
    topic: str | None = None
    key: str | None = None
    sender: str | None = None
    tenant: str | None = None


@dataclass(frozen=True)
class _Gap:
    first: int
    last: int
    writers: frozenset[str] | None = None  # who may yet fill it; None until that is asked

    def without(self, positions: list[int]) -> Iterator["_Gap"]:
        first = self.first
        for position in positions[bisect_left(positions, first) : bisect_right(positions, self.last)]:
            if position > first:
                yield replace(self, first=first, last=position - 1)
            first = position + 1
        if first <= self.last:
            yield replace(self, first=first)


class Follower:
    """Yields rows of the outbox, with their payloads cut to `payload_length` characters if that is given."""

    def __init__(self, db: Database, wanted: Filter, payload_length: int | None = None) -> None:
        self._db = db
        self._wanted = wanted
        self._payload_length = payload_length
        self._gaps: list[_Gap] = []  # the last gap is all that lies ahead

    async def past(self, count: int) -> AsyncIterator[asyncpg.Record]:
        """The last `count` messages. Call this first: `new` goes on from its snapshot."""

        async def read(connection: Connection) -> list[asyncpg.Record]:
            ((head, is_standby),) = await connection.fetch(sql.last_position)
            if is_standby:
                raise PostbusError("This server is a standby, which cannot see open transactions. Use the primary.")
            since = max(head - LOOK_BACK, 0)
            self._gaps = [*(_Gap(*row) for row in await connection.fetch(sql.gaps_after, since)), _Gap(head + 1, _END)]
            if self._wanted.task_id is not None:
                return await connection.fetch(sql.last_messages_of_task, *astuple(self._wanted), count)
            if self._wanted.tenant is not None:
                return await connection.fetch(sql.last_messages_of_tenant, *astuple(self._wanted), count)
            return await connection.fetch(sql.last_messages, *astuple(self._wanted), since, count)

        async for row in self._rows([position for (position,) in reversed(await self._db.in_snapshot(read))]):
            yield row

    async def new(self) -> AsyncIterator[asyncpg.Record]:
        while True:
            found = await self._look()
            async for row in self._rows([position for position, matches in found if matches]):
                yield row
            if len(found) < _PAGE:
                await asyncio.sleep(_POLL)

    async def _look(self) -> list[asyncpg.Record]:
        *gaps, ahead = self._gaps
        if gaps:  # the writers are listed first, so that the read sees the commits of those who are gone
            now = frozenset(name for (name,) in await self._db.fetch(sql.outbox_writers))
            gaps = [replace(g, writers=now if g.writers is None else now & (g.writers | {"prepared"})) for g in gaps]
        gaps.append(ahead)
        firsts, lasts = [gap.first for gap in gaps], [gap.last for gap in gaps]
        found = await self._db.fetch(sql.messages_in_gaps, *astuple(self._wanted), firsts, lasts, _PAGE, deadline=60)
        positions = [position for position, _ in found]
        self._gaps = [
            part for gap in gaps if gap.writers != frozenset() or len(found) == _PAGE for part in gap.without(positions)
        ]
        return found

    async def _rows(self, positions: list[int]) -> AsyncIterator[asyncpg.Record]:
        for start in range(0, len(positions), _ROWS_A_FETCH):
            some = positions[start : start + _ROWS_A_FETCH]
            for row in await self._db.fetch(sql.messages_at, some, self._payload_length, deadline=LONG_DEADLINE):
                yield row
