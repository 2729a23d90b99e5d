"""Records what became of a step that is unsafe to repeat, or corrects that, and lets its delivery go on."""

from dataclasses import replace

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound, PostbusError
from postbus._model.json_text import json_value
from postbus._model.schemas import misfit, wanted
from postbus._operations import audit
from postbus.recovery._results import Replay
from postbus.recovery._wording import UNDER_WAY, command, instant, listed, quoted, settle_commands
from postbus.recovery.replay import clean_ups, entries
from postbus.recovery.replay.deliveries import replay_in
from postbus.recovery.replay.options import Options
from postbus.recovery.replay.selection import Selection
from postbus.recovery.replay.trees import reopening

sql = Statements(__file__)

_RECORDED = 2000  # characters of a result


async def settle(
    db: Database,
    message_id: str,
    step: str,
    *,
    result: str | None,
    agent: str | None = None,
    key: str | None = None,
    unchecked: bool = False,
    ref: str | None = None,
    tenant: str | None = None,
) -> Replay:
    """`result` is the JSON that the step would have returned, or None if it took no effect.

    With `ref`, it refuses any other attempt or result than the one that had it.
    """
    selection = Selection(message_id=message_id, agent=agent, key=key, tenant=tenant)
    text = None if result is None else json_value("The result", result)

    async def work(connection: Connection) -> Replay:
        await reopening.hold_off_halting(connection)
        found = await to_settle(connection, selection, step)
        # The lock keeps claims away until the step is settled, and a replay from restoring a withdrawn delivery.
        delivery = await connection.fetchrow(sql.lock_delivery, found["id"])
        if delivery is None:
            await connection.execute(sql.lock_tasks, [found["task_id"]])
        elif delivery["state"] == "running":
            worker = "a worker" if tenant else f"worker {delivery['worker']}"
            raise PostbusError(
                f"{found['agent']} is running this message on {worker}, so step {step!r} may yet "
                "finish or be used. Wait for it or, if that worker has died, run `postbus sweep` first."
            )
        if await to_settle(connection, selection, step) != found:
            raise PostbusError(f"Step {step!r} or its delivery has just changed. Look again before you settle it.")
        if ref not in (None, found["ref"]):
            raise PostbusError(_has_changed(found))
        if found["status"] != "started" and text is None:
            raise PostbusError(_is_settled(found))
        if text is not None and not unchecked:
            _check_type(found, text)
        notes = await _store(connection, found, text)
        after = await _go_on(connection, found, delivery["state"] if delivery else None, tenant)
        return replace(after, notes=(*notes, *after.notes))

    return await db.transact(work)


async def to_settle(connection: Connection, selection: Selection, step: str) -> asyncpg.Record:
    """The step whose outcome is unknown or can be corrected, with its delivery."""
    checks.text("The step's name", step)
    await selection.named_tasks(connection)
    rows = await connection.fetch(sql.steps_to_settle, selection.message_id, selection.agent, selection.key)
    named = [row for row in rows if row["name"] == step]
    if not named:
        raise NotFound(
            f"Message {selection.message_id!r} has no step {step!r} whose outcome is unknown or can be corrected. "
            + (
                f"It has: {listed([row['name'] for row in rows], 50)}."
                if rows
                else "`postbus explain TASK` lists those that need settling."
            )
        )
    # A step that someone has settled never makes an unknown one ambiguous.
    named = [row for row in named if row["status"] == "started"] or named
    if len(named) > 1:
        choices = "; ".join(f"--agent {quoted(row['agent'])} --key {quoted(row['key'])}" for row in named)
        raise InvalidInput(f"Several deliveries of that message have started {step!r}. Add one of: {choices}")
    return named[0]


def _standing(step: asyncpg.Record) -> str:
    if step["status"] == "started":
        return f"began at {instant(step['started_at'])}, with an unknown outcome"
    if step["status"] == "not done":
        return f"was settled as not done by {step['actor']}"
    return f"was settled as done by {step['actor']}" if step["actor"] else "has finished"


def _has_changed(step: asyncpg.Record) -> str:
    return (
        f"Step {step['name']!r} has been settled, or its delivery has run or ended, since it was shown to you. So "
        f"nothing was changed. It {_standing(step)}. Look again, in the dashboard or with `postbus explain`."
    )


def _is_settled(step: asyncpg.Record) -> str:
    correct, _ = settle_commands(step["message_id"], step["name"], step["agent"], step["key"], step["ref"])
    text = f"Step {step['name']!r} {_standing(step)}, so nothing was changed."
    if step["status"] == "not done":
        return f"{text} If it took effect after all: {correct}"
    return (
        f"{text} To correct its result: {correct}\n"
        f"If it took no effect after all, replay its dead letter with --repeat {quoted(step['name'])}."
    )


def _check_type(step: asyncpg.Record, text: str) -> None:
    if fault := misfit(step["schema"], text):
        raise InvalidInput(
            f"Step {step['name']!r} returns {wanted(step['schema'])}, and this result does not fit: {fault}. "
            "Nothing was settled. If the code has changed that type since the step began, add --unchecked."
        )


async def _store(connection: Connection, step: asyncpg.Record, text: str | None) -> list[str]:
    delivery_id, name, notes = step["id"], step["name"], []
    if step["status"] == "started":
        await connection.execute(sql.forget_stored_error, delivery_id, name)
    elif step["status"] == "not done":
        await connection.execute(sql.bring_step_back, delivery_id, name)
        await connection.execute(sql.unplace_if_displaced, delivery_id, name)
        notes = [f"Step {name!r} had been settled as not done. It had not begun again, and now will not."]
    elif text != step["result"]:
        notes = await _drop_what_followed(connection, step)
    if text is None:
        await connection.execute(sql.forget_not_done, delivery_id, name)
        await connection.execute(sql.mark_not_done, delivery_id, name, audit.actor())
        await connection.execute(sql.set_step_aside, delivery_id, name)
        if step["withdrawn"]:
            notes = [f"{UNDER_WAY} If it does, settle again with --result."]
    else:
        await connection.execute(sql.store_result, delivery_id, name, text, audit.actor())
    details = {
        "message": step["message_id"],
        "agent": step["agent"],
        "step": name,
        "took_effect": text is not None,
        "result": text and text[:_RECORDED],
        "was": step["result"] and step["result"][:_RECORDED],
    }
    if step["task_id"] is None:
        (details["tenant"],) = (await audit.tenants_of(connection, [step["message_id"]])).values()
    await audit.record(connection, "settled", {step["task_id"]: details})
    return notes


async def _drop_what_followed(connection: Connection, step: asyncpg.Record) -> list[str]:
    outline = (await entries.outlines(connection, [step["id"]]))[step["id"]]
    plan = outline.for_new_result(step["name"])
    if plan.barring:
        raise PostbusError(
            f"Step {step['name']!r} is within {plan.barring[0]['name']!r}, which has finished and is unsafe to "
            "repeat, so no run would read another result."
        )
    doubt = clean_ups.spare(outline, plan)
    dropped = [row["name"] for row in plan.going if row["is_shown"]]
    note = f"This replaces the result that step {step['name']!r} had."
    note += f" What came after it runs again: {listed(dropped, 50)}." if dropped else ""
    if doubt:
        kept = listed([row["name"] for row in doubt.steps], 50)
        note += f" The clean-up with {kept} has happened, so the handler stops if it now goes on without that."
    await connection.execute(sql.wake_delivery, step["id"])
    return [note, *await entries.carry_out(connection, {step["id"]: plan})]


async def _go_on(connection: Connection, step: asyncpg.Record, state: str | None, tenant: str | None) -> Replay:
    message_id, agent, key = step["message_id"], step["agent"], step["key"]
    notes = [
        f"The outcome of step {name!r} is unknown too. Run one of:\n  "
        + "\n  ".join(settle_commands(message_id, name, agent, key, ref))
        for name, ref in await connection.fetch(sql.started_steps_of_delivery, step["id"])
    ]
    if step["withdrawn"] not in (None, "timed_out"):
        notes.append("Its delivery was withdrawn, so this is only for the record.")
    elif state not in (None, "dead"):
        notes.append("The delivery is pending, and runs in its turn.")
    elif notes:
        notes.append(f"If a check= will settle the rest: {command('replay', message=message_id, agent=agent)}")
    else:
        selection = Selection(message_id=message_id, agent=agent, key=key, tenant=tenant)
        replayed = await replay_in(connection, selection, Options())
        if replayed.needs and "deadline" not in replayed.needs:
            again = command("replay", message=message_id, agent=agent)
            return replace(replayed, notes=(*replayed.notes, f"The command to add that to: {again}"))
        return replayed
    return Replay(deliveries=(), reopened=(), notes=tuple(notes), dry_run=False)
