"""Decides which of the selected deliveries a replay runs, and which need an option that it was not given."""

from collections.abc import Sequence
from datetime import datetime

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import command, counted, quoted
from postbus.recovery.replay import entries, order
from postbus.recovery.replay.options import Options
from postbus.recovery.replay.selection import Selection

sql = Statements(__file__)

_NAMED = 5


class Admission:
    """It only reads. A timed-out task reopens whole or not at all."""

    def __init__(self, selection: Selection, options: Options, tasks: dict[str, asyncpg.Record]) -> None:
        self._selection = selection
        self._options = options
        self._tasks = tasks
        self.rows: list[asyncpg.Record] = []  # dead letters, and what the time-outs of `reopening` withdrew
        self.plans: dict[int, entries.Plan] = {}
        self.reopening: list[str] = []
        self.needs: dict[str, list[str]] = {}  # by the option that is lacking: what is left, and why
        self.barring: list[asyncpg.Record] = []
        self.overtaken: list[asyncpg.Record] = []  # whether they run or not
        self.notes: list[str] = []

    async def decide(
        self, connection: Connection, dead: Sequence[asyncpg.Record], named: list[str], now: datetime
    ) -> None:
        timed_out = [each for each in named if each in self._tasks and self._tasks[each]["outcome"] == "timed_out"]
        self._check_tasks(dead, timed_out, now)
        if self._options.deadline is not None and timed_out:
            self.reopening = timed_out
            self.rows += await withdrawn_by_time_outs(connection, timed_out)
            self._check_preview()
        await self._check_steps(connection)
        await self._check_order(connection)
        self.plans = {row["id"]: self.plans[row["id"]] for row in self.rows}
        self.notes += self._reasons()

    def refuse_if_thwarted(self) -> None:
        """Whoever names a task or a message gets an error, where a bulk replay goes on with the rest."""
        if not self._selection.is_bulk and ("deadline" in self.needs or (self.needs and not self.rows)):
            raise InvalidInput("\n".join(self._reasons()))

    def is_corrected(self, row: asyncpg.Record) -> bool:
        is_named = row["message_id"] == self._selection.message_id and self._selection.agent in (None, row["agent"])
        return self._options.payload is not None and is_named

    def takes_deadline(self, task: asyncpg.Record, now: datetime) -> bool:
        """A bulk replay gives no deadline to a task that did not need one."""
        if task["outcome"] == "timed_out":
            return task["task_id"] in self.reopening
        return _is_late(task, now) or not self._selection.is_bulk

    def _reasons(self) -> list[str]:
        return [text for texts in self.needs.values() for text in texts]

    def _check_tasks(self, dead: Sequence[asyncpg.Record], timed_out: list[str], now: datetime) -> None:
        selection, has_deadline, late = self._selection, self._options.deadline is not None, []
        for row in dead:
            task = self._tasks.get(row["task_id"])
            if task and (task["outcome"] == "cancelled" or (task["outcome"] == "timed_out" and selection.failed)):
                continue
            # What descends from TaskTimedOut runs in the ended task, so it can be replayed alone.
            is_alone = row["after_end"] and (selection.message_id or selection.is_by_ref)
            if task and _is_late(task, now) and not (is_alone or has_deadline):
                late.append(row["task_id"])
            else:
                self.rows.append(row)
        if not (has_deadline or self.rows):
            late += timed_out
        if late:
            self.needs["deadline"] = [_needs_deadline(self._tasks[task_id]) for task_id in dict.fromkeys(late)]

    def _check_preview(self) -> None:
        if self._selection.only is not None and not self._options.dry_run:
            shown = set(self._selection.only)
            unseen = [row for row in self.rows if row["ref"] not in shown]
            self.notes += [
                f"Task {task_id!r} stays timed out: reopening it would also run deliveries that were not listed."
                for task_id in dict.fromkeys(row["task_id"] for row in unseen)
            ]
            self._leave(unseen)

    async def _check_steps(self, connection: Connection) -> None:
        options = self._options
        outlines = await entries.outlines(connection, [row["id"] for row in self.rows])
        for step in options.named_steps:
            entries.require_step(outlines.values(), step)
        for row in self.rows:
            whole = self.is_corrected(row) and not options.keep_steps
            self.plans[row["id"]] = outlines[row["id"]].for_replay(options.from_step, options.repeat, whole=whole)
        if barred := [row for row in self.rows if self.plans[row["id"]].barring]:
            self.barring = [step for row in barred for step in self.plans[row["id"]].barring]
            self.needs["repeat"] = [f"{_left(barred)}: {repeat_warning(self.barring)}"]
            self._leave(barred)

    async def _check_order(self, connection: Connection) -> None:
        ids = await order.overtaken(connection, [row["id"] for row in self.rows], self.reopening)
        self.overtaken = [row for row in self.rows if row["id"] in ids]
        consent = self._options.out_of_order
        allowed = {row["ref"] for row in self.overtaken} if consent is True else set(consent or ())
        if passed := [row for row in self.overtaken if row["ref"] not in allowed]:
            self.needs["out_of_order"] = [
                f"{_left(passed)}: {_gone_ahead(passed)} If that does no harm, add --out-of-order."
            ]
            self._leave(passed)
        if self._options.dry_run and (going := [row for row in self.rows if row["id"] in ids]):
            self.notes.append(f"{counted(len(going), 'delivery')} would run out of order: {_gone_ahead(going)}")

    def _leave(self, rows: list[asyncpg.Record]) -> None:
        ids, closed = {row["id"] for row in rows}, {row["task_id"] for row in rows}.intersection(self.reopening)
        self.rows = [row for row in self.rows if row["id"] not in ids and row["task_id"] not in closed]
        self.reopening = [task_id for task_id in self.reopening if task_id not in closed]


def _is_late(task: asyncpg.Record, now: datetime) -> bool:
    has_passed = task["deadline"] is not None and task["deadline"] <= now
    return bool(task["outcome"] == "timed_out" or (has_passed and task["outcome"] != "completed"))


def repeat_warning(steps: list[asyncpg.Record]) -> str:
    whats = list(dict.fromkeys(map(entries.described, steps)))
    consent = " ".join(f"--repeat {quoted(name)}" for name in dict.fromkeys(row["name"] for row in steps))
    return (
        f"{' and '.join(whats[:_NAMED])}{' and more' if len(whats) > _NAMED else ''} would run a second time, and "
        f"{'are' if len(whats) > 1 else 'is'} unsafe to repeat. Only if that effect is to happen again, add {consent}."
    )


def _gone_ahead(rows: list[asyncpg.Record]) -> str:
    mailboxes = list(dict.fromkeys(f"{row['agent']} (key {row['key']!r})" for row in rows))
    more = f" and {len(mailboxes) - _NAMED:,} more" if len(mailboxes) > _NAMED else ""
    return (
        f"newer messages have gone ahead in the mailbox of {', '.join(mailboxes[:_NAMED])}{more}, or its state was "
        "imported since, and an older message may overwrite that."
    )


async def withdrawn_by_time_outs(connection: Connection, task_ids: list[str]) -> list[asyncpg.Record]:
    return await connection.fetch(sql.withdrawn_by_time_outs, task_ids)


async def addresses(connection: Connection, ids: list[int]) -> tuple[list[asyncpg.Record], list[asyncpg.Record]]:
    """The dead letters that can run, each with its key, and those whose instance has the message already."""
    fresh: dict[tuple[str, str, str], asyncpg.Record] = {}
    doubles = []
    for row in await connection.fetch(sql.addresses, ids):
        if row["handled"] or fresh.setdefault((row["message_id"], row["agent"], row["key"]), row) is not row:
            doubles.append(row)
    return list(fresh.values()), doubles


def _left(rows: list[asyncpg.Record]) -> str:
    if len(rows) > 1:
        return f"{counted(len(rows), 'delivery')} are not replayed"
    return f"{rows[0]['type']} {rows[0]['message_id']!r} is not replayed"


def _needs_deadline(task: asyncpg.Record) -> str:
    state = "timed out" if task["outcome"] == "timed_out" else "is past its deadline"
    fix = command("replay", task["task_id"], deadline="1h")
    return f"Task {task['task_id']!r} {state}, so it needs a new deadline, as in: {fix}"
