"""Runs dead letters again. A replay is one transaction, and a preview is the same one, rolled back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields, replace
from datetime import datetime
from typing import Any

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import addressing
from postbus._model.errors import InvalidInput, NotFound
from postbus._model.json_text import json_object
from postbus._operations import audit
from postbus.recovery._results import Replay, Rerun
from postbus.recovery.replay import advice, entries, order
from postbus.recovery.replay.admission import Admission, addresses
from postbus.recovery.replay.options import Options
from postbus.recovery.replay.selection import Selection, by_task, listing, record
from postbus.recovery.replay.trees import reopening
from postbus.recovery.replay.trees.standing import Standing

sql = Statements(__file__)


async def replay(db: Database, **given: Any) -> Replay:
    """Takes the fields of a Selection and of Options."""
    options = Options(**{each.name: given.pop(each.name) for each in fields(Options) if each.name in given})
    selection = Selection(**given)
    if not (selection.task_ids or selection.failed or selection.message_id or selection.is_by_ref):
        raise InvalidInput("Name what to replay: tasks, one message, or all that failed.")
    if options.payload is not None:
        if selection.message_id is None:
            raise InvalidInput("A corrected payload is for one message; name it.")
        options = replace(options, payload=json_object("The payload", options.payload))

    async def work(connection: Connection) -> Replay:
        await (savepoint := connection.transaction()).start()
        result = await replay_in(connection, selection, options, may_refuse=not options.dry_run)
        if options.dry_run:
            await savepoint.rollback()
        return result

    return await db.transact(work)


async def replay_for_handler(db: Database, actor: str, delivery: tuple[str, str, str], out_of_order: bool) -> bool:
    """Unlike a person's replay, it never undoes a task's outcome. Returns False if the dead letter stays."""
    message_id, agent, key = delivery
    selection = Selection(message_id=message_id, agent=agent, key=key)

    async def work(connection: Connection) -> bool:
        is_over = await connection.fetchval(sql.is_over_for_handlers, *delivery)
        await (savepoint := connection.transaction()).start()
        try:
            done = await replay_in(connection, selection, Options(out_of_order=out_of_order))
        except NotFound:
            return True
        if done.reopened or is_over:
            await savepoint.rollback()
        return not await selection.find(connection)

    with audit.acting_as(actor):
        return await db.transact(work)


async def replay_in(
    connection: Connection, selection: Selection, options: Options, *, may_refuse: bool = False
) -> Replay:
    """Locks in the engine's order: mailboxes, deliveries, tasks."""
    named = await selection.named_tasks(connection)
    now: datetime = await connection.fetchval(sql.now)
    deadline = reopening.deadline_at(options.deadline, now)
    await reopening.hold_off_halting(connection)
    trees, notices = await reopening.timed_out_trees(connection, named if deadline else [])
    found = await selection.find(connection)
    await order.lock_mailboxes(connection, [row["id"] for row in found], trees, notices)
    dead = await selection.lock(connection, [row["ref"] for row in found])
    await reopening.hold_off_clean_ups(connection, trees)
    standing = await Standing.lock(connection, {*named, *(row["task_id"] for row in dead)}, now)

    admitted = Admission(selection, options, standing, named)
    await admitted.decide(connection, dead)
    if may_refuse:
        admitted.refuse_if_thwarted()
    await reopening.restore_withdrawn(connection, list(admitted.reopening))
    rows, notes, dropped = await _run_again(connection, admitted, options, selection.error, now)

    selected = {row["id"]: row for row in admitted.rows}
    of_task: dict[str | None, list[asyncpg.Record]] = {each: [] for each in admitted.reopening}
    of_task |= by_task(rows)
    going_on = dict.fromkeys(row["task_id"] for row in rows if not admitted.stays_halted(selected[row["id"]]))
    named_above = (task["task_id"] for each in going_on for task in standing.line(each) if task["task_id"] in named)
    touched = [
        standing.tasks[each]
        for each in going_on | admitted.reopening | dict.fromkeys(named_above)
        if each in standing.tasks
    ]
    deadlines = {task["task_id"]: deadline for task in touched if admitted.takes_deadline(task)}
    rerun = {row["task_id"] for row in dead if row["id"] in selected and not row["stopping"]}
    reopened, changes, about_children = await reopening.reopen(connection, touched, rerun, deadlines)
    for task in touched:
        of_task.setdefault(task["task_id"], [])
    await record(connection, "replayed", of_task, lambda task: _recorded(options, selection) | changes.get(task, {}))

    ids = [row["id"] for row in rows]
    notes = [*admitted.notes, *notes, *about_children]
    notes += await advice.left_out(connection, selection, [*dead, *admitted.rows])
    if not (admitted.needs or admitted.refusals) and (not rows or selection.task_ids):
        busy = {task["task_id"] for each in of_task for task in standing.line(each)}
        idle = [each for each in named if each not in busy]
        notes += await advice.nothing_to_run(connection, selection, idle, options.from_step)
    if not (options.named_steps or options.keep_steps or options.payload):
        notes += await advice.divergences(connection, ids)
    notes += await advice.stopped_handlers(connection, [id for id in ids if not admitted.stays_halted(selected[id])])
    notes += await advice.obstacles(connection, ids, selection.tenant)

    reused_by, dropped_by = (
        _names_by_delivery(await connection.fetch(sql.reused_steps, ids)),
        _names_by_delivery(dropped),
    )
    reruns = (
        Rerun(
            **listing(selected[row["id"]]) | {"message_id": row["message_id"], "key": row["key"]},
            reused_steps=reused_by.get(row["id"], ()),
            dropped_steps=dropped_by.get(row["id"], ()),
        )
        for row in rows
    )
    unsafe = entries.unsafe(step for plan in admitted.plans.values() for step in (*plan.spared, *plan.going))
    return Replay(
        deliveries=tuple(reruns),
        reopened=tuple(reopened),
        notes=tuple(notes),
        needs=tuple(admitted.needs),
        unsafe_steps=tuple(
            dict.fromkeys([*(step["name"] for step in (*admitted.barring, *unsafe)), *admitted.fallback_steps])
        ),
        clean_ups=tuple(dict.fromkeys(step["name"] for step in admitted.clean_ups)),
        overtaken=tuple(row["ref"] for row in admitted.overtaken),
        dry_run=options.dry_run,
    )


async def _run_again(
    connection: Connection, admitted: Admission, options: Options, error: str | None, now: datetime
) -> tuple[list[asyncpg.Record], list[str], list[asyncpg.Record]]:
    """Returns the deliveries that are now ready, notes, and the steps that were dropped."""
    ids = [row["id"] for row in admitted.rows]
    corrected = [row for row in admitted.rows if admitted.is_corrected(row)]
    if corrected and options.payload is not None:
        await _correct(connection, corrected, options.payload)
    asks = await connection.fetchval(sql.unanswered_waits, ids)  # by what the handler did, before any is dropped
    notes = await entries.carry_out(connection, admitted.plans)
    dropped = [step for plan in admitted.plans.values() for step in plan.going if step["is_shown"]]
    rows, doubles = await addresses(connection, ids)
    notes += map(advice.delivered_already, doubles)
    ids = [row["id"] for row in rows]
    await connection.execute(sql.make_ready, ids, [row["key"] for row in rows], [row["has_state"] for row in rows], now)
    await connection.execute(sql.drop_rests, ids)
    dropped += await connection.fetch(sql.drop_withdrawn_asks, ids, asks)
    await connection.execute(sql.renew_waits, ids, asks, now)
    if keeping := {row["id"] for row in admitted.rows if admitted.keeps_steps(row)}.intersection(ids):
        corrected_ids = [row["id"] for row in corrected if row["id"] in keeping]
        await entries.excuse(connection, list(keeping), corrected_ids, error)
        notes += await advice.answers_kept(connection, corrected_ids)
    await connection.execute(sql.notify_workers, ids)
    return rows, notes, dropped


async def _correct(connection: Connection, rows: list[asyncpg.Record], payload: str) -> None:
    """Messages never change, so a new one with the corrected payload takes the old one's place.

    Each agent gets a message addressed to it alone, so that no other subscriber ever sees it.
    """
    message_id = rows[0]["message_id"]
    for agent in sorted({row["agent"] for row in rows}):
        corrected_id = addressing.corrected_id(message_id)
        copy = await connection.fetchrow(sql.copy_message, message_id, corrected_id, payload, agent)
        if copy is None:
            raise NotFound(f"Message {message_id!r} is gone from postbus.outbox. Discard its dead letter.")
        own_ids = [row["id"] for row in rows if row["agent"] == agent]
        await connection.execute(sql.repoint_deliveries, own_ids, corrected_id)
        if copy["wants_reply"]:
            await connection.execute(sql.repoint_asks, message_id, corrected_id, copy["task_id"])


def _recorded(options: Options, selection: Selection) -> dict[str, Any]:
    given = {name: getattr(options, name) or None for name in ("from_step", "keep_steps", "repeat")}
    return given | {
        "out_of_order": bool(options.out_of_order) or None,
        "corrected": options.payload and selection.message_id,
    }


def _names_by_delivery(steps: Iterable[asyncpg.Record]) -> dict[int, tuple[str, ...]]:
    names = defaultdict(list)
    for step in sorted(steps, key=lambda step: step["position"]):
        names[step["delivery_id"]].append(step["name"])
    return {delivery_id: tuple(own) for delivery_id, own in names.items()}
