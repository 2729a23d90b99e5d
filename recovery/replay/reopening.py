"""The part of a replay that undoes a task's outcome."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.checks import Duration
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import instant

sql = Statements(__file__)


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


async def hold_off_withdrawal(connection: Connection, task_ids: list[str]) -> list[int]:
    """Keeps postbus._halt_batch away from the tasks until commit. Call this before any other lock.

    Returns the deliveries that reopening would withdraw, whose mailboxes are to be locked next.
    """
    await connection.execute(sql.lock_out_withdrawal, task_ids)
    return list(await connection.fetchval(sql.time_out_notices, task_ids))


async def restore_withdrawn(connection: Connection, task_ids: list[str]) -> None:
    """Restores what the time-out withdrew. The tasks' rows must be locked, so that no claim withdraws more."""
    if task_ids:
        notices = await connection.fetchval(sql.time_out_notices, task_ids)
        await connection.execute(sql.withdraw, notices, "the task was reopened")
        await connection.execute(sql.restore_timed_out, task_ids)


async def reopen(
    connection: Connection, tasks: list[asyncpg.Record], deadlines: Mapping[str, datetime | None]
) -> tuple[list[str], dict[str | None, dict[str, Any]]]:
    """Returns the tasks whose outcome it undid and, for the record, what it changed in each."""
    changes = {
        task["task_id"]: {"deadline": deadlines.get(task["task_id"]), "was": task["outcome"], "error": task["error"]}
        for task in tasks
        if task["outcome"] in (None, "failed") or (task["outcome"] == "timed_out" and deadlines.get(task["task_id"]))
    }
    reopened = [task_id for task_id, change in changes.items() if change["was"]]
    await connection.execute(sql.clear_outcomes, list(changes), [change["deadline"] for change in changes.values()])
    await connection.execute(sql.recheck_tasks, reopened)
    return reopened, changes
