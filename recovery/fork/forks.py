"""Forks a task. It reads the original in one snapshot, and writes the fork in one transaction."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.addressing import new_id
from postbus._model.declaration import Declaration
from postbus._model.errors import Conflict, InvalidInput, NotFound
from postbus._model.json_text import json_object
from postbus._operations import audit
from postbus.recovery._wording import counted, listed
from postbus.recovery.fork import refusals
from postbus.recovery.fork.copies import Copier
from postbus.recovery.fork.cut import Cut
from postbus.recovery.fork.original import Original
from postbus.recovery.fork.states import states_at
from postbus.recovery.replay.advice.forks import forks_of
from postbus.recovery.replay.options import Options

sql = Statements(__file__)


@dataclass(frozen=True, kw_only=True)
class Forked:
    """A fork. With `duplicate` it was made before, and stays as it was."""

    task_id: str
    duplicate: bool
    reused_steps: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


async def fork(
    db: Database,
    original_id: str,
    *,
    from_step: str | None = None,
    payload: str | None = None,
    type: str | None = None,
    task_id: str | None = None,
    repeat: Sequence[str] = (),
    agents: Mapping[str, Declaration] | None = None,
) -> Forked:
    """`payload` is JSON text for a new first message, and `type` its type if a message class wrote it.

    `agents` are needed only for a state that has changed since the step.
    """
    Options(from_step=from_step, repeat=repeat)  # raises as for a replay
    checks.text("The task id", original_id)
    fork_id = new_id() if task_id is None else checks.text("task_id", task_id)
    payload = None if payload is None else json_object("The payload", payload)
    digest = (
        payload
        and hashlib.sha256(json.dumps(json.loads(payload, parse_float=str), sort_keys=True).encode()).hexdigest()[:16]
    )
    request = {"from_task": original_id, "from_step": from_step, "new_message": digest}
    exists = partial(_exists, task_id=fork_id, request=request)
    if await db.in_snapshot(exists):
        return Forked(task_id=fork_id, duplicate=True)

    original = await db.in_snapshot(partial(Original.read, task_id=original_id))
    first = _first_message(original, type, payload, from_step)
    cut = Cut(original, from_step, has_new_message=payload is not None)
    if reasons := refusals.reasons(cut, repeat):
        raise InvalidInput(f"Task {original_id!r} was not forked. " + "\n".join(reasons))
    states = await states_at(db, cut, agents or {})

    async def write(connection: Connection) -> Forked:
        await connection.execute(sql.lock_id, fork_id)
        if await exists(connection):
            return Forked(task_id=fork_id, duplicate=True)
        await _refuse_erased(connection, original)
        notes = _notes(cut, repeat, await connection.fetchval(sql.status, original_id))
        if original.task["outcome"] != "completed" and (earlier := await forks_of(connection, original_id)):
            notes += (f"{earlier.text} This fork may repeat what was done there.",)
        await Copier(connection, cut, fork_id, first).write(states, repeat)
        await audit.record(connection, "forked", {fork_id: request | {"repeat": list(repeat) or None}})
        reused = (row["name"] for row in cut.kept_entries() if row["kind"] == "step")
        return Forked(task_id=fork_id, duplicate=False, reused_steps=tuple(dict.fromkeys(reused)), notes=notes)

    return await db.transact(write)


async def _exists(connection: Connection, task_id: str, request: Mapping[str, Any]) -> bool:
    if (row := await connection.fetchrow(sql.origin, task_id)) is None:
        return False
    stored = json.loads(row[0] or "{}")
    if any(stored.get(name) != value for name, value in request.items()):
        raise Conflict(f"The id {task_id!r} is that of another task or another fork. Pass a new one, or none.")
    return True


async def _refuse_erased(connection: Connection, original: Original) -> None:
    """The fork would bring back what was read before the erase."""
    if tenant := original.task["tenant"]:
        await connection.execute(sql.hold_off_erase, tenant)
        if not await connection.fetchval(sql.has_task, original.id, tenant, original.task["created_at"]):
            raise NotFound(f"Task {original.id!r} was not forked: it has just been erased or pruned.")


def _first_message(original: Original, type: str | None, payload: str | None, step: str | None) -> dict[str, Any]:
    if (stored := original.first_message()) is None:
        raise InvalidInput(f"The first message of task {original.id!r} is no longer stored. Start a new task.")
    if type not in (None, stored["type"]):
        raise InvalidInput(
            f"Task {original.id!r} began with a {stored['type']}, and the message is a {type}. Pass a "
            f"{stored['type']}, or start a new task."
        )
    first = dict(stored)
    if step is None:  # a corrected message is addressed to one agent alone
        address = original.messages[original.uncorrected(stored["message_id"])]
        first |= {"recipient": address["recipient"], "caused_by": None, "sender": None, "sender_key": None, "depth": 0}
        first["wants_reply"] = address["wants_reply"]
    if payload is not None:
        hook = "publish" if first["recipient"] is None else "send"
        first |= {"payload": payload, "untyped": type is None, "unchecked": hook, "dropped": None}
    return first


def _notes(cut: Cut, repeat: Sequence[str], status: str) -> tuple[str, ...]:
    original, first = cut.original, cut.original.first_message()
    copied = {*cut.messages, *original.replaced, first and original.uncorrected(first["message_id"])}
    left = [each for id, each in original.messages.items() if each["sender"] is None and id not in copied]
    notes = []
    if left:
        notes.append(
            f"The fork lacks {counted(len(left), 'message')} that came from outside later. Publish any it needs."
        )
    if kept := dict.fromkeys(name for _, name, _ in cut.unsafe_steps_taken_over() if name in repeat):
        notes.append(f"What {listed(kept, 10)} did before the step stands. --repeat only lets later work run it too.")
    if cut.restarted:
        notes.append(f"Children that had not completed start afresh: {len(cut.restarted):,}.")
    if original.task["outcome"] is None and status == "failed":
        notes.append(
            f"Task {original.id!r} has failed with a dead letter, whose replay would do what the fork does. To rule "
            "that out, and to publish any undos that it has stored, cancel it."
        )
    elif original.task["outcome"] is None:
        notes.append(
            f"Task {original.id!r} has not ended, and may yet do what the fork does. If it should not, cancel it."
        )
    return tuple(notes)
