"""Follows a task: what was committed, numbered so that a watcher can resume, and the text that streams meanwhile."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import DatabaseUnavailable, no_such_task
from postbus._operations.exact_json import raw
from postbus._operations.reading.lists import LISTED_BYTES
from postbus._operations.reading.live_text import Chunk, Follower
from postbus._operations.reading.message_list import describe_messages

sql = Statements(__file__)

_PAGE = 200
_DEADLINE = 60.0
_SHORTEST_PAUSE = 0.05
LONGEST_PAUSE = 0.4


class Event(NamedTuple):
    number: int | None  # a chunk has none
    kind: str
    data: Any


class Watch:
    """One watcher's place in a task's events. Call `look`, read `news`, call `look_again`, and so on.

    A payload or result of more than `max_bytes` is left out. To a `tenant`, another's task is missing, and no worker
    is named. Each look checks that, as the id may pass to another task once this one is deleted.
    """

    def __init__(
        self,
        db: Database,
        task_id: str,
        after: int | None,
        max_bytes: int | None = LISTED_BYTES,
        tenant: str | None = None,
    ) -> None:
        self.has_ended = False
        self._db = db
        self._task_id = checks.text("The task id", task_id)
        self._tenant = tenant
        self._sent = after or 0
        self._last = 0
        self._max_bytes = max_bytes
        self._pause, self._cost = _SHORTEST_PAUSE, 0.0
        self._follower = Follower(db, task_id, tenant)
        self._chunks: list[Chunk] = []
        self._is_resumed = after is not None
        self._texts: set[tuple[str, ...]] = set()

    @property
    def is_behind(self) -> bool:
        return self._sent < self._last

    async def look(self) -> None:
        rows = await self._db.fetch(sql.number_task_events, self._task_id, self._tenant, deadline=_DEADLINE)
        if not rows:
            raise no_such_task(self._task_id)
        # The chunks are read after the numbering, so that no chunk comes later than the end of its handler.
        self._chunks += (await self._follower.look()).chunks
        self.has_ended, self._last = rows[0]["has_ended"], rows[0]["last_number"]
        if self._sent > self._last:  # the number is from another task of that id, or from before a restore
            self._sent = 0

    async def look_again(self) -> None:
        """After a pause. It sits an outage out."""
        # A look costs more as the task grows, and must leave the database time for its work.
        await asyncio.sleep(max(self._pause, min(4 * self._cost, 5)))
        self._pause, began = min(self._pause * 1.3, LONGEST_PAUSE), monotonic()
        with suppress(DatabaseUnavailable):
            await self.look()
            self._cost = monotonic() - began

    async def news(self) -> AsyncIterator[Event]:
        if self.is_behind or self._chunks:
            self._pause = _SHORTEST_PAUSE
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
        rows = await self._db.fetch(sql.task_events_between, self._task_id, self._sent, through)
        events = [Event(number, kind, json.loads(data)) for number, kind, data in rows]
        ids = [event.data["message_id"] for event in events if event.kind == "message"]
        messages = await describe_messages(self._db, ids, self._max_bytes)
        for _, kind, data in events:
            if kind == "message":
                data |= messages.get(data["message_id"], {})
            elif kind == "handled" and self._tenant is not None:
                data["worker"] = None
            elif kind == "progress":
                data["value"] = raw(data["value"])
            elif kind == "status" and data["status"] == "completed":
                for task in await self._db.fetch(sql.describe_tasks, [self._task_id], self._max_bytes, None):
                    data |= {"result": raw(task["result"]), "result_bytes": task["result_bytes"]}
        return events

    def _take_chunks(self, delivery: dict[str, Any] | None) -> list[Event]:
        """Takes the unsent chunks of one delivery, or with None of all."""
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
