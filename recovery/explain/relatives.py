"""Follows a task's children and joins down to what holds them up.

One statement sorts all the tasks below by how they stand. Only one of each sort is explained, so the findings stay few
however large the tree is.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._results import Finding
from postbus.recovery._wording import CANCELLING, by_status, command, counted
from postbus.recovery.explain.children import children_of

sql = Statements(__file__)

_MOST_SORTS = 8


async def open_children(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    """For a task that waits in no join."""
    if not task["has_open_child"] or task["ending"]:
        return []
    children, task_id = await children_of(connection, task["task_id"], limit=0), task["task_id"]
    text = f"It has {counted(children['total'], 'child')}: {by_status(children['counts'])}."
    has_failed = task["status"] == "failed" and not task["outcome"]  # by a dead letter
    if has_failed or (task["outcome"] and task["has_outstanding"]):
        text += " Those that have not ended go on, under its budget and deadline."
    elif task["outcome"]:
        text += " None of them has anything left to run."
    elif not task["has_deliveries"]:
        text += (
            " It has nothing to run itself, and their ending does not complete it: a handler must wait for them with "
            "ctx.join, and then end it."
        )
    stop = [command("cancel", task_id)] if task["has_outstanding"] or has_failed else []
    text += f" {CANCELLING} To list them, or to stop them:" if stop else " To list them:"
    return [Finding(kind="children", text=text, commands=(command("tasks", parent=task_id), *stop))]


async def causes_below(
    connection: Connection, task_id: str, known: list[Finding], findings_of: Callable[[str], Awaitable[list[Finding]]]
) -> list[Finding]:
    """`known` are the task's own findings, and `findings_of` gives another task's."""
    sorts = await connection.fetch(sql.sorts_below, task_id, _MOST_SORTS + 1)
    said = {(finding.task_id or task_id, finding.kind) for finding in known}
    findings = []
    for sort in sorts[:_MOST_SORTS]:
        other_id = sort["task_id"]
        # An ancestor's pause is told once, and not again for each task below it.
        new = [each for each in await findings_of(other_id) if (each.task_id or other_id, each.kind) not in said]
        said |= {(each.task_id or other_id, each.kind) for each in new}
        findings += [
            replace(each, text=f"{_heading(task_id, sort)}\n{each.text}", task_id=each.task_id or other_id)
            for each in new
        ]
    if len(sorts) > _MOST_SORTS:
        text = "More of the tasks below it are held up in other ways. To list its children:"
        findings.append(Finding(kind="children", text=text, commands=(command("tasks", parent=task_id),)))
    return findings


def _heading(task_id: str, sort: asyncpg.Record) -> str:
    line, name = sort["ancestors"] or [], repr(sort["task_id"])
    if task_id not in line:
        subject = f"the task {name}, which it waits for"
    elif line[-1] == task_id:
        subject = f"its child {name}"
    else:
        subject = f"{name}, which descends from its child {line[line.index(task_id) + 1]!r}"
    return f"In {subject}" + (f" (one of {sort['count']:,} tasks that stand alike):" if sort["count"] > 1 else ":")
