"""Explains how far the stopping and undoing of a halted task has come, and what holds up the rest."""

from collections import Counter

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._results import Finding
from postbus.recovery._wording import command, counted, listed

sql = Statements(__file__)

_NAMED = 5


async def undoing(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    if not task["halted_by"]:
        return []
    findings = []
    if task["ending"] == "halting":
        text = "Its deliveries and children are being stopped. Any worker goes on with that by itself; so does a sweep:"
        findings.append(Finding(kind="clean_up", text=text, commands=(command("sweep"),)))
    if steps := await connection.fetchval(sql.unsafe_under_way, task["task_id"]):
        text = (
            f"A step that is unsafe to repeat is still under way, and may take effect: {listed(steps, _NAMED)}. Do not "
            "start the job again until it has ended. To see what became of it then:"
        )
        findings.append(Finding(kind="clean_up", text=text, commands=(command("show", task["task_id"]),)))
    undos = [undo for undo in await connection.fetch(sql.undos, task["task_id"]) if undo["status"] != "stored"]
    if undos:
        counts = Counter(undo["status"] for undo in undos)
        text = f"It has {counted(len(undos), 'undo message')}: {counts['done']:,} handled"
        text += f", {counts['discarded']:,} discarded." if counts["discarded"] else "."
        standing, commands = await _standing(connection, task, undos)
        findings.append(Finding(kind="undo", text=f"{text} {standing}", commands=commands))
    return findings


async def left_done(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    """For a task that was cancelled, failed or timed out."""
    if not (ids := await connection.fetchval(sql.undos_of_completed, task["task_id"], _NAMED + 1)):
        return []
    text = (
        f"A task that has completed is not undone, so the undo messages of {listed(ids, _NAMED)} below it stay "
        "unpublished. If that work is to be taken back, publish them yourself. To see the first one's:"
    )
    return [Finding(kind="undo", text=text, commands=(command("show", ids[0]),), task_id=ids[0])]


async def _standing(
    connection: Connection, task: asyncpg.Record, undos: list[asyncpg.Record]
) -> tuple[str, tuple[str, ...]]:
    show = (command("show", task["task_id"]),)
    due = [undo["step"] for undo in undos if undo["status"] == "due"]
    for undo in undos:
        subject = f"{undo['type']} {undo['message_id']!r}, which undoes step {undo['step']!r},"
        rest = f" It holds up the undo of {listed(due, _NAMED)}." if due else ""
        match undo["status"]:
            case "dead":
                return (
                    f"{subject} is a dead letter.{rest} Replay or discard the dead letter. To see its failures:",
                    show,
                )
            case "unrouted":
                worker = command("worker", "MODULE:BUS")
                return f"{subject} is unrouted.{rest} Start an agent that takes it:", (worker,)
            case "published":
                return f"{subject} is under way.{rest} To see how far it is:", show
    if not due:
        return "To see them:", show
    subject = f"The undo of {listed(due, _NAMED)}"
    if task["ending"] == "halting" or task["is_cleaning_up"]:
        return f"{subject} begins once its handlers have stopped and cleaned up.", show
    if children := await connection.fetchval(sql.ending_children, task["task_id"], _NAMED + 1):
        text = f"{subject} is held up until its children have cleaned up and been undone: {listed(children, _NAMED)}."
        return text, (command("explain", children[0]),)
    return f"{subject} is due. Any worker publishes the next message by itself; so does a sweep:", (command("sweep"),)
