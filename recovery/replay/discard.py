"""Gives deliveries up. They move to the `withdrawn` view, and their messages stay."""

from functools import partial
from typing import Any, NamedTuple

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._model.errors import InvalidInput
from postbus.recovery.replay.selection import Selection

_BATCH = 1000  # each mailbox costs a lock

_COLUMNS = "id, message_id, task_id, agent, key, type"
_LOCK_MAILBOXES = "SELECT postbus._lock_mailboxes(array(SELECT mailbox FROM postbus._deliveries WHERE id = ANY ($1)))"
_LOG = """
INSERT INTO postbus._task_log (task_id, event, detail)
SELECT task_id, 'discarded', count(*) || CASE count(*) WHEN 1 THEN ' delivery' ELSE ' deliveries' END
FROM postbus._deliveries WHERE id = ANY ($1) AND task_id IS NOT NULL GROUP BY task_id
"""


class Discarded(NamedTuple):
    message_id: str
    task_id: str | None
    agent: str
    key: str
    type: str


async def discard(db: Database, *, pending: bool = False, dry_run: bool = False, **selectors: Any) -> list[Discarded]:
    """Discards dead letters or, with `pending`, unfinished deliveries that are not running.

    `selectors` are the fields of a Selection.
    """
    selection = Selection(**selectors)
    if not (selection.task_ids or selection.message_id or (selection.agent if pending else selection.failed)):
        raise InvalidInput("Name what to discard: tasks, one message, all that failed, or an agent's pending mail.")
    await db.transact(selection.named_tasks)
    state = "state NOT IN ('dead', 'running')" if pending else "state = 'dead'"
    condition, arguments = selection.condition()
    select = f"SELECT {_COLUMNS} FROM postbus._deliveries d WHERE {state} AND {condition}"
    found = await db.fetch(f"{select} ORDER BY id", *arguments, deadline=LONG_DEADLINE)
    if dry_run:
        return [Discarded(*row[1:]) for row in found]

    async def withdraw(ids: list[int], connection: Connection) -> list[Discarded]:
        await connection.execute(_LOCK_MAILBOXES, ids)
        # Looked at again under lock: a replay or a worker may have taken some since.
        rows = await connection.fetch(
            f"{select} AND id = ANY (${len(arguments) + 1}) ORDER BY id FOR UPDATE", *arguments, ids
        )
        ids = [row["id"] for row in rows]
        await connection.execute(_LOG, ids)
        await connection.execute("SELECT postbus._withdraw_deliveries($1, 'discarded')", ids)
        return [Discarded(*row[1:]) for row in rows]

    discarded = []
    for start in range(0, len(found), _BATCH):
        discarded += await db.transact(partial(withdraw, [row["id"] for row in found[start : start + _BATCH]]))
    return discarded
