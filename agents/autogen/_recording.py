"""Makes a call to a model or a tool a step, which keeps what it returned, yielded or raised."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any, NamedTuple

from postbus import DatabaseUnavailable
from postbus._engine.hosting import Call
from postbus.agents.autogen._outcomes import Outcome, error_of, raised
from postbus.agents.autogen._scope import Scope, cleans_up_unstored, current_scope


class Named(NamedTuple):
    call: Call
    old_name: str | None  # in a job that version 0.1.0 began


Naming = Callable[[Scope], Named | None]  # gives None for a call that is no step of its own
Items = Callable[[], Awaitable[list[Any]]]  # makes a call, and lists what it yielded or returned
Step = Callable[[Scope, Named, Items], Awaitable[list[Any]]]  # gives the items, from the call or from its step

_END = object()


async def recorded(scope: Scope, named: Named, call: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """Returns the step's outcome, or raises its exception. That is stored as any step's is, once it is acted on."""
    old_name = None
    if named.old_name:
        # An exception was a result then, and each replay made that call under a new name.
        for old_name in [named.old_name, *(f"{named.old_name}.{n + 2}" for n in range(scope.run.replays))]:
            if is_stored := old_name in (scope.old_steps or ()):
                outcome: Outcome = await scope.run.ctx.step(old_name, call, returns=dict[str, Any])
                if "error" not in outcome:
                    return outcome
        if is_stored:
            raise error_of(scope.codec, outcome)

    async def attempt(name: str) -> Outcome:
        with scope.in_step(old_name or name, named.call.subject):
            return await call()

    return dict(await scope.run.sections.step(named.call, attempt))


async def recorded_with_changes(
    scope: Scope, named: Named, tool: object, call: Callable[[], Awaitable[Outcome]]
) -> Outcome:
    """Like `recorded`. What the tool changed in its agent is changed again by a run that skips it."""
    keeper, caught, has_run = scope.keeper, list[Exception](), False

    async def attempt() -> Outcome:
        nonlocal has_run
        has_run, before = True, keeper and await keeper.before(tool)
        try:
            outcome = await call()
        except DatabaseUnavailable:
            raise
        except Exception as error:
            caught.append(error)
            outcome = raised(scope.codec, error)
        if keeper and before and (change := await keeper.change_since(tool, before)):
            return outcome | {"change": change}
        if caught:
            raise caught[0]
        return outcome

    outcome = await recorded(scope, named, attempt)
    if (change := outcome.pop("change", None)) and keeper and not has_run:
        await keeper.change_again(change)
    if "error" in outcome:
        raise caught[0] if caught else error_of(scope.codec, outcome)
    return outcome


async def _scope() -> Scope | None:
    """A thread of a handler may run an event loop of its own, from which nothing can be stored."""
    scope = None if await cleans_up_unstored() else current_scope()
    return scope if scope and scope.is_on_this_loop else None


async def call_as_step(step: Step, name: Naming, call: Callable[[], Awaitable[Any]]) -> Any:
    scope = await _scope()
    if scope is None or (named := name(scope)) is None:
        return await call()

    async def listed() -> list[Any]:
        return [await call()]

    return (await step(scope, named, listed))[-1]


async def stream_as_step(
    step: Step,
    name: Naming,
    stream: Callable[[], AsyncGenerator[Any, None]],
    is_last: Callable[[Any], bool],
    show: Callable[[Scope, Any], None] = lambda scope, item: None,
) -> AsyncGenerator[Any, None]:
    """Yields and shows items as they come. The last waits until the step is stored, as a reader may stop there."""
    scope = await _scope()
    if scope is None or (named := name(scope)) is None:
        made = stream()
        async with aclosing(made) if hasattr(made, "aclose") else nullcontext(made) as items:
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

    task = scope.run.sections.in_callers_place(partial(step, scope, named, listed))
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
