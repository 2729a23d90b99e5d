"""Explains how a task ended, and whether it can go on or be done again."""

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._results import Finding
from postbus.recovery._wording import UNDER_WAY, command, excerpt, instant, listed
from postbus.recovery.explain.dead import OVERTAKEN, DeadLetters
from postbus.recovery.explain.effects import what_stands
from postbus.recovery.replay import clean_ups
from postbus.recovery.replay.admission import repeat_warning

sql = Statements(__file__)

_UNDONE = "That sets its undo going, so it cannot be reopened."


async def ending(connection: Connection, task: asyncpg.Record, others: list[Finding]) -> Finding:
    task_id, outcome, at = task["task_id"], task["outcome"], instant(task["finished_at"])
    if outcome == "completed":
        return Finding(kind=outcome, text=f"It completed at {at}.{_later_halt(task)}", commands=())
    if task["ending_ancestor"] and (
        outcome == "timed_out" or (outcome == "cancelled" and task["halted_by"] != task_id)
    ):
        return await _by_ancestor(connection, task)
    dead = await DeadLetters.read(connection, task_id=task_id)
    if outcome == "timed_out" and not task["is_final"]:
        return _timed_out(task, dead)
    if outcome == "timed_out":
        text = f"Its deadline passed at {instant(task['deadline'])}. {_UNDONE}"
    elif outcome == "cancelled":
        cause = "" if task["halted_by"] in (None, task_id) else f" with its ancestor {task['halted_by']!r}"
        text = f"It was cancelled{cause} at {at}, which is final."
    else:
        text = f"A handler ended it with ctx.fail at {at}:\n{excerpt(task['error'])}\n"
        if task["is_undone"]:
            text += _UNDONE
        elif task["is_final"]:
            text += f"Its ancestor {task['ending_ancestor']!r} has ended too, so it cannot be reopened."
        elif dead.rows and dead.forks:
            text += "It has dead letters."
        elif dead.rows:
            replay = command("replay", task_id, deadline="1h" if task["is_overdue"] else None)
            if any(replay in finding.commands for finding in others):
                return Finding(kind=outcome, text=f"{text}Replaying its dead letters reopens it:", commands=(replay,))
            return Finding(kind=outcome, text=f"{text}Mending its dead letters reopens it.", commands=())
        else:
            text += "It has no dead letter, so a replay has nothing to run."
    if task["is_undone"] and task["ending"] and not dead.forks:
        return Finding(kind=outcome, text=f"{text} Let the undo finish before you start the job again.", commands=())
    if stands := await what_stands(connection, task_id):
        text += f" {stands}"
    if dead.forks:
        return Finding(kind=outcome, text=f"{text} {dead.forks.warning()}", commands=(dead.forks.explain,))
    ((unsafe, is_running),) = await connection.fetch(sql.unsafe_steps_begun, task_id)
    if unsafe:
        text += (
            f" Do not simply start the job again: that would repeat {listed(unsafe, 10)}, which took effect or may "
            f"have. {f'{UNDER_WAY} ' if is_running else ''}To see how far it got:"
        )
        return Finding(kind=outcome, text=text, commands=(command("show", task_id),))
    if stands or await connection.fetchval(sql.has_running_handler, task_id):
        text += (
            " A new start would do all of it again, so use `postbus publish --start` only if that does no harm."
            if stands
            else " A handler is still running, and its step may yet finish. Do not start the job again yet."
        )
        return Finding(kind=outcome, text=f"{text} To see how far it got:", commands=(command("show", task_id),))
    tenant = task["tenant"] or None
    again = command("publish", "TYPE", "JSON", start=True, tenant=tenant)
    if first := await connection.fetchrow(sql.first_message, task_id):
        topic = None if first["topic"] == first["type"] else first["topic"]
        key = None if first["key"] == task_id else first["key"]
        address = {"topic": topic, "to": first["recipient"], "key": key, "tenant": tenant}
        again = command("publish", first["type"], first["payload"], start=True, **address)
    return Finding(kind=outcome, text=f"{text} To do the job again as a new task:", commands=(again,))


def _later_halt(task: asyncpg.Record) -> str:
    if not task["halt"]:
        return ""
    cause = "" if task["halted_by"] == task["task_id"] else f" with its ancestor {task['halted_by']!r}"
    return f" What was outstanding of it {'timed out' if task['halt'] == 'timed_out' else 'was cancelled'}{cause}."


async def _by_ancestor(connection: Connection, task: asyncpg.Record) -> Finding:
    """Only the ancestor can be reopened, so the remedy is its own."""
    ancestor_id = task["ending_ancestor"]
    (ancestor,) = await connection.fetch(sql.task, ancestor_id)
    text = f"It ended at {instant(task['finished_at'])}:\n{excerpt(task['error'] or task['outcome'])}\n"
    explain = command("explain", ancestor_id)
    if task["halt"] == ancestor["halt"] == "timed_out" and not ancestor["is_final"]:
        own = _timed_out(ancestor, await DeadLetters.read(connection, task_id=ancestor_id))
        text += f"It cannot go on without its ancestor {ancestor_id!r}, which timed out.\n{own.text}"
        return Finding(kind="timed_out", text=text, commands=(*own.commands, explain), task_id=ancestor_id)
    text += f"It cannot go on, as its ancestor {ancestor_id!r} was stopped. To see what can be done there:"
    return Finding(kind=task["outcome"], text=text, commands=(explain,), task_id=ancestor_id)


def _timed_out(task: asyncpg.Record, dead: DeadLetters) -> Finding:
    text = f"Its deadline passed at {instant(task['deadline'])}. "
    if dead.forks:
        return Finding(kind="timed_out", text=text + dead.forks.warning(), commands=(dead.forks.explain,))
    obstacles = []
    if dead.stopping:
        obstacles.append(f"{dead.stopping[0]['agent']} is still stopping, and until then it cannot be reopened.")
    if dead.cleaned_up:
        obstacles.append(f"{dead.cleaned_up}\nA replay needs a new --deadline too.")
    if barring := dead.barring_all:
        obstacles.append(f"In a replay with a new --deadline, {repeat_warning(barring)}")
    if obstacles:
        return Finding(kind="timed_out", text=text + " ".join(obstacles), commands=(command("show", task["task_id"]),))
    text += f"{OVERTAKEN} " if dead.overtaken else ""
    replay = command("replay", task["task_id"], deadline="1h", out_of_order=bool(dead.overtaken))
    if steps := next(filter(None, map(clean_ups.at_the_end, dead.outlines.values())), None):
        text += (
            f"{steps[0]['agent']} had run {listed([step['name'] for step in steps], 5)} in a clean-up by then. A new "
            "deadline takes it through that again, and restores nothing that it took back:"
        )
    else:
        text += "With a new deadline, it goes on where it stopped:"
    return Finding(kind="timed_out", text=text, commands=(replay,))
