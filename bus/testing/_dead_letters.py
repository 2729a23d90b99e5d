"""Makes a test fail on dead letters that it did not expect."""

import asyncpg
import pytest

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus.testing._databases import run_apart

_ALL = """
SELECT message_id, agent, key, failed_at, type, attempts, coalesce(traceback, error) AS error
FROM postbus.dead_letters ORDER BY failed_at
"""
_SHOWN = 5


class DeadLetters:
    """Reports each dead letter once. One that is replayed and dies again is a new one."""

    def __init__(self, dsn: str) -> None:
        self._dsn = Dsn.resolve(dsn)
        self._known: set[tuple[object, ...]] = set()

    async def expect(self, db: Database, count: int) -> None:
        __tracebackhide__ = True
        if len(letters := await self.take_new(db)) != count:
            raise AssertionError(_report(letters, count))

    def expect_no_more(self) -> None:
        async def look() -> list[asyncpg.Record]:
            async with Database(self._dsn, 1) as db:
                return await self.take_new(db)

        if letters := run_apart(look()):
            pytest.fail(_report(letters, 0), pytrace=False)

    async def take_new(self, db: Database, message_id: str | None = None) -> list[asyncpg.Record]:
        rows = await db.fetch(_ALL)
        letters = [row for row in rows if row[:4] not in self._known and message_id in (None, row["message_id"])]
        self._known.update(row[:4] for row in letters)
        return letters


def _report(letters: list[asyncpg.Record], expected: int) -> str:
    found = len(letters)
    parts = [f"Expected {expected} new dead letter{'s' * (expected != 1)}, and found {found}."]
    if letters:
        parts[0] += f" If that is meant, pass dead_letters={found} to run_until_idle or skip."
    parts += [
        f"{row['agent']} gave up on {row['type']} at attempt {row['attempts']}:\n{row['error'].rstrip()}"
        for row in letters[:_SHOWN]
    ]
    if found > _SHOWN:
        parts.append(f"... and {found - _SHOWN} more.")
    return "\n\n".join(parts)
