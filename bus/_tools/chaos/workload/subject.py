"""What a module of the workload provides, and what it is given to send its work with."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from postbus import Agent, Budget, Bus, Message, Task
from postbus._db.database import Database
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.network import Proxy
from postbus._tools.chaos.workload.gates import Gate

T = TypeVar("T")


@dataclass
class Outcome:
    told: str = "committed"


class Client:
    """Publishes, and writes down what it tried and what it was told. Each message needs a `label` of its own."""

    def __init__(self, bus: Bus, db: Database, journal: Journal, seed: str) -> None:
        self.bus = bus
        self.db = db  # for the transactions that a caller would have
        self.journal = journal
        self._names = (f"{seed}-{n}" for n in count())

    def new_name(self) -> str:
        return next(self._names)

    @contextmanager
    def publishing(
        self, name: str, keys: Mapping[Any, str], *, is_delayed: bool = False, has_order: bool = False
    ) -> Iterator[Outcome]:
        """Surrounds one call or transaction. `keys` has its messages. If it raises, the publish is in doubt."""
        messages = [{"key": key, "payload": message.model_dump()} for message, key in keys.items()]
        self.journal.write("began", publish=name, messages=messages, is_delayed=is_delayed, has_order=has_order)
        yield (outcome := Outcome())
        self.journal.write(outcome.told, publish=name)

    async def publish(self, name: str, keys: Mapping[Any, str]) -> None:
        with self.publishing(name, keys):
            await self.bus.publish_many(keys, key=keys.__getitem__)

    async def start(
        self,
        name: str,
        message: Message,
        *,
        to: type[Agent] | None = None,
        deadline: float | None = None,
        budget: Budget | None = None,
    ) -> Task:
        with self.publishing(name, {message: name}):
            return await self.bus.start(message, to=to, task_id=name, deadline=deadline, budget=budget)


@dataclass(frozen=True)
class Drill:
    """What a drill works with. No random fault is in force, and the publishers have stopped."""

    client: Client
    folder: Path
    workers: int
    proxy_of: Callable[[int], Proxy]  # the worker with that pid

    def gate(self) -> Gate:
        return Gate(self.folder / f"gate-{self.client.new_name()}")

    async def at_once(self, *parts: Callable[["Drill"], Awaitable[None]]) -> None:
        """Unlike a TaskGroup, it raises a part's bare error, and lets the others finish first."""
        for outcome in await asyncio.gather(*(part(self) for part in parts), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def until(self, look: Callable[[], T]) -> T:
        while not (found := look()):
            await asyncio.sleep(0.02)
        return found

    async def until_true(self, query: str, *arguments: object) -> None:
        while not await self.client.db.value(query, *arguments):
            await asyncio.sleep(0.05)


Way = Callable[[Client, Random], Awaitable[None]]


@dataclass(frozen=True)
class Subject:
    agents: Callable[[Journal], list[Any]]  # as `Bus` takes them
    drill: Callable[[Drill], Awaitable[None]]  # brings about, once, what the random work may miss
    ways: Mapping[Way, int] = field(default_factory=dict)  # what publishers do under faults, each with its weight
