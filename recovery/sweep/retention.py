"""Prunes from time to time. The sweepers take turns, so a hundred of them cost no more than one."""

import asyncio
import logging
from datetime import timedelta

import asyncpg

from postbus._db.database import Database
from postbus._model.errors import DatabaseUnavailable
from postbus.recovery._wording import counted
from postbus.recovery.prune.passes import prune

log = logging.getLogger("postbus")

_POLL = 2.0
_REST_AFTER_ERROR = 60.0
_ABANDONED_AFTER = timedelta(seconds=30)

# A pass whose sweeper died or stopped is taken up soon. Should two overlap, they only share the work.
_TAKE_TURN = """
INSERT INTO postbus._prune_progress AS last (active_at, finished_at)
SELECT now, '-infinity' FROM postbus._now() now
WHERE NOT EXISTS (
    SELECT FROM postbus._prune_progress WHERE finished_at > now - $1::interval OR active_at > now - $2::interval)
ON CONFLICT (only_row) DO UPDATE SET active_at = excluded.active_at
WHERE last.active_at <= excluded.active_at - $2::interval
RETURNING true
"""
_STILL_AT_IT = "UPDATE postbus._prune_progress SET active_at = postbus._now()"
_FINISHED = "UPDATE postbus._prune_progress SET finished_at = postbus._now()"


async def keep_pruning(db: Database, retention: timedelta) -> None:
    """Runs until cancelled."""
    every = min(max(retention / 24, timedelta(seconds=1)), timedelta(hours=1))
    while True:
        try:
            if await db.fetch_once(_TAKE_TURN, every, min(every, _ABANDONED_AFTER)):
                await _one_pass(db, retention)
        except DatabaseUnavailable:
            pass
        except asyncpg.PostgresError:
            log.exception("Retention failed. It will be tried again.")
            await asyncio.sleep(_REST_AFTER_ERROR)
        await asyncio.sleep(min(every.total_seconds(), _POLL))


async def _one_pass(db: Database, retention: timedelta) -> None:
    async def on_batch(_: int) -> None:
        await db.fetch(_STILL_AT_IT)

    pruned = await prune(db, retention, on_batch=on_batch)
    await db.fetch(_FINISHED)
    if pruned.tasks or pruned.messages:
        log.info("Retention removed %s and %s.", counted(pruned.tasks, "task"), counted(pruned.messages, "message"))
