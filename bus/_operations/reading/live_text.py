"""Follows the text that handlers stream while they run."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from postbus._db.database import Database
from postbus._model.errors import no_such_task

_SHORTEST_PAUSE = 0.04
_LONGEST_PAUSE = 0.25
# One snapshot: a handler's chunks are written before it commits, so an ended task has no more to come.
# Only a delivery's own chunks commit in the order of their positions, so each has its own cursor.
# It hops through the index from one delivery's last chunk to the next's, and reads only what is new.
_LOOK = """
WITH RECURSIVE ends AS (
    (SELECT delivery_id, position FROM postbus._chunks WHERE task_id = $1
     ORDER BY delivery_id DESC, position DESC LIMIT 1)
    UNION ALL
    SELECT c.* FROM ends e, LATERAL (
        SELECT delivery_id, position FROM postbus._chunks WHERE task_id = $1 AND delivery_id < e.delivery_id
        ORDER BY delivery_id DESC, position DESC LIMIT 1) c
), fresh AS (
    SELECT c.*, run = max(run) OVER (PARTITION BY c.delivery_id, name) AS is_current
    FROM ends e, LATERAL (
        SELECT * FROM postbus._chunks WHERE task_id = $1 AND delivery_id = e.delivery_id
            AND position > coalesce(($2::jsonb ->> e.delivery_id::text)::bigint, 0) AND position <= e.position
        OFFSET 0) c
)
SELECT (SELECT status FROM postbus.tasks WHERE task_id = $1),
    (SELECT coalesce(jsonb_object_agg(delivery_id, position), '{}') FROM ends),
    array(SELECT ROW(delivery_id, message_id, agent, key, name, run, text) FROM fresh
        WHERE is_current ORDER BY position)
"""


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


class Follower:
    """One watcher's place in a task's chunks."""

    def __init__(self, db: Database, task_id: str) -> None:
        self._db = db
        self._task_id = task_id
        self._cursors = "{}"
        self._runs: dict[tuple[int, str], int] = {}

    async def look(self) -> tuple[str, list[Chunk]]:
        """The task's status, and the chunks since the last look."""
        ((status, self._cursors, rows),) = await self._db.fetch(_LOOK, self._task_id, self._cursors)
        if status is None:
            raise no_such_task(self._task_id)
        chunks = []
        for delivery_id, message_id, agent, key, name, run, text in rows:
            if run < self._runs.setdefault((delivery_id, name), run):
                continue  # a last write of the worker that lost the delivery
            restarts = self._runs[delivery_id, name] != run
            self._runs[delivery_id, name] = run
            place = {"message_id": message_id, "agent": agent, "key": key, "name": name}
            chunks.append(Chunk(**place, attempt=run, text=json.loads(text), restarts=restarts))
        return status, chunks

    async def until_ended(self) -> AsyncIterator[Chunk]:
        pause = _SHORTEST_PAUSE
        while True:
            status, chunks = await self.look()
            for chunk in chunks:
                yield chunk
            if status in ("completed", "failed", "cancelled", "timed_out"):
                return
            pause = _SHORTEST_PAUSE if chunks else min(pause * 1.2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
