"""Tasks that nobody awaits."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any


class Background:
    """Keeps its tasks from the garbage collector until they end."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=contextvars.Context())  # not the context of the handler at hand
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()
