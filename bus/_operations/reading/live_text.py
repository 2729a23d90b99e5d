"""Follows the text that handlers stream while they run."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model.errors import no_such_task
from postbus._operations.reading.statuses import OUTCOMES

sql = Statements(__file__)

_SHORTEST_PAUSE = 0.04
_LONGEST_PAUSE = 0.25


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of the text that one handler streams under one name.

    attempt   counts the handler's runs from 1: retries, and also those after a crash or a wait
    restarts  the text that you already got for this message_id, agent, key and name is void; replace it
    """

    message_id: str
    agent: str
    key: str
    name: str
    attempt: int
    text: str
    restarts: bool


class Look(NamedTuple):
    status: str  # of the task
    chunks: list[Chunk]  # since the last look


class Follower:
    """One watcher's place in a task's chunks."""

    def __init__(self, db: Database, task_id: str, tenant: str | None = None) -> None:
        self._db = db
        self._task_id = task_id
        self._tenant = tenant
        self._cursors = "{}"
        self._versions: dict[tuple[int, str], tuple[int, int]] = {}  # of each text: the run, and its restarts

    async def look(self) -> Look:
        ((status, self._cursors, rows),) = await self._db.fetch(
            sql.new_chunks, self._task_id, self._cursors, self._tenant
        )
        if status is None:
            raise no_such_task(self._task_id)
        chunks = []
        for delivery_id, message_id, agent, key, name, run, count, text in rows:
            version = run, count
            if version < self._versions.setdefault((delivery_id, name), version):
                continue  # a last write of the worker that lost the delivery
            restarts = self._versions[delivery_id, name] != version
            self._versions[delivery_id, name] = version
            place = {"message_id": message_id, "agent": agent, "key": key, "name": name}
            chunks.append(Chunk(**place, attempt=run, text=json.loads(text), restarts=restarts))
        return Look(status, chunks)

    async def until_ended(self) -> AsyncIterator[Chunk]:
        pause = _SHORTEST_PAUSE
        while True:
            status, chunks = await self.look()
            for chunk in chunks:
                yield chunk
            if status in OUTCOMES:
                return
            pause = _SHORTEST_PAUSE if chunks else min(pause * 1.2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
