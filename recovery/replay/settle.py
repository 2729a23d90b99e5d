"""Records what became of a step that is unsafe to repeat, and lets its delivery go on."""

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound, PostbusError
from postbus._model.json_text import json_value
from postbus.recovery._results import Replay
from postbus.recovery._wording import command, quoted, settle_commands
from postbus.recovery.replay.deliveries import replay_in
from postbus.recovery.replay.reopening import NeedsDeadline
from postbus.recovery.replay.selection import Selection

# After a corrected payload, the step knows the old message and its delivery the new one.
_STARTED = """
SELECT d.*, s.name FROM (
    SELECT id, message_id, task_id, agent, key FROM postbus._deliveries
    UNION ALL
    SELECT delivery_id, message_id, task_id, agent, key FROM postbus._withdrawn WHERE reason = 'timed_out'
) d JOIN postbus._steps s ON s.delivery_id = d.id AND s.status = 'started'
WHERE $1 IN (d.message_id, s.message_id) AND d.agent = coalesce($2, d.agent) AND d.key = coalesce($3, d.key)
ORDER BY s.position
"""
_STEP = "delivery_id = $1 AND name = $2 AND status = 'started'"
_STORE = (
    f"UPDATE postbus._steps SET status = 'done', result = $3, finished_at = postbus._now() WHERE {_STEP} RETURNING 1"
)
_DELETE = f"DELETE FROM postbus._steps WHERE {_STEP} RETURNING 1"
_OTHERS = "SELECT name FROM postbus._steps WHERE delivery_id = $1 AND status = 'started' ORDER BY position"
_LOG = "INSERT INTO postbus._task_log (task_id, event, detail) SELECT $1, 'settled', $2 WHERE $1::text IS NOT NULL"


async def settle(
    db: Database, message_id: str, step: str, *, result: str | None, agent: str | None = None, key: str | None = None
) -> Replay:
    """`result` is the JSON that the step would have returned, or None if it took no effect."""
    selection = Selection(message_id=message_id, agent=agent, key=key)
    checks.text("The step's name", step)
    text = None if result is None else json_value("The result", result)

    async def work(connection: Connection) -> Replay:
        await selection.named_tasks(connection)
        found = _the_one(await connection.fetch(_STARTED, message_id, agent, key), message_id, step)
        # The lock keeps claims away until the step is settled.
        held = await connection.fetchrow("SELECT * FROM postbus._deliveries WHERE id = $1 FOR UPDATE", found["id"])
        if held and held["state"] == "running":
            raise PostbusError(
                f"{found['agent']} is running this message on worker {held['worker']}, so step {step!r} may yet "
                "finish. Wait for it or, if that worker has died, run `postbus sweep` first."
            )
        change = (_DELETE, found["id"], step) if text is None else (_STORE, found["id"], step, text)
        if not await connection.fetchval(*change):
            raise NotFound(f"Step {step!r} has just finished, or someone else has settled it.")
        verdict = "not done" if text is None else "done"
        await connection.execute(_LOG, found["task_id"], f"step {step!r} of {found['agent']} was {verdict}")
        return await _go_on(connection, found, is_pending=held is not None and held["state"] != "dead")

    return await db.transact(work)


def _the_one(started: list[asyncpg.Record], message_id: str, step: str) -> asyncpg.Record:
    named = [row for row in started if row["name"] == step]
    if not named:
        others = ", ".join(repr(row["name"]) for row in started)
        raise NotFound(
            f"Message {message_id!r} has no step {step!r} whose outcome is unknown. "
            + (f"It has: {others}." if others else "`postbus explain TASK` lists those that need settling.")
        )
    if len(named) > 1:
        choices = "; ".join(f"--agent {quoted(row['agent'])} --key {quoted(row['key'])}" for row in named)
        raise InvalidInput(f"Several deliveries of that message have started {step!r}. Add one of: {choices}")
    return named[0]


async def _go_on(connection: Connection, delivery: asyncpg.Record, *, is_pending: bool) -> Replay:
    message_id, agent, key = delivery["message_id"], delivery["agent"], delivery["key"]
    notes = [
        f"The outcome of step {name!r} is unknown too. Run one of:\n  "
        + "\n  ".join(settle_commands(message_id, name, agent, key))
        for (name,) in await connection.fetch(_OTHERS, delivery["id"])
    ]
    if is_pending:
        notes.append("The delivery is pending, and runs in its turn.")
    elif notes:
        notes.append(f"If a check= will settle the rest: {command('replay', message=message_id, agent=agent)}")
    else:
        try:
            return await replay_in(connection, Selection(message_id=message_id, agent=agent, key=key))
        except NeedsDeadline as refusal:
            notes.append(str(refusal))
    return Replay(deliveries=(), reopened=(), notes=tuple(notes), dry_run=False)
