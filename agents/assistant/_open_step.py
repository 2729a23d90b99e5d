"""The step of a model request."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from postbus import Context


class OpenStep:
    """A step that stays open while the agent makes one attempt after another, as `ModelFallback` does.

    Errors are not stored. With a step for each attempt, a later run of the handler would try the failed one
    again, and might get another answer than the one that its tools have acted on.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        loop = asyncio.get_running_loop()
        self.name = name
        self.has_failed = False
        self._begun: asyncio.Future[object] = loop.create_future()
        self._result: asyncio.Future[object] = loop.create_future()
        self._step = asyncio.create_task(ctx.step(name, self._hold, returns=Any))

    async def attempt(self, body: Callable[[], Awaitable[object]]) -> object:
        self.has_failed = False
        await asyncio.wait([self._begun, self._step], return_when=asyncio.FIRST_COMPLETED)
        if not self._step.done():
            try:
                self._result.set_result(await body())
            except BaseException:
                self.has_failed = not self._step.done()
                raise
        return await self._step

    def close(self) -> None:
        self._step.cancel()

    async def _hold(self) -> object:
        self._begun.set_result(None)
        return await self._result
