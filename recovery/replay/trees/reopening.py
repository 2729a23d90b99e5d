"""The part of a replay that undoes a task's outcome."""

from collections.abc import Container, Mapping
from datetime import datetime, timedelta
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.checks import Duration
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import command, instant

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


async def hold_off_halting(connection: Connection) -> None:
    """Keeps postbus._halt_batch away until the commit. Call this before any other lock."""
    await connection.execute(sql.lock_out_halting)


async def timed_out_trees(connection: Connection, task_ids: list[str]) -> tuple[list[str], list[int]]:
    """Those of the tasks that timed out, with their descendants, and the deliveries that reopening would withdraw."""
    trees = await connection.fetchval(sql.timed_out_trees, task_ids)
    return trees, await connection.fetchval(sql.time_out_notices, trees)


async def hold_off_clean_ups(connection: Connection, task_ids: list[str]) -> None:
    await connection.execute(sql.lock_halted_deliveries, task_ids)


async def still_running(connection: Connection, task_ids: list[str]) -> list[asyncpg.Record]:
    return await connection.fetch(sql.still_running, task_ids)


async def restore_withdrawn(connection: Connection, task_ids: list[str]) -> None:
    """Restores what the time-out withdrew. The tasks' rows must be locked, so that no claim withdraws more."""
    if task_ids:
        await connection.execute(sql.withdraw, await connection.fetchval(sql.time_out_notices, task_ids))
        await connection.execute(sql.restore_timed_out, task_ids)
        await connection.execute(sql.resume_deliveries, task_ids)


async def reopen(
    connection: Connection, tasks: list[asyncpg.Record], rerun: Container[str], deadlines: Mapping[str, datetime | None]
) -> tuple[list[str], dict[str | None, dict[str, Any]], list[str]]:
    """Returns the tasks whose outcome it undid, what it changed in each, for the record, and notes.

    A task that ctx.fail ended stays failed unless it is in `rerun`.
    """
    tasks = [task for task in tasks if task["halt"] or task["outcome"] in (None, "failed")]
    failed = {task["task_id"] for task in tasks if task["outcome"] == "failed" and task["task_id"] in rerun}
    await connection.execute(sql.cancel_children, list(failed))
    changes: dict[str | None, dict[str, Any]] = {
        task["task_id"]: {"deadline": deadlines.get(task["task_id"]), "was": task["outcome"], "error": task["error"]}
        for task in tasks
    }
    loses_outcome = [task["outcome"] == "timed_out" or task["task_id"] in failed for task in tasks]
    await connection.execute(
        sql.lift_halts, list(changes), [each["deadline"] for each in changes.values()], loses_outcome
    )
    await connection.execute(sql.recheck_tasks, [task["task_id"] for task in tasks if task["outcome"]])
    notes = [
        f"The cancelled children of task {task_id!r} stay cancelled ({count:,} in all), and a wait for one fails. "
        f"To do the job again with new children: {command('fork', task_id)}"
        for task_id, count in await connection.fetch(sql.cancelled_children, list(failed))
    ]
    return [task["task_id"] for task, loses in zip(tasks, loses_outcome, strict=True) if loses], changes, notes
