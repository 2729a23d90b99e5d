"""Reads the message type that a class such as `Router[Ticket]` was declared with."""

from typing import Any, TypeVar, get_args, get_origin


def message_type(cls: type, base: type) -> Any:
    """None if this class itself names none, as when it only extends another."""
    for written in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(written)
        if isinstance(origin, type) and issubclass(origin, base) and not isinstance(get_args(written)[0], TypeVar):
            return get_args(written)[0]
    return None
