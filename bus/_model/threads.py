"""Calls users' functions, whether they are async or blocking."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from types import FunctionType
from typing import Any

THREAD_NAME = "postbus handler"


async def in_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Not a pool: a thread cannot be stopped, so one that hangs must neither use up a place nor block exit."""
    future: Future[Any] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function(*args))
        except StopIteration as error:  # an asyncio future refuses it, and would never complete
            wrapped = RuntimeError("The function raised StopIteration")
            wrapped.__cause__ = error
            future.set_exception(wrapped)
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True, name=THREAD_NAME)
    thread.start()  # _engine/retrace/whereabouts.py reads `thread` from this frame, and left_threads.py `future`
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def call(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    is_async_def = type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE
    if is_async_def or inspect.iscoroutinefunction(function):  # which alone would be a tenth of a step's cost
        return function(*args)  # type: ignore[no-any-return]
    return in_thread(function, *args)
