"""What a team yields, for those who stream it: from memory where its job runs, and elsewhere from the live text."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from autogen_agentchat.messages import ModelClientStreamingChunkEvent

from postbus import Context, Task
from postbus._engine.hosting import Host
from postbus.agents.autogen._values import Codec, dumps

_EVENT = "autogen.event"
_POLL = 0.1


def stream_item(ctx: Context, codec: Codec, events: list[Any], item: Any) -> None:
    """Adds an event to the run's `events`. Each has a stream name of its own, which keeps texts and events in order."""
    if isinstance(item, ModelClientStreamingChunkEvent):
        ctx.stream(item.content, name=f"{item.source}#{len(events)}#{item.full_message_id or ''}")
    else:
        ctx.stream(dumps(codec.encode(item)), name=f"{_EVENT}#{len(events)}")
        events.append(item)


async def relay(host: Host, task: Task, codec: Codec, is_here: Callable[[], bool], feed: asyncio.Queue[Any]) -> None:
    """Relays only a run whose worker it has seen alive, as a dead worker's last turn is about to run again."""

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
                feed.put_nowait(codec.decode(json.loads(chunk.text)))
            case [source, _, id]:
                text = ModelClientStreamingChunkEvent(content=chunk.text, source=source, full_message_id=id or None)
                feed.put_nowait(text)
