"""Prunes from time to time. One sweeper does each pass, so a hundred of them cost no more than one."""

import asyncio
import logging
from datetime import timedelta

import asyncpg

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model.errors import DatabaseUnavailable
from postbus.recovery._wording import counted
from postbus.recovery.prune.passes import prune

sql = Statements(__file__)
log = logging.getLogger("postbus")

_POLL = 2.0
_REST_AFTER_ERROR = 60.0
_ABANDONED_AFTER = timedelta(seconds=30)


async def keep_pruning(db: Database, retention: timedelta) -> None:
    """Runs until cancelled."""

    async def note_progress(_: int) -> None:
        await db.fetch(sql.continue_retention_pass)

    every = min(max(retention / 24, timedelta(seconds=1)), timedelta(hours=1))
    while True:
        try:
            if await db.fetch_once(sql.begin_retention_pass, every, min(every, _ABANDONED_AFTER)):
                pruned = await prune(db, retention, on_batch=note_progress)
                await db.fetch(sql.end_retention_pass)
                if pruned.tasks or pruned.messages:
                    tasks, messages = counted(pruned.tasks, "task"), counted(pruned.messages, "message")
                    log.info("Retention removed %s and %s.", tasks, messages)
        except DatabaseUnavailable:
            pass
        except asyncpg.PostgresError:
            log.exception("Retention failed. It will be tried again.")
            await asyncio.sleep(_REST_AFTER_ERROR)
        await asyncio.sleep(min(every.total_seconds(), _POLL))
