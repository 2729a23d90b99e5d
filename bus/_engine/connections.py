"""All that an open bus holds on to, and what it stores as it opens."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import asyncpg

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Dsn
from postbus._db.listener import ANSWERS, Listener
from postbus._db.statements import Statements
from postbus._db.watcher import Watcher
from postbus._engine import unknown_agents
from postbus._engine.publish import Publisher
from postbus._model.rows import Registration

sql = Statements(__file__)


class Connections:
    def __init__(self, dsn: Dsn) -> None:
        self.dsn = dsn
        self.loop = asyncio.get_running_loop()
        self.db = Database(dsn)
        self.queries = Database(dsn)  # for users' statements
        self.publisher = Publisher(self.db)
        self.listener = Listener(dsn)
        self.endings = Watcher(self.db, sql.task_endings)
        self._answers = Watcher(self.db, sql.answers)
        self._outside_answers = Watcher(self.db, sql.outside_answers)
        self.kept: dict[type, Any] = {}  # what higher layers hold while the bus is open; each has `aclose`

    async def answer(self, request_id: str) -> asyncpg.Record:
        """Waits until the request has a reply, is a dead letter or is withdrawn."""
        self.listener.add(self._hear)
        return await self._answers.wait(request_id)

    async def answer_to_stored(self, request_id: str) -> asyncpg.Record:
        """Like `answer`, for a request that was committed. It also ends if that is gone."""
        self.listener.add(self._hear)
        return await self._outside_answers.wait(request_id)

    async def answer_from_outside(self, request_id: str) -> asyncpg.Record:
        """Like `answer_to_stored`, for a caller that cannot count on a sweeper to fail an ask to an unknown agent."""
        with suppress(TimeoutError):
            async with asyncio.timeout(unknown_agents.TIME_TO_START):
                return await self.answer_to_stored(request_id)
        await self.db.retrying(lambda: unknown_agents.withdraw_requests(self.db, request_id))
        return await self.answer_to_stored(request_id)

    def _hear(self, channel: str, _: str | None) -> None:
        if channel == ANSWERS:
            self._answers.nudge()
            self._outside_answers.nudge()

    async def close(self) -> None:
        try:
            for each in self.kept.values():
                await each.aclose()
            await self.endings.close()
            await self._answers.close()
            await self._outside_answers.close()
            await self.listener.close()
            await self.publisher.close()
        finally:
            self.db.close()
            self.queries.close()


async def register(db: Database, agents: list[Registration]) -> None:
    """Stores agents for routing. It only adds types and subscriptions, so that old and new code can run together."""
    await db.fetch(sql.register_agents, json.dumps([agent._asdict() for agent in agents]), deadline=LONG_DEADLINE)
