"""Makes a call to a model or a tool a step, which keeps what it returned, yielded or raised."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from postbus import DatabaseUnavailable
from postbus.agents.autogen._outcomes import Outcome, error_of, raised
from postbus.agents.autogen._scope import Scope

_END = object()


async def recorded(scope: Scope, name: str, call: Callable[[], Awaitable[Outcome]]) -> tuple[Outcome, Exception | None]:
    """The step's outcome, and the exception to raise for it.

    An exception is kept too: what the handler did next may rest on it. Only a replay makes that call again.
    """
    delivery, caught = scope.delivery, list[Exception]()

    async def attempt() -> Outcome:
        try:
            return await call()
        except DatabaseUnavailable:
            raise
        except Exception as error:
            caught.append(error)
            return raised(scope.codec, error)

    *earlier, latest = [name, *(f"{name}.{n + 2}" for n in range(delivery.replays))]
    stored = await delivery.run.stored_steps() if earlier else {}
    for step in [*(step for step in earlier if step in stored), latest]:
        outcome: Outcome = await scope.step(step, attempt)
        if "error" not in outcome:
            return outcome, None
    error = caught[0] if caught else error_of(scope.codec, outcome)
    assert isinstance(error, Exception)
    return outcome, error


async def relayed(step: Callable[[Callable[[Any], None]], Awaitable[list[Any]]]) -> AsyncGenerator[Any, None]:
    """Yields what `step` passes to its argument while it runs, and then the rest of the list that it returns."""
    queue: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.ensure_future(step(queue.put_nowait))
    task.add_done_callback(lambda _: queue.put_nowait(_END))
    count = 0
    try:
        while (item := await queue.get()) is not _END:
            count += 1
            yield item
        for item in task.result()[count:]:
            yield item
    finally:
        task.cancel()


async def collected(
    stream: AsyncIterator[Any], show: Callable[[Any], None], is_last: Callable[[Any], bool]
) -> list[Any]:
    """The last item is not shown, since its reader may stop there, before the step is stored."""
    items, is_showing = [], True
    async for item in stream:
        items.append(item)
        if is_showing := is_showing and not is_last(item):
            show(item)
    return items
