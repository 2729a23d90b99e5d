"""What a replay has to say: why it ran nothing, and what still stands in the way of what it ran."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._remedies import replay_options
from postbus.recovery._wording import command, counted, settle_commands
from postbus.recovery.replay import clean_ups, entries, order
from postbus.recovery.replay.selection import Selection

sql = Statements(__file__)


async def left_out(connection: Connection, selection: Selection, covered: Sequence[asyncpg.Record]) -> list[str]:
    """For a replay or a discard that has found less than its caller may think."""
    if selection.only is not None:
        count = len(set(selection.only) - {row["ref"] for row in covered})
        return [f"Left alone: {counted(count, 'delivery')} that changed after the listing."] if count else []
    if selection.failed:
        others = await replace(selection, failed=False).find(connection)
        if ended := await connection.fetchval(sql.in_timed_out_tasks, [row["id"] for row in others]):
            return [
                f"Left out: {counted(len(ended), 'dead letter')} of tasks that timed out, such as {ended[0]!r}. "
                "Name such a task to replay it with a new deadline, or to discard them."
            ]
    return []


def delivered_already(row: asyncpg.Record) -> str:
    return (
        f"{row['agent']} already has message {row['message_id']!r} under the key {row['key']!r}, so its dead "
        f"letter stays. To remove it: {command('discard', message=row['message_id'], agent=row['agent'])}"
    )


async def nothing_to_run(
    connection: Connection, selection: Selection, idle_task_ids: list[str], from_step: str | None
) -> list[str]:
    matching = " that matches the filters" if selection.is_filtered else ""
    if selection.message_id is not None:
        return [f"Message {selection.message_id!r} has no dead letter{matching}."]
    if not selection.task_ids:
        return [f"There is no dead letter{matching} that can run."]
    notes = []
    for task_id, status in await connection.fetch(sql.task_statuses, idle_task_ids):
        if status == "cancelled":
            notes.append(f"Task {task_id!r} was cancelled, which is final.")
        else:
            notes.append(f"Task {task_id!r} has no dead letter{matching}, and stays {status}.")
        if from_step is not None:
            notes[-1] += f" To run it from that step as a new task: {command('fork', task_id, from_step=from_step)}"
    return notes


async def divergences(connection: Connection, ids: list[int]) -> list[str]:
    rows, notes = await connection.fetch(sql.divergences, ids), []
    outlines = await entries.outlines(connection, [row["id"] for row in rows])
    for delivery_id, message_id, agent, error in rows:
        choices = [
            command("replay", message=message_id, agent=agent, **each)
            for each in replay_options(error)
            if each and is_admitted(outlines[delivery_id], each, error)
        ]
        notes.append(
            f"{agent} strayed from its stored steps, and stops again unless its code has been mended."
            + "".join(f"\n  {line}" for line in choices).replace("\n", " If it does:\n", 1)
        )
    return notes


def doubt_about(outline: entries.Outline, options: dict[str, Any], error: str | None) -> clean_ups.Doubt | None:
    """For a replay with these options of `postbus replay`."""
    whole = "payload" in options
    plan = outline.for_replay(options.get("from_step"), whole=whole)
    return clean_ups.in_replay(outline, plan, keep_steps="keep_steps" in options, error=error, has_new_keys=whole)


def is_admitted(outline: entries.Outline, options: dict[str, Any], error: str | None = None) -> bool:
    return not (outline.for_replay(options.get("from_step")).barring or doubt_about(outline, options, error))


async def stopped_handlers(connection: Connection, ids: list[int]) -> list[str]:
    outlines = await entries.outlines(connection, ids)
    return list(dict.fromkeys(filter(None, map(clean_ups.after_a_halt, outlines.values()))))


async def answers_kept(connection: Connection, ids: list[int]) -> list[str]:
    return [
        f"The answer to {agent}'s question {prompt!r} was given for the old payload, and now counts for the new one."
        for agent, prompt in (await connection.fetch(sql.answered_questions, ids) if ids else ())
    ]


async def obstacles(connection: Connection, ids: list[int]) -> list[str]:
    if not ids:
        return []
    notes = []
    for task_id, message_id, step, agent, key in await connection.fetch(sql.steps_of_unknown_outcome, ids):
        # The run that this replay starts would outdate a ref.
        choices = [command("explain", task_id)] if task_id else settle_commands(message_id, step, agent, key, None)
        notes.append(
            f"The outcome of {agent}'s step {step!r} is unknown, so it fails again unless the step has a check=. "
            "Find out whether it took effect, then settle it:\n  " + "\n  ".join(choices)
        )
    failures = await connection.fetch(sql.stored_failures, ids)
    outlines = await entries.outlines(connection, [row["id"] for row in failures])
    for delivery_id, message_id, agent, step, kind, status in failures:
        what = f"wait {step!r} timed out" if status == "timed_out" else f"{kind} {step!r} failed"
        notes.append(f"{agent}'s {what}, and that outcome is reused.")
        if is_admitted(outlines[delivery_id], {"from_step": step}):
            afresh = command("replay", message=message_id, agent=agent, from_step=step)
            notes[-1] += f" If it fails again, {'run it' if kind == 'step' else 'wait'} afresh with: {afresh}"
    callees = await connection.fetch(sql.dead_callees, ids)
    overtaken = await order.overtaken(connection, [row["id"] for row in callees], [])
    for callee_id, caller, callee, request, task_id in callees:
        both = command("replay", task_id) if task_id else command("replay", failed=True)
        remedy = "Newer messages have gone ahead of that one." if callee_id in overtaken else f"To replay both: {both}"
        notes.append(
            f"{caller} asked {callee}, whose dead letter {request!r} is left out, so the same ask fails again. "
            + remedy
        )
    for caller, message_id in await connection.fetch(sql.dead_callers, ids):
        notes.append(
            f"{caller} asked for this and stays a dead letter. For it to get the reply: "
            + command("replay", message=message_id, agent=caller)
        )
    for agent, task_id in await connection.fetch(sql.dead_joiners, ids):
        notes.append(
            f"{agent} waited for this and stays a dead letter. For it to wait again: {command('replay', task_id)}"
        )
    for (task_id,) in await connection.fetch(sql.paused_tasks, ids):
        notes.append(f"Task {task_id!r} is paused, so nothing runs yet. See: {command('explain', task_id)}")
    if agents := [agent for (agent,) in await connection.fetch(sql.agents_without_worker, ids)]:
        names = ", ".join(agents)
        notes.append(f"No running worker takes this for {names}. Start one, as in: postbus worker MODULE:BUS")
    return notes
