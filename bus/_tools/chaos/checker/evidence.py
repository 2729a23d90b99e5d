"""Reads the journals, and the database, through its views where they tell enough."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from postbus._db.statements import Statements

sql = Statements(__file__)

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Line = dict[str, Any]  # of a journal. `at` is its time in nanoseconds, on a clock that all processes share.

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
    sender: str | None
    published_at: datetime

    def __str__(self) -> str:
        return f"{self.type} {self.id}"


class Handled(NamedTuple):
    message_id: str
    agent: str
    key: str
    attempts: int
    worker: str
    reply: Any
    handled_at: datetime


class Failure(NamedTuple):
    message_id: str
    crashed: bool
    error: str


class Task(NamedTuple):
    id: str
    status: str
    has_ended: bool  # unlike one whose status is failed for its dead letters
    result: Any
    parent_id: str | None
    deadline: datetime | None
    tokens: int
    cost: Decimal
    halted_by: str | None  # the task whose cancel, deadline or failure reached it
    ending: str | None  # what it has yet to finish after that


@dataclass
class Evidence:
    lines: dict[str, list[Line]]  # by event. Those of one process are in order.
    messages: dict[str, Message]
    inbox: list[Handled]  # within a mailbox, in the order of the commits
    pending: dict[str, str]  # the status, by message
    dead: dict[str, str]  # the error, by message
    withdrawn: set[str]
    failures: dict[str, list[Failure]]
    states: dict[tuple[str, str], Any]
    steps: dict[tuple[str, str], str]
    unknown_outcomes: set[str]  # the messages with a step that is unsafe to repeat, began, and has no result
    timers: int
    tasks: dict[str, Task]
    usage: dict[str, int]  # the tokens that each task spent itself
    waiting_joins: set[str]  # by task
    entries: dict[str, list[dict[str, Any]]]
    receipts: Counter[str]
    orders: Counter[str]

    @cached_property
    def publishes(self) -> dict[str, Publish]:
        publishes = {
            line["publish"]: Publish(
                line["publish"], line["at"], line["messages"], line["is_delayed"], line["has_order"]
            )
            for line in self.lines.get("began", [])
        }
        for line in self.lines.get("rolled back", []):
            publishes[line["publish"]].outcome = "rolled back"
        for line in self.lines.get("committed", []):
            publish = publishes[line["publish"]]
            publish.outcome, publish.ended = "committed", line["at"]
        return publishes

    @cached_property
    def workload(self) -> list[Message]:
        """All messages but the bus's own events. Each has one handler."""
        return [message for message in self.messages.values() if message.sender != "postbus"]

    @cached_property
    def by_task(self) -> dict[str | None, list[Message]]:
        return grouped(self.workload, lambda message: message.task_id)

    @cached_property
    def mailboxes(self) -> dict[tuple[str, str], list[Handled]]:
        return grouped(self.inbox, lambda row: (row.agent, row.key))

    @cached_property
    def _have_run(self) -> set[str | None]:
        journaled = {line.get("message_id") for lines in self.lines.values() for line in lines}
        return {*journaled, *self.entries, *self.receipts, *(message.caused_by for message in self.workload)}

    @cached_property
    def handled(self) -> dict[str, list[Handled]]:
        return grouped(self.inbox, lambda row: row.message_id)

    @cached_property
    def _effects(self) -> dict[tuple[str | None, str], list[Message]]:
        return grouped(self.messages.values(), lambda message: (message.caused_by, message.type))

    @cached_property
    def children(self) -> dict[str | None, list[Task]]:
        return grouped(self.tasks.values(), lambda task: task.parent_id)

    def subtree(self, task: Task) -> list[Task]:
        """The task, and then its descendants."""
        return [task, *(each for child in self.children.get(task.id, []) for each in self.subtree(child))]

    def ancestors(self, task: Task) -> list[Task]:
        """The parent first."""
        parent = self.tasks.get(task.parent_id or "")
        return [parent, *self.ancestors(parent)] if parent else []

    def starts(self, *types: str) -> list[tuple[Message, Task]]:
        """The messages of these types, each with the task that it began."""
        return [(m, self.tasks[m.task_id]) for m in self.workload if m.type in types and m.task_id in self.tasks]

    def lines_by(self, event: str, field: str) -> dict[str, list[Line]]:
        return grouped(self.lines.get(event, []), lambda line: line[field])

    def of_type(self, type: str) -> list[Message]:
        return [message for message in self.workload if message.type == type]

    def has_run(self, message_id: str) -> bool:
        """Whether its handler left a line in a journal, a message or an SQL row."""
        return message_id in self._have_run

    def outcomes(self, message_id: str) -> int:
        """In how many places its delivery is."""
        elsewhere = (message_id in place for place in (self.dead, self.pending, self.withdrawn))
        return len(self.handled.get(message_id, [])) + sum(elsewhere)

    def traces(self, message_id: str) -> list[dict[str, Any]]:
        """What a counter or ledger committed for the message: the state that it started from, and its process."""
        return [counted.payload for counted in self.caused(message_id, "Counted")] + self.entries.get(message_id, [])

    def caused(self, message_id: str, type: str) -> list[Message]:
        return self._effects.get((message_id, type), [])

    def crashed_out(self, message_id: str) -> bool:
        """Whether the message is a dead letter by the rule of five crashes in a row, which bad luck can bring about."""
        return message_id in self.dead and self.had_five_crashes(message_id)

    def had_five_crashes(self, message_id: str) -> bool:
        last = self.failures.get(message_id, [])[-_CRASH_LIMIT:]
        return sum(failure.crashed for failure in last) == _CRASH_LIMIT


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
            lines=grouped(_lines(journals), lambda line: line["event"]),
            messages={row["id"]: Message(**row) for row in await fetch(sql.messages)},
            inbox=[Handled(**row) for row in await fetch(sql.inbox)],
            pending=dict(await fetch(sql.pending)),
            dead=dict(await fetch(sql.dead_letters)),
            withdrawn={row["message_id"] for row in await fetch(sql.withdrawn)},
            failures=grouped([Failure(**row) for row in await fetch(sql.failures)], lambda row: row.message_id),
            states={(agent, key): state for agent, key, state in await fetch(sql.states)},
            steps={(row["message_id"], row["name"]): row["result"] for row in steps if row["kind"] == "step"},
            unknown_outcomes={row["message_id"] for row in await fetch(sql.unknown_outcomes)},
            timers=sum(row["kind"] == "sleep" for row in steps),
            tasks={row["id"]: Task(**row) for row in await fetch(sql.tasks)},
            usage=dict(await fetch(sql.usage)),
            waiting_joins={row["task_id"] for row in await fetch(sql.waiting_joins)},
            entries=grouped([dict(row) for row in await fetch(sql.entries)], lambda row: row["message_id"]),
            receipts=Counter(row["message_id"] for row in await fetch(sql.receipts)),
            orders=Counter(row["publish"] for row in await fetch(sql.orders)),
        )


def _lines(journals: Path) -> Iterator[Line]:
    for path in sorted(journals.iterdir()):
        with path.open() as file:
            # A process that is killed in the middle of a write leaves a line with no end.
            yield from (json.loads(line) for line in file if line.endswith("\n"))
