"""Calling a user's function, async or not."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any


async def called(function: Callable[..., Any], *args: Any) -> Any:
    """A plain `def` runs in a thread, as a handler does."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await asyncio.to_thread(function, *args)
    return await result if inspect.isawaitable(result) else result
