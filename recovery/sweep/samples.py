"""Records the bus's totals and backlog over time, for the dashboard's charts."""

import asyncio
import logging

import asyncpg

from postbus._db.database import Database
from postbus._model.errors import DatabaseUnavailable

log = logging.getLogger("postbus")

PERIOD = 10.0  # _take_sample ignores a call that comes much sooner after anyone's last


async def keep_sampling(db: Database) -> None:
    """Runs until cancelled. A missed sample is only a gap in a chart, so no failure ends it."""
    while True:
        try:
            await db.fetch_once("SELECT postbus._record_sample()")
        except (DatabaseUnavailable, asyncpg.PostgresError) as error:
            log.debug("No sample was taken: %s", error)
        await asyncio.sleep(PERIOD)
