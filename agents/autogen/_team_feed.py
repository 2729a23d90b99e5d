"""What a run yields, for those who stream it: from memory where it is held, and elsewhere from the live channel."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from autogen_agentchat.messages import ModelClientStreamingChunkEvent

from postbus import Chunk
from postbus._db.database import Database
from postbus._operations.reading.live_text import Follower
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._values import Codec, dumps

_EVENT = "autogen.event"
_POLL = 0.1
_HOLDER = """
SELECT d.runs, w.beats FROM postbus._deliveries d JOIN postbus._workers w ON w.name = d.worker
WHERE d.task_id = $1 AND d.message_id = 'postbus.start:' || $1 AND d.state = 'running'
"""


class Broadcast:
    """One process's hold on a run. Each event has a stream name of its own, which keeps texts and events in order."""

    def __init__(self, delivery: Delivery, codec: Codec, listeners: Callable[[], list[Callable[[Any], None]]]) -> None:
        self.events: list[Any] = []
        self._ctx = delivery.ctx
        self._codec = codec
        self._listeners = listeners

    def show(self, item: Any) -> None:
        if isinstance(item, ModelClientStreamingChunkEvent):
            self._ctx.stream(item.content, name=f"{item.source}#{len(self.events)}#{item.full_message_id or ''}")
        else:
            self._ctx.stream(dumps(self._codec.encode(item)), name=f"{_EVENT}#{len(self.events)}")
            self.events.append(item)
        for listener in self._listeners():
            listener(item)


async def from_afar(db: Database, codec: Codec, run_id: str, is_here: Callable[[], bool]) -> AsyncIterator[Any]:
    """Never ends. It heeds only a holder that it has seen alive, as a dead one's last turn is about to run again."""
    follower, last, alive = Follower(db, run_id), None, None
    while True:
        holder = None if is_here() else next(map(tuple, await db.fetch(_HOLDER, run_id)), None)
        if holder and last and holder != last:
            alive = holder[0]
        if holder and holder[0] == alive:
            _, chunks = await follower.look()
            for chunk in chunks:
                if chunk.attempt >= holder[0] and not is_here() and (item := _item(codec, chunk)):
                    yield item
        last = holder
        await asyncio.sleep(_POLL)


def _item(codec: Codec, chunk: Chunk) -> Any:
    if chunk.message_id.startswith("postbus.start:"):
        match chunk.name.rsplit("#", 2):
            case [source, _] if source == _EVENT:
                return codec.decode(json.loads(chunk.text))
            case [source, _, id]:
                return ModelClientStreamingChunkEvent(content=chunk.text, source=source, full_message_id=id or None)
    return None
