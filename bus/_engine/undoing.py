"""`ctx.undoing`: what became of the step that an undo message makes up for."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._engine import left_threads
from postbus._model.addressing import UNDO
from postbus._model.errors import Reject
from postbus._model.rows import Claimed

sql = Statements(__file__)


@dataclass(frozen=True)
class Undoing:
    """The step whose `undo=` message is being handled.

    status           "done"; "failed", if it raised; or "unknown", if it was about to begin or had begun, and nothing
                     more is stored. An unsafe step that raised is "unknown" too, as it may have had its effect.
    result           as plain JSON, or None unless it is done
    idempotency_key  what `ctx.idempotency_key(name)` gave the step
    """

    name: str
    status: Literal["done", "failed", "unknown"]
    result: Any
    idempotency_key: str


async def undoing_of(db: Database, claim: Claimed, *, awaits_thread: bool = False) -> Undoing | None:
    """With `awaits_thread`, it raises Reject if a thread of the step runs on for too long."""
    if claim.message_id.startswith(UNDO):
        for name, status, result, key, delivery_id in await db.fetch(sql.undone_step, claim.message_id, claim.task_id):
            lock = left_threads.lock(delivery_id, left_threads.undo_of(name))
            if awaits_thread and not await left_threads.have_ended(db, lock):
                raise Reject(left_threads.overtaking(f"Step {name!r}", "its undo"))
            return Undoing(name, status, None if result is None else json.loads(result), key)
    return None
