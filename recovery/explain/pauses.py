"""Explains the pauses and passed deadlines that hold a task back: its own, and its ancestors'."""

from collections.abc import Iterator
from dataclasses import replace

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._operations import control, prices
from postbus.recovery._results import Finding
from postbus.recovery._wording import command, instant

sql = Statements(__file__)


async def deadlines_and_pauses(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    if task["outcome"] and not task["has_outstanding"]:
        return []
    findings = list(_of_one(task))
    if task["outcome"]:
        findings = [replace(each, text=f"Its outstanding work is held back. {each.text}") for each in findings]
    for (ancestor_id,) in await connection.fetch(sql.holding_ancestors, task["task_id"]):
        (ancestor,) = await connection.fetch(sql.task, ancestor_id)
        findings += [
            replace(each, text=f"Its ancestor {ancestor_id!r} holds it back.\n{each.text}", task_id=ancestor_id)
            for each in _of_one(ancestor)
        ]
    return findings


def _of_one(task: asyncpg.Record) -> Iterator[Finding]:
    task_id = task["task_id"]
    if task["awaits_time_out"]:
        text = f"Its deadline passed at {instant(task['deadline'])}, and the next sweep will time it out:"
        yield Finding(kind="overdue", text=text, commands=(command("sweep"),))
    if task["paused_by_hand"] and task["over_budget"]:
        yield Finding(kind="paused", text="Someone paused it. Raise its budget, then resume it.", commands=())
    elif task["paused_by_hand"]:
        yield Finding(kind="paused", text="Someone paused it.", commands=(command("resume", task_id),))
    if task["over_budget"]:
        text, spent = control.spent_text(task), control.spent_parts(task)
        doubled = command("budget", task_id, **{part: str(2 * used) for part, (used, _) in spent.items()})
        yield Finding(kind="budget", text=f"Its budget is spent: {text}. To raise it:", commands=(doubled,))
    if task["loop_found"]:
        commands = command("cancel", task_id), command("budget", task_id, messages="LIMIT"), command("resume", task_id)
        yield Finding(kind="loop", text=f"{task['loop_found']} {control.LOOP_REMEDY}", commands=commands)
    if task["lacks_price"]:
        model = task["unpriced_model"]
        text = f"{prices.missing_text(model)} State it, for a million tokens:"
        yield Finding(kind="price", text=text, commands=(command("price", model, input="IN", output="OUT"),))
