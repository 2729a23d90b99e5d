"""All that is stored of the task to be forked, as of one instant."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.forked import GUARD, Guard, failed_step
from postbus._engine.retrace.entries import KEPT_NAME
from postbus._model.errors import no_such_task
from postbus.recovery.replay.entries import Outline, outlines

sql = Statements(__file__)

_REPLACED = "replaced by "
_HALTS = ("cancelled", "timed_out", "failed")


@dataclass(eq=False)
class Delivery:
    """`row` is that of the inbox, of the withdrawn deliveries or of the unfinished ones."""

    row: asyncpg.Record
    entries: dict[str, asyncpg.Record] = field(default_factory=dict)
    outline: Outline = field(default_factory=Outline)
    failures: dict[str | None, datetime] = field(default_factory=dict)  # by the step that raised the last, if one did

    @property
    def id(self) -> int:
        return int(self.row["delivery_id"])

    @property
    def mailbox(self) -> tuple[str, str]:
        return self.row["agent"], self.row["key"]

    @property
    def handled_at(self) -> datetime | None:
        handled_at: datetime | None = self.row.get("handled_at")
        return handled_at

    @property
    def was_given_up(self) -> bool:
        """Discarded or dropped, and not merely stopped with its task."""
        return self.row.get("reason", _HALTS[0]) not in _HALTS


@dataclass
class Original:
    task: asyncpg.Record
    messages: dict[str, asyncpg.Record]  # in their order, with the first messages of the tasks that it started
    replaced: dict[str, str]  # by each corrected message, the one whose place it took
    deliveries: list[Delivery]
    unrouted: list[asyncpg.Record]
    undos: list[asyncpg.Record]
    mailboxes: dict[tuple[str, str], asyncpg.Record]
    started: dict[str, asyncpg.Record]  # children, and detached tasks
    unsafe_below: list[asyncpg.Record]
    mailboxes_below: list[asyncpg.Record]
    signals: list[asyncpg.Record]
    first_said: datetime | None
    guarded: list[tuple[str, str, str | None]]  # if it is itself a fork: the unsafe steps that it took over

    @property
    def id(self) -> str:
        return str(self.task["task_id"])

    @classmethod
    async def read(cls, connection: Connection, task_id: str) -> Self:
        if (task := await connection.fetchrow(sql.task, task_id)) is None:
            raise no_such_task(task_id)
        messages = await connection.fetch(sql.messages, task_id)
        rows = [
            row
            for each in (sql.handled, sql.unfinished, sql.withdrawn)
            for row in await connection.fetch(each, task_id)
        ]
        replaced = {
            row["reason"].removeprefix(_REPLACED): row["message_id"]
            for row in rows
            if row.get("reason", "").startswith(_REPLACED)
        }
        rows = [row for row in rows if not row.get("reason", "").startswith(_REPLACED)]
        entries: defaultdict[int, dict[str, asyncpg.Record]] = defaultdict(dict)
        for entry in await connection.fetch(sql.entries, task_id):
            if (entry["kind"], entry["subject"]) != ("value", KEPT_NAME):  # a fork has new keys
                entries[entry["delivery_id"]][entry["name"]] = entry
        outline = await outlines(connection, [row["delivery_id"] for row in rows])
        agents, keys = [row["agent"] for row in rows], [row["key"] for row in rows]
        others = [each["task_id"] for each in messages if each["task_id"] != task_id]
        unhandled = [row["delivery_id"] for row in rows if "handled_at" not in row]
        failures = {
            delivery_id: {failed_step(trace): at}
            for delivery_id, at, trace in await connection.fetch(sql.last_failures, unhandled)
        }
        guards = [Guard.of(own[GUARD]["result"]) for own in entries.values() if GUARD in own]
        return cls(
            task,
            {each["message_id"]: each for each in messages},
            replaced,
            [
                Delivery(row, entries[id], outline[id], failures.get(id, {}))
                for row in rows
                for id in [row["delivery_id"]]
            ],
            await connection.fetch(sql.unrouted, task_id),
            await connection.fetch(sql.undos, task_id),
            {(row["agent"], row["key"]): row for row in await connection.fetch(sql.mailboxes, task_id, agents, keys)},
            {row["task_id"]: row for row in await connection.fetch(sql.started_tasks, others)},
            await connection.fetch(sql.unsafe_steps_below, others),
            await connection.fetch(sql.mailboxes_below, others),
            await connection.fetch(sql.queued_signals, task_id),
            await connection.fetchval(sql.first_said, task_id),
            [(agent, name, function) for guard in guards for agent, name, function in guard.steps],
        )

    def uncorrected(self, message_id: str) -> str:
        while message_id in self.replaced:
            message_id = self.replaced[message_id]
        return message_id

    def first_message(self) -> asyncpg.Record | None:
        """As it was last corrected."""
        own = [each for each in self.messages.values() if each["task_id"] == self.id]
        first = self.messages.get(f"postbus.start:{self.id}") or next(iter(own), None)
        versions = [each for each in own if first and self.uncorrected(each["message_id"]) == first["message_id"]]
        return versions[-1] if versions else None
