"""Follows a task: what was committed, numbered so that a watcher can resume, and the text that streams meanwhile."""

import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple

import asyncpg

from postbus._db.database import Database
from postbus._model import checks
from postbus._model.errors import no_such_task
from postbus._operations.exact_json import raw
from postbus._operations.reading.live_text import Chunk, Follower
from postbus._operations.reading.message_list import LISTED, described
from postbus._operations.reading.paging import LISTED_BYTES

_PAGE = 200
_DEADLINE = 60.0
# The statement's snapshot is older than the function's, so all that led to an end is numbered.
_NUMBER = """
SELECT status IN ('completed', 'failed', 'cancelled', 'timed_out') AND NOT withdrawing, postbus._number_task_events(task_id)
FROM postbus.tasks JOIN postbus._tasks USING (task_id) WHERE task_id = $1
"""
_EVENTS = """
SELECT number, kind, data FROM postbus._task_events WHERE task_id = $1 AND number > $2 AND number <= $3 ORDER BY number
"""
_MESSAGES = f"SELECT {LISTED} FROM postbus.outbox WHERE message_id = ANY ($1)"
_RESULT = f"""
SELECT CASE WHEN octet_length(result) <= {LISTED_BYTES} THEN result END, octet_length(result)
FROM postbus._tasks WHERE task_id = $1
"""


class Event(NamedTuple):
    number: int | None  # a chunk has none
    kind: str
    data: Any


class Watch:
    """One watcher's place. Call `look`, then read `news`, and so on."""

    def __init__(self, db: Database, task_id: str, after: int | None) -> None:
        self.has_ended = False
        self._db = db
        self._task_id = checks.text("The task id", task_id)
        self._sent = after or 0
        self._last = 0
        self._follower = Follower(db, task_id)
        self._chunks: list[Chunk] = []
        self._is_resumed = after is not None
        self._texts: set[tuple[str, ...]] = set()

    @property
    def is_behind(self) -> bool:
        return self._sent < self._last

    async def look(self) -> None:
        rows = await self._db.fetch(_NUMBER, self._task_id, deadline=_DEADLINE)
        if not rows:
            raise no_such_task(self._task_id)
        # After the numbering, so that no chunk comes later than the end of its handler.
        self._chunks += (await self._follower.look())[1]
        self.has_ended, self._last = rows[0]
        if self._sent > self._last:  # from another task of that id, or from before a restore
            self._sent = 0

    async def news(self) -> AsyncIterator[Event]:
        while self.is_behind:
            through = min(self._last, self._sent + _PAGE)
            for event in await self._page(through):
                if event.kind == "handled" or (event.kind == "status" and event.number == self._last):
                    for chunk in self._take_chunks(event.data if event.kind == "handled" else None):
                        yield chunk
                yield event
            self._sent = through
        for chunk in self._take_chunks(None):
            yield chunk

    async def _page(self, through: int) -> list[Event]:
        rows = await self._db.fetch(_EVENTS, self._task_id, self._sent, through)
        events = [Event(number, kind, json.loads(data)) for number, kind, data in rows]
        ids = [event.data["message_id"] for event in events if event.kind == "message"]
        found: list[asyncpg.Record] = await self._db.fetch(_MESSAGES, ids) if ids else []
        messages = {row["message_id"]: described(row) for row in found}
        for _, kind, data in events:
            if kind == "message":
                data |= messages.get(data["message_id"], {})
            elif kind == "status" and data["status"] == "completed":
                for result, size in await self._db.fetch(_RESULT, self._task_id):
                    data |= {"result": raw(result), "result_bytes": size}
        return events

    def _take_chunks(self, delivery: dict[str, Any] | None) -> list[Event]:
        """Those of one delivery, or all."""
        taken, chunks, self._chunks = [], self._chunks, []
        for chunk in chunks:
            place = (chunk.message_id, chunk.agent, chunk.key)
            if delivery and place != (delivery["message_id"], delivery["agent"], delivery["key"]):
                self._chunks.append(chunk)
                continue
            # After a reconnect each text comes again from its beginning.
            if self._is_resumed and (*place, chunk.name) not in self._texts:
                self._texts.add((*place, chunk.name))
                chunk = replace(chunk, restarts=True)
            taken.append(Event(None, "chunk", chunk))
        return taken
