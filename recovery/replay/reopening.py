"""The part of a replay that undoes a task's outcome."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import asyncpg

from postbus._db.dsn import Connection
from postbus._model import checks
from postbus._model.checks import Duration
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import command, counted, instant

_TASK_LOCKS = "SELECT pg_advisory_xact_lock(hashtext('postbus.task'), hashtext(id)) FROM unnest($1::text[]) id"
_LOCK_TASKS = """
SELECT task_id, outcome, error, deadline FROM postbus._tasks WHERE task_id = ANY ($1) ORDER BY task_id FOR UPDATE
"""
# A coordinator that heard of the time-out only now would give up on the reopened task.
_UNHEARD = """
FROM postbus._deliveries
WHERE task_id = ANY ($1) AND type = 'TaskTimedOut' AND after_timeout AND (runs = 0 OR state = 'dead')
"""
# As dead letters, which the replay then treats like any other. `runs` makes a claim load the steps.
_BRING_BACK = """
WITH back AS (
    DELETE FROM postbus._withdrawn w USING postbus.outbox m
    WHERE w.task_id = ANY ($1) AND w.reason = 'timed_out' AND m.message_id = w.message_id
    RETURNING w.*, m.type, m.priority, m.wants_reply, m.after_timeout, m.due_at
)
INSERT INTO postbus._deliveries (
    id, message_id, task_id, agent, key, type, priority, wants_reply, after_timeout, queued_at, due_at, run_at, runs, state)
SELECT delivery_id, message_id, task_id, agent, key, type, priority, wants_reply, after_timeout, now, due_at, now,
    CASE WHEN due_at > now THEN 0 ELSE 1 END, 'dead'
FROM back, postbus._now() now RETURNING id
"""
_REOPEN = """
UPDATE postbus._tasks SET outcome = NULL, error = NULL, finished_at = NULL, withdrawing = false,
    stall_reported = false, deadline = coalesce($2, deadline)
WHERE task_id = ANY ($1)
"""
_LOG = """
INSERT INTO postbus._task_log (task_id, event, detail) SELECT id, 'replayed', detail
FROM unnest($1::text[], $2::text[]) u (id, detail)
"""


class NeedsDeadline(InvalidInput):
    def __init__(self, task: asyncpg.Record) -> None:
        state = "timed out" if task["outcome"] == "timed_out" else "is past its deadline"
        fix = command("replay", task["task_id"], deadline="1h")
        super().__init__(f"Task {task['task_id']!r} {state}, so it needs a new deadline, as in: {fix}")


def deadline_at(deadline: Duration | datetime | None, now: datetime) -> datetime | None:
    if deadline is None:
        return None
    if not isinstance(deadline, datetime):
        deadline = now + timedelta(seconds=checks.seconds("deadline", deadline))
    elif deadline.utcoffset() is None:
        raise InvalidInput("deadline is a datetime with no time zone; add one, or pass seconds or a timedelta.")
    if deadline <= now:
        raise InvalidInput(f"The new deadline, {instant(deadline)}, has already passed; pass a later one.")
    return deadline


async def hold_off_withdrawal(connection: Connection, task_ids: list[str]) -> None:
    """Keeps postbus._withdraw_task_batch away from the tasks until commit. Call it before any other lock."""
    await connection.execute(_TASK_LOCKS, task_ids)
    await connection.execute(f"SELECT postbus._lock_mailboxes(array(SELECT mailbox {_UNHEARD}))", task_ids)


async def lock_tasks(connection: Connection, task_ids: Sequence[str | None]) -> dict[str, asyncpg.Record]:
    return {row["task_id"]: row for row in await connection.fetch(_LOCK_TASKS, list(set(task_ids)))}


async def bring_back(connection: Connection, task_ids: list[str]) -> list[int]:
    """Restores what the time-out withdrew. The tasks' rows must be locked, so that no claim withdraws more."""
    if not task_ids:
        return []
    await connection.execute(
        f"SELECT postbus._withdraw_deliveries(array(SELECT id {_UNHEARD}), 'the task was reopened')", task_ids
    )
    return [row["id"] for row in await connection.fetch(_BRING_BACK, task_ids)]


async def reopen(
    connection: Connection, tasks: list[asyncpg.Record], counts: Mapping[str, int], deadline: datetime | None
) -> list[str]:
    """Logs the replay in each task, and returns those whose outcome it undid."""
    undoable = {None, "failed", "timed_out"} if deadline else {None, "failed"}
    opened = [task["task_id"] for task in tasks if task["outcome"] in undoable]
    reopened = [task["task_id"] for task in tasks if task["outcome"] in undoable - {None}]
    details = []
    for task in tasks:
        parts = [counted(counts[task["task_id"]], "delivery")]
        if task["outcome"] in undoable:
            parts += [f"new deadline {instant(deadline)}"] if deadline else []
            parts += [f"was {task['outcome']}: {task['error']}"] if task["outcome"] else []
        details.append("; ".join(parts))
    await connection.execute(_REOPEN, opened, deadline)
    await connection.execute(_LOG, [task["task_id"] for task in tasks], details)
    await connection.execute("SELECT postbus._apply_pause(id) FROM unnest($1::text[]) id", reopened)
    await connection.execute("INSERT INTO postbus._stall_checks (task_id) SELECT unnest($1::text[])", reopened)
    return reopened
