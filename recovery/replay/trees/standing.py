"""The tasks that a replay may touch, with their ancestors and, where they have ended, their descendants."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Self

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._wording import command

sql = Statements(__file__)


class Standing:
    """Their rows are locked, so no undo begins and none is stored until the commit."""

    def __init__(self, rows: Iterable[asyncpg.Record], now: datetime) -> None:
        self.tasks = {row["task_id"]: row for row in rows}
        self._now = now
        self._children: defaultdict[str | None, list[asyncpg.Record]] = defaultdict(list)
        for row in self.tasks.values():
            self._children[row["parent_id"]].append(row)

    @classmethod
    async def lock(cls, connection: Connection, task_ids: Collection[str | None], now: datetime) -> Self:
        lines = await connection.fetchval(sql.lock_lines, list(task_ids))
        below = await connection.fetchval(sql.lock_below_ended, list(task_ids))
        return cls(await connection.fetch(sql.standings, [*lines, *below]), now)

    @classmethod
    async def reopening_with(cls, connection: Connection, task_id: str) -> list[str]:
        """The tasks that a new deadline for this one would reopen. It takes no lock."""
        rows = await connection.fetch(sql.standings, await connection.fetchval(sql.timed_out_trees, [task_id]))
        standing = cls(rows, datetime.now(UTC))
        return [each["task_id"] for each in standing.reached_by(standing.tasks[task_id])] if rows else []

    def line(self, task_id: str | None) -> list[asyncpg.Record]:
        """The task's ancestors and itself, the root first."""
        if task_id is None or task_id not in self.tasks:
            return []
        return [self.tasks[each] for each in (*(self.tasks[task_id]["ancestors"] or ()), task_id) if each in self.tasks]

    def reached_by(self, task: asyncpg.Record) -> list[asyncpg.Record]:
        """The task, and the descendants that its ending has halted or is about to."""
        found = [task]
        for parent in found:
            found += (child for child in self._children[parent["task_id"]] if _is_reached(child, task))
        return found

    def is_late(self, task: asyncpg.Record) -> bool:
        return bool(task["halt"] == "timed_out" or (self.is_past_deadline(task) and task["outcome"] != "completed"))

    def is_past_deadline(self, task: asyncpg.Record) -> bool:
        return task["deadline"] is not None and bool(task["deadline"] <= self._now)

    def why_undone(self, task: asyncpg.Record) -> str | None:
        """Set if the task has ended, and may not be reopened because of an undo."""
        if not (task["halt"] or task["outcome"] == "failed"):
            return None
        task_id = task["task_id"]
        undone = next((each["task_id"] for each in self.reached_by(task) if each["has_undo"]), None)
        if undone is None:
            return None
        whose = "its undo" if undone == task_id else f"the undo of its descendant {undone!r}"
        return (
            f"Task {task_id!r} is not reopened: {whose} has begun or is about to, so its steps no longer stand. "
            f"Start a new task, or do the job again as a fork: {command('fork', task_id)}"
        )


def _is_reached(task: asyncpg.Record, cause: asyncpg.Record) -> bool:
    if task["halt"] is None or task["halted_by"] == (cause["halted_by"] or cause["task_id"]):
        return True
    # A sweeper that comes late times a descendant out by its own deadline, although the ancestor's came first.
    both_timed_out = task["halt"] == cause["halt"] == "timed_out"
    return bool(both_timed_out and cause["halt_deadline"] and task["halt_deadline"] >= cause["halt_deadline"])


def runs_after_halt(row: asyncpg.Record, task: asyncpg.Record | None) -> bool:
    """An undo, an event or a clean-up of a halted task. It needs no reopening."""
    return bool(task and task["halt"] and (row["stopping"] or (row["after_end"] and not task["halts_all"])))
