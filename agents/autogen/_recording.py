"""Makes a call to a model or a tool a step, which keeps what it returned, yielded or raised."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from postbus import DatabaseUnavailable
from postbus.agents.autogen._outcomes import Outcome, error_of, raised
from postbus.agents.autogen._scope import Scope, current_scope

Items = Callable[[], Awaitable[list[Any]]]  # makes a call, and lists what it yielded or returned
Step = Callable[[Scope, str, Items], Awaitable[list[Any]]]  # gives the items, from the call or from its named step

_END = object()


async def recorded(scope: Scope, name: str, call: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """Returns the step's outcome, or raises its exception.

    An exception is kept too: what the handler did next may rest on it. Only a replay makes that call again.
    """
    caught = list[Exception]()

    async def attempt() -> Outcome:
        try:
            return await call()
        except DatabaseUnavailable:
            raise
        except Exception as error:
            caught.append(error)
            return raised(scope.codec, error)

    *earlier, latest = [name, *(f"{name}.{n + 2}" for n in range(scope.run.replays))]
    stored = await scope.run.step_names() if earlier else ()
    for step in [*(step for step in earlier if step in stored), latest]:
        outcome: Outcome = await scope.step(step, attempt)
        if "error" not in outcome:
            return outcome
    raise caught[0] if caught else error_of(scope.codec, outcome)


async def call_as_step(step: Step, name: Callable[[Scope], str], call: Callable[[], Awaitable[Any]]) -> Any:
    """Outside a handler, this is just the call."""
    if (scope := current_scope()) is None:
        return await call()

    async def listed() -> list[Any]:
        return [await call()]

    return (await step(scope, name(scope), listed))[-1]


async def stream_as_step(
    step: Step,
    name: Callable[[Scope], str],
    stream: Callable[[], AsyncGenerator[Any, None]],
    is_last: Callable[[Any], bool],
    show: Callable[[Scope, Any], None] = lambda scope, item: None,
) -> AsyncGenerator[Any, None]:
    """Yields and shows items as they come. The last waits until the step is stored, as a reader may stop there."""
    if (scope := current_scope()) is None:
        async with aclosing(stream()) as items:
            async for item in items:
                yield item
        return
    queue: asyncio.Queue[Any] = asyncio.Queue()

    async def listed() -> list[Any]:
        items, is_showing = [], True
        async for item in stream():
            items.append(item)
            if is_showing := is_showing and not is_last(item):
                queue.put_nowait(item)
                show(scope, item)
        return items

    task = asyncio.ensure_future(step(scope, name(scope), listed))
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
