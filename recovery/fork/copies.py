"""Writes a fork: its task, and copies of what it takes over, under ids of its own."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.flushes import address_mark
from postbus._engine.forked import GUARD, Guard
from postbus._engine.joins import join_digest
from postbus._engine.retrace.entries import REPAIRED
from postbus._engine.retrace.requests import with_key
from postbus._engine.task_ids import INHERITED, inherited
from postbus._model.addressing import corrected_id, new_id, start_id
from postbus.recovery.fork.cut import Cut
from postbus.recovery.fork.original import Delivery

sql = Statements(__file__)

Row = dict[str, Any]

_QUOTED_ID = re.compile(r'(?<=")[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?=")')


class Copier:
    """`first` is the original's first message, with any new type and payload."""

    def __init__(self, connection: Connection, cut: Cut, task_id: str, first: Row) -> None:
        self._connection = connection
        self._cut = cut
        self._original = original = cut.original
        self._task_id = task_id
        self._first = first
        self._now: datetime = original.task["now"]
        self._children = {child: new_id() for child in (*cut.ended, *cut.restarted)}
        self._tasks = {original.id: task_id} | self._children
        self._messages = {
            each: corrected_id(each) for each, row in cut.messages.items() if row["task_id"] == original.id
        }
        self._messages |= {start_id(old): start_id(new) for old, new in self._tasks.items()}
        self._deliveries: dict[int, int] = {}
        self._starts: defaultdict[tuple[str, ...], list[asyncpg.Record]] = defaultdict(list)  # by their delivery

    async def write(self, states: Mapping[str, tuple[int, str | None]], repeat: Sequence[str]) -> None:
        await self._write_tasks()
        if self._cut.forked is None:
            await self._write_guard(repeat)
            await self._publish([self._first | {"message_id": start_id(self._task_id), "task_id": self._task_id}])
            return
        cut = self._cut
        deliveries = [*cut.history, *cut.given_up, *cut.reruns]
        ids = await self._draw("_deliveries", "id", len(deliveries))
        self._deliveries = {each.id: new for each, new in zip(deliveries, ids, strict=True)}
        await self._write_guard(repeat)
        await self._write_messages()
        await self._write_history(states)
        await self._write_entries()
        await self._write_signals()
        await self._restart_children()
        reruns = [
            self._moved(each.row)
            | {"id": self._deliveries[each.id], "runs": int(bool(kept))}
            | {"held": each.mailbox in self._original.mailboxes and (bool(kept) or each is cut.forked)}
            for each, kept in cut.reruns.items()
        ]
        ready = await self._connection.fetchval(sql.insert_deliveries, _json(reruns))
        await self._connection.execute(sql.notify_workers, ready)
        await self._connection.execute(sql.check_task, self._task_id)

    async def _write_tasks(self) -> None:
        task, now = self._original.task, self._now
        fork = {
            "task_id": self._task_id,
            "key": self._key(task["key"]),
            "created_at": now,
            "deadline": None if task["time_allowed"] is None else now + task["time_allowed"],
            "tenant": task["tenant"],
            "idle_outcome": task["idle_outcome"] and "completed",
        } | {f"max_{part}": task[part] for part in ("messages", "tokens", "cost")}
        ended = [
            fork
            | {"task_id": self._children[child], "key": self._key(self._original.started[child]["key"])}
            | {"parent_id": self._task_id, "ancestors": [self._task_id], "deadline": None, "finished_at": now}
            | {"outcome": outcome, "result": result, "error": error}
            for child, (outcome, result, error) in self._cut.ended.items()
        ]
        await self._connection.execute(sql.insert_tasks, _json([fork, *ended]))

    async def _write_guard(self, repeat: Sequence[str]) -> None:
        """It belongs to no delivery, and comes first among the fork's entries, where a worker finds it soonest."""
        cut = self._cut
        guard = Guard(
            [step for step in cut.unsafe_steps_taken_over() if step[1] not in repeat],
            list(repeat),
            [self._deliveries[each.id] for each in cut.reruns],
            [self._children[each] for each in cut.restarted],
        )
        (delivery_id,) = await self._draw("_deliveries", "id", 1)
        entry: Row = {"name": GUARD, "kind": "value", "subject": "fork", "status": "done", "result": json.dumps(guard)}
        entry |= {"delivery_id": delivery_id, "message_id": start_id(self._task_id), "agent": "postbus"}
        entry |= {"task_id": self._task_id, "key": self._task_id, "started_at": self._now, "version": REPAIRED}
        await self._insert(sql.insert_entries, "_steps", [entry | {"once": False, "excused": True}])

    async def _write_messages(self) -> None:
        cut, rows = self._cut, []
        for message_id, message in cut.messages.items():
            if message["task_id"] == self._original.id or message["task_id"] in cut.ended:
                row = self._moved(self._first if message_id == self._first["message_id"] else message)
                row |= {"payload": self._with_new_ids(row["payload"]), "origin": None}
                # A delay has as long to go as it had at the cut.
                rows.append(row | {"due_at": row["due_at"] and self._now + (row["due_at"] - cut.at)})
        for row in rows:
            if row["due_at"] and row["due_at"] <= self._now:
                row["due_at"] = None
        await self._insert(sql.insert_messages, "outbox", rows)
        positions = {row["message_id"]: row["position"] for row in rows}
        unrouted = [self._moved(row) for row in self._original.unrouted if row["message_id"] in cut.messages]
        unchecked = {"checked": False, "fails_at": None}
        await self._connection.execute(
            sql.insert_unrouted, _json(row | unchecked | {"position": positions[row["message_id"]]} for row in unrouted)
        )

    async def _write_history(self, states: Mapping[str, tuple[int, str | None]]) -> None:
        handled = [self._moved(each.row) for each in sorted(self._cut.history, key=lambda each: each.row["position"])]
        for row in handled:
            row["reply"] = self._with_new_ids(row["reply"])
            if row["key"] != self._task_id or row["agent"] not in states:  # a shared mailbox has it once already
                row["ordinal"] = None
        await self._insert(sql.insert_handled, "inbox", handled)
        await self._connection.execute(
            sql.insert_withdrawn, _json(self._moved(each.row) for each in self._cut.given_up)
        )
        common = {"tenant": self._original.task["tenant"], "key": self._task_id}
        common |= {"updated_at": self._cut.at, "imported": False}
        rows = (
            common | {"agent": agent, "ordinal": ordinal, "state": self._with_new_ids(state)}
            for agent, (ordinal, state) in states.items()
        )
        await self._connection.execute(sql.insert_states, _json(rows))

    async def _write_entries(self) -> None:
        cut, addresses = self._cut, {}
        for message in cut.messages.values():
            address = message["type"], message["topic"], message["recipient"]
            addresses[address_mark(*address, message["task_id"])] = address_mark(
                *address, self._key(message["task_id"])
            )
        for message in (each for each in cut.messages.values() if each["task_id"] != self._original.id):
            source = (self._original.uncorrected(message["caused_by"]), message["sender"], message["sender_key"])
            self._starts[source].append(message)
        rows = [self._entry(row, addresses) for row in cut.kept_entries() if row["name"] != INHERITED]
        for delivery in (*cut.history, *cut.reruns):
            rows += self._inheritance(delivery)
        # Of a child that had ended, only what a fork of this fork must not repeat.
        unsafe = [row for row in self._original.unsafe_below if row["top"] in cut.ended]
        for row, delivery_id in zip(unsafe, await self._draw("_deliveries", "id", len(unsafe)), strict=True):
            rows.append(dict(row, delivery_id=delivery_id, task_id=self._children[row["top"]]))
        await self._insert(sql.insert_entries, "_steps", rows)
        await self._connection.execute(
            sql.insert_joins, _json(row | {"task_ids": row["joined"]} for row in rows if row.get("joined"))
        )

    def _entry(self, stored: asyncpg.Record, addresses: Mapping[str, str]) -> Row:
        """A run takes it for earlier code's, as its arguments may hold the task's id or an idempotency key."""
        row: Row = self._moved(stored) | {"version": stored["version"] and REPAIRED}
        row["excused"] = row["kind"] in ("flush", "run") or stored["version"] is None
        if row["kind"] == "flush":
            marks = (mark.partition(":") for mark in (row["digest"] or "").split())
            row["digest"] = " ".join(f"{addresses.get(address, address)}:{rest}" for address, _, rest in marks)
        elif row["kind"] == "join" and row["joined"]:
            row["joined"] = [self._children.get(each, each) for each in row["joined"]]
            row |= {"digest": join_digest(row["joined"], row["at_least"]), "result": self._with_new_ids(row["result"])}
        elif row["kind"] == "ask":
            request = self._original.messages.get(stored["awaits"])
            row["awaits"] = self._messages.get(stored["awaits"], stored["awaits"])
            row["digest"] = row["digest"] and request and with_key(row["digest"], self._key(request["key"]))
        elif row["subject"] == "Context._cancel_task":
            for old, new in self._children.items():
                row["name"] = row["name"].replace(old, new)
        if stored["position"] in self._cut.waiting:
            wake_at = stored["wake_at"] and self._now + (stored["wake_at"] - stored["started_at"])
            row |= dict.fromkeys(("result", "result_type", "error", "raised", "seen", "finished_at"))
            row |= {"status": "waiting", "started_at": self._now, "wake_at": wake_at}
        return row

    def _inheritance(self, delivery: Delivery) -> list[Row]:
        """The entry by which ctx.start gives the ids of the tasks that were started before the cut."""
        starts = self._starts[self._original.uncorrected(delivery.row["message_id"]), *delivery.mailbox]
        if not starts:
            return []
        earlier = delivery.entries.get(INHERITED)
        result = inherited(
            earlier["result"] if earlier else None,
            {(each["caused_by"], delivery.row["key"]) for each in starts},
            {each["task_id"]: self._key(each["task_id"]) for each in starts},
        )
        entry = {"name": INHERITED, "kind": "value", "subject": "fork", "status": "done", "result": result}
        entry |= {"version": REPAIRED}
        fixed = {"once": False, "excused": True, "started_at": self._cut.at, "task_id": self._task_id}
        return [self._moved(delivery.row) | entry | fixed]

    async def _write_signals(self) -> None:
        """Those that were queued at the cut. Each may have been meant for the old first message."""
        cut = self._cut
        taken = {(row["awaits"], row["result_type"]) for row in cut.kept_entries() if row["kind"] == "signal"}
        queued = (
            self._moved(row)
            for row in self._original.signals
            if row["sent_at"] < cut.at and (row["name"], row["signal_id"]) not in taken and not cut.has_new_message
        )
        await self._connection.execute(sql.insert_signals, _json(queued))

    async def _restart_children(self) -> None:
        rows = []
        for task_id in self._cut.restarted:
            child = self._original.started[task_id]
            settings = {part: child[f"max_{part}"] for part in ("messages", "tokens", "cost")} | {
                "parent": self._task_id,
                "deadline": child["deadline"] and (child["deadline"] - child["created_at"]).total_seconds(),
                "idle_outcome": child["idle_outcome"] and "completed",
            }
            rows.append(dict(self._cut.messages[start_id(task_id)], settings=settings))
        await self._publish(rows)

    async def _publish(self, messages: list[Row]) -> None:
        rows = []
        for message in messages:
            settings = message.get("settings", {}) | {
                "untyped": message["untyped"] or None,
                "checked": message["unchecked"] is None or None,
            }
            given = {name: value for name, value in settings.items() if value is not None}
            rows.append(self._moved(message) | {"settings": json.dumps(given, default=str)})
        if rows:
            await self._connection.execute(sql.publish, _json(rows))

    def _moved(self, row: Any) -> Row:
        """The row with the fork's ids."""
        moved = dict(row)
        names: dict[str, Mapping[Any, Any]] = {"task_id": self._tasks, "key": self._tasks, "sender_key": self._tasks}
        names |= {"message_id": self._messages, "caused_by": self._messages, "delivery_id": self._deliveries}
        return moved | {name: ids.get(moved[name], moved[name]) for name, ids in names.items() if name in moved}

    def _key(self, key: str) -> str:
        return self._tasks.get(key, key)

    def _with_new_ids(self, text: str | None) -> str | None:
        """A JSON string that is the id of a child or a message now names its copy."""
        return text and _QUOTED_ID.sub(
            lambda old: self._children.get(old[0]) or self._messages.get(old[0], old[0]), text
        )

    async def _draw(self, table: str, column: str, count: int) -> list[int]:
        return list(await self._connection.fetchval(sql.draw_numbers, f"postbus.{table}", count, column))

    async def _insert(self, statement: str, table: str, rows: list[Row]) -> None:
        for row, position in zip(rows, await self._draw(table, "position", len(rows)), strict=True):
            row["position"] = position
        await self._connection.execute(statement, _json(rows))


def _json(rows: Iterable[Row]) -> str:
    return json.dumps(list(rows), default=str)
