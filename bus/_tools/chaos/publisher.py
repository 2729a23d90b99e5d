"""Publishes the workload in every way there is, and writes down what it tried and what it was told."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from random import Random

import asyncpg

from postbus import Bus, DatabaseUnavailable, Message
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._db.statements import Statements
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.workload import Add, Job

sql = Statements(__file__)

Way = Callable[[str, Random], Awaitable[str]]  # publishes under a name, and returns what it was told

_MEAN_INTERVAL = 0.25
_KEYS = [f"k{n}" for n in range(40)]
_KEY_WEIGHTS = range(5, 45)


class Publisher:
    def __init__(self, bus: Bus, url: str, journal: Journal, seed: str, pause_file: Path) -> None:
        self._bus = bus
        self._caller_db = Database(Dsn.resolve(url), 1)  # for the transactions that a caller would have
        self._journal = journal
        self._seed = seed
        self._pause_file = pause_file  # exists while the workers are far behind
        self._names = (f"{seed}-{n}" for n in count())

    async def run(self, stopping: asyncio.Event) -> None:
        firsts = enumerate((self._job, self._batch, self._in_transaction))  # so that the shortest trial has these
        async with self._caller_db:
            await asyncio.gather(
                *(self._publish_until(way, Random(f"{self._seed}/{n}"), stopping) for n, way in firsts)
            )

    async def _publish_until(self, first: Way, chance: Random, stopping: asyncio.Event) -> None:
        ways = (self._one, self._batch, self._delayed, self._in_transaction, self._job)
        way = first
        while not stopping.is_set():
            if not self._pause_file.exists():
                name = next(self._names)
                try:
                    self._journal.write(await way(name, chance), publish=name)
                except DatabaseUnavailable:
                    self._journal.write("unknown", publish=name)
                (way,) = chance.choices(ways, weights=(55, 15, 5, 15, 10))
            await asyncio.sleep(chance.uniform(0, 2 * _MEAN_INTERVAL))

    async def _one(self, name: str, chance: Random) -> str:
        ((add, key),) = self._begin(name, _adds(name, chance, 1)).items()
        for _ in range(chance.choice((1, 1, 1, 2))):  # the same id twice is one message
            await self._bus.publish(add, key=key, id=name)
        return "committed"

    async def _batch(self, name: str, chance: Random) -> str:
        keys = self._begin(name, _adds(name, chance, chance.randint(2, 6)))
        await self._bus.publish_many(keys, key=keys.__getitem__)
        return "committed"

    async def _delayed(self, name: str, chance: Random) -> str:
        ((add, key),) = self._begin(name, _adds(name, chance, 1), is_delayed=True).items()
        await self._bus.publish(add, key=key, delay=chance.uniform(0.1, 2))
        return "committed"

    async def _in_transaction(self, name: str, chance: Random) -> str:
        keys = self._begin(name, _adds(name, chance, chance.randint(1, 3)), has_order=True)
        open_for, commits = chance.uniform(0, 0.2), chance.random() < 0.7
        try:
            async with self._caller_db.connection(deadline=60) as connection:
                await connection.execute("BEGIN")
                await connection.execute(sql.insert_order, name)
                for add, key in keys.items():
                    await self._bus.publish(add, key=key, session=connection)
                await asyncio.sleep(open_for)  # so that later publishes commit first
                await connection.execute("COMMIT" if commits else "ROLLBACK")
        except asyncpg.TransactionRollbackError:
            return "rolled back"
        return "committed" if commits else "rolled back"

    async def _job(self, name: str, chance: Random) -> str:
        # A nap of over a second suspends its handler, and a shorter one stays in memory.
        nap = chance.choice((0.1, 0.5, 1.5))
        job = Job(label=name, parts=chance.randint(2, 4), nap=nap, pause=_pause(chance), fails=_fails(chance))
        self._begin(name, {job: name})
        await self._bus.start(job, task_id=name)
        return "committed"

    def _begin(
        self, name: str, keys: dict[Message, str], *, is_delayed: bool = False, has_order: bool = False
    ) -> dict[Message, str]:
        messages = [{"key": key, "payload": message.model_dump()} for message, key in keys.items()]
        self._journal.write("began", publish=name, messages=messages, is_delayed=is_delayed, has_order=has_order)
        return keys


def _adds(name: str, chance: Random, number: int) -> dict[Message, str]:
    """Messages with their keys. The keys are few, so that one transaction often has several for one mailbox."""
    keys = chance.choices(_KEYS, _KEY_WEIGHTS, k=2)
    return {
        Add(
            label=f"{name}.{n}", pause=_pause(chance), fails=_fails(chance), is_rejected=chance.random() < 0.02
        ): chance.choice(keys)
        for n in range(number)
    }


def _pause(chance: Random) -> float:
    return round(chance.uniform(0, chance.choice((0, 0.05, 0.05, 0.1, 0.4))), 3)


def _fails(chance: Random) -> int:
    return chance.choices((0, 1, 2), weights=(88, 9, 3))[0]
