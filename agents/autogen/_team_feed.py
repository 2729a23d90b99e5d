"""What a team yields, for those who stream it: from memory where its job runs, and elsewhere from the live text."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from autogen_agentchat.messages import ModelClientStreamingChunkEvent

from postbus import Context, Task
from postbus._engine.hosting import Host
from postbus.agents.autogen._values import Codec, dumps

_EVENT = "autogen.event"
_POLL = 0.1


class Broadcast:
    """Shows what one run yields. Each event has a stream name of its own, which keeps texts and events in order."""

    def __init__(self, ctx: Context, codec: Codec, listeners: Callable[[], list[Callable[[Any], None]]]) -> None:
        self.events: list[Any] = []
        self._ctx = ctx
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


async def remote_items(host: Host, task: Task, codec: Codec, is_here: Callable[[], bool]) -> AsyncIterator[Any]:
    """Yields only from a run whose worker it has seen alive, as a dead worker's last turn is about to run again."""

    async def live_run() -> int:
        last = None
        while True:
            holder = None if is_here() else await host.holder(task.id)
            if holder and last and holder != last:
                return holder.run_number
            last = holder
            await asyncio.sleep(_POLL)

    number = await live_run()
    async for chunk in task.stream():
        if not chunk.message_id.startswith("postbus.start:"):
            continue
        if chunk.attempt > number:
            number = await live_run()
        match chunk.name.rsplit("#", 2) if chunk.attempt >= number and not is_here() else None:
            case [source, _] if source == _EVENT:
                yield codec.decode(json.loads(chunk.text))
            case [source, _, id]:
                yield ModelClientStreamingChunkEvent(content=chunk.text, source=source, full_message_id=id or None)
