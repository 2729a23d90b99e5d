"""Reads the journals, and the database through its views."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from postbus._db.statements import Statements

sql = Statements(__file__)

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_CRASH_LIMIT = 5


@dataclass
class Publish:
    """One call or transaction of a publisher."""

    name: str
    began: int
    messages: list[dict[str, Any]]  # the key and the payload of each
    is_delayed: bool
    has_order: bool  # the transaction also wrote a row of chaos.orders
    outcome: str = "unknown"  # or "committed", or "rolled back"
    ended: float = float("inf")  # when its publisher knew of the commit


class Message(NamedTuple):
    id: str
    task_id: str | None
    key: str
    type: str
    caused_by: str | None
    payload: Any

    def __str__(self) -> str:
        return f"{self.type} {self.id}"


class Handled(NamedTuple):
    message_id: str
    agent: str
    key: str
    attempts: int
    worker: str
    reply: Any


class Failure(NamedTuple):
    message_id: str
    crashed: bool
    error: str


class Task(NamedTuple):
    id: str
    status: str
    result: Any


@dataclass
class Evidence:
    publishes: dict[str, Publish]
    step_values: dict[tuple[str, str], set[str]]  # every result that a handler was given, by message and step
    messages: dict[str, Message]
    inbox: list[Handled]  # within a mailbox, in the order of the commits
    pending: dict[str, str]  # the status, by message
    dead: dict[str, str]  # the error, by message
    failures: dict[str, list[Failure]]
    states: dict[tuple[str, str], Any]
    steps: dict[tuple[str, str], str]
    timers: int
    tasks: dict[str, Task]
    entries: dict[str, list[dict[str, Any]]]
    receipts: Counter[str]
    orders: Counter[str]

    @cached_property
    def handled(self) -> dict[str, list[Handled]]:
        return grouped(self.inbox, lambda row: row.message_id)

    @cached_property
    def _effects(self) -> dict[tuple[str | None, str], list[Message]]:
        return grouped(self.messages.values(), lambda message: (message.caused_by, message.type))

    def caused(self, message_id: str, type: str) -> list[Message]:
        return self._effects.get((message_id, type), [])

    def crashed_out(self, message_id: str) -> bool:
        """Whether the message is a dead letter by the rule of five crashes in a row, which bad luck can bring about."""
        last = self.failures.get(message_id, [])[-_CRASH_LIMIT:]
        return message_id in self.dead and sum(failure.crashed for failure in last) == _CRASH_LIMIT


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


async def gather(connection: Any, journals: Path) -> Evidence:
    fetch = connection.fetch
    await connection.set_type_codec("json", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
    async with connection.transaction(isolation="repeatable_read", readonly=True):
        steps = await fetch(sql.finished_steps)
        return Evidence(
            *_read(journals),
            messages={row["id"]: Message(**row) for row in await fetch(sql.messages)},
            inbox=[Handled(**row) for row in await fetch(sql.inbox)],
            pending=dict(await fetch(sql.pending)),
            dead=dict(await fetch(sql.dead_letters)),
            failures=grouped([Failure(**row) for row in await fetch(sql.failures)], lambda row: row.message_id),
            states={(agent, key): state for agent, key, state in await fetch(sql.states)},
            steps={(row["message_id"], row["name"]): row["result"] for row in steps if row["kind"] == "step"},
            timers=sum(row["kind"] == "sleep" for row in steps),
            tasks={row["id"]: Task(**row) for row in await fetch(sql.tasks)},
            entries=grouped([dict(row) for row in await fetch(sql.entries)], lambda row: row["message_id"]),
            receipts=Counter(row["message_id"] for row in await fetch(sql.receipts)),
            orders=Counter(row["publish"] for row in await fetch(sql.orders)),
        )


def _read(journals: Path) -> tuple[dict[str, Publish], dict[tuple[str, str], set[str]]]:
    publishes: dict[str, Publish] = {}
    step_values = defaultdict(set)
    for line in _lines(journals):
        if line["event"] == "step":
            step_values[line["message_id"], line["name"]].add(line["value"])
        elif line["event"] == "began":
            name = line["publish"]
            publishes[name] = Publish(name, line["at"], line["messages"], line["is_delayed"], line["has_order"])
        else:
            publish = publishes[line["publish"]]
            publish.outcome = line["event"]
            if publish.outcome == "committed":
                publish.ended = line["at"]
    return publishes, dict(step_values)


def _lines(journals: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(journals.iterdir()):
        with path.open() as file:
            # A process that is killed in the middle of a write leaves a line with no end.
            yield from (json.loads(line) for line in file if line.endswith("\n"))
