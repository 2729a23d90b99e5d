"""Reads, extends and calls the classes and functions that users give to the patterns."""

import asyncio
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")


async def called(function: Callable[..., Any], *args: Any) -> Any:
    """A plain `def` runs in a thread, as a handler does."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await asyncio.to_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


def named_subclass(base: type[T], name: str, attributes: dict[str, Any]) -> type[T]:
    """Makes `class Base(base, name=name)`, for an agent or a message."""
    body = attributes | {"__module__": base.__module__}
    return types.new_class(base.__name__, (base,), {"name": name}, lambda namespace: namespace.update(body))


def message_type(cls: type, base: type) -> Any:
    """The `Ticket` of `Router[Ticket]`. None if the class itself names none, as when it only extends another."""
    for written in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(written)
        if isinstance(origin, type) and issubclass(origin, base) and not isinstance(get_args(written)[0], TypeVar):
            return get_args(written)[0]
    return None
