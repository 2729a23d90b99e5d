"""All that an open bus holds on to."""

import asyncio

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._db.listener import ANSWERS, Listener
from postbus._db.watcher import Watcher
from postbus._engine.publish import Publisher

_ANSWERS = "SELECT id, a.* FROM unnest($1::text[]) id, postbus._answer(id) a"
# A task that is gone has ended too, with a null status.
_ENDINGS = """
SELECT id, t.status, t.error, (SELECT result FROM postbus._tasks WHERE task_id = id)
FROM unnest($1::text[]) id LEFT JOIN LATERAL (
    SELECT status, error FROM postbus.tasks WHERE task_id = id LIMIT 1
) t ON true
WHERE t.status IS NULL OR t.status IN ('completed', 'failed', 'cancelled', 'timed_out')
"""


class Connections:
    def __init__(self, dsn: Dsn) -> None:
        self.dsn = dsn
        self.loop = asyncio.get_running_loop()
        self.db = Database(dsn)
        self.queries = Database(dsn)  # for users' statements
        self.publisher = Publisher(self.db)
        self.listener = Listener(dsn)
        self.endings = Watcher(self.db, _ENDINGS)
        self._answers = Watcher(self.db, _ANSWERS)

    async def answer(self, request_id: str) -> asyncpg.Record:
        """Waits until the request has a reply, is a dead letter or is withdrawn."""
        self.listener.add(self._hear)
        return await self._answers.wait(request_id)

    def _hear(self, channel: str, _: str | None) -> None:
        if channel == ANSWERS:
            self._answers.nudge()

    async def close(self) -> None:
        try:
            await self.endings.close()
            await self._answers.close()
            await self.listener.close()
            await self.publisher.close()
        finally:
            self.db.close()
            self.queries.close()
