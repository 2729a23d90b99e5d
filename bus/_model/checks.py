"""The limits on what callers pass, checked at the call. The SQL functions apply the same ones."""

import math
from datetime import timedelta
from typing import TypeAlias

from postbus._model.errors import InvalidInput

Duration: TypeAlias = float | timedelta

MAX_VALUE_BYTES = 64 * 2**20
MAX_COMMIT_BYTES = 256 * 2**20
# An id, an agent's name, a tenant and a key must fit one index entry together.
MAX_ID_BYTES = 1000
MAX_NAME_BYTES = 200
MAX_SECONDS = 100 * 365 * 86400
MAX_PRIORITY = 100


def text(what: str, value: object, limit: int = MAX_ID_BYTES) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} is a {type(value).__name__}; pass a string, such as str(value).")
    if not value:
        raise InvalidInput(f"{what} is empty; pass a value.")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        size = None
    if size is None or "\0" in value:
        raise InvalidInput(f"{what} holds U+0000 or a lone surrogate, which Postgres cannot store; remove it.")
    if size > limit:
        raise InvalidInput(f"{what} has {size:,} bytes, and the limit is {limit:,}; pass a shorter one or a hash.")
    return value


def tenant(value: object) -> str:
    """Returns it as it is stored: None, which is no tenant, becomes empty."""
    if value is None:
        return ""
    if isinstance(value, str) and value.isspace():
        raise InvalidInput("tenant is blank; pass a value.")
    return text("tenant", value, MAX_NAME_BYTES)


def topic(value: object) -> str:
    name = text("topic", value)
    if name.endswith("*"):
        raise InvalidInput(f"The topic {name!r} ends in *, which only a subscription may; name one topic.")
    return name


def topic_pattern(value: object) -> str:
    pattern = text("topic", value)
    if "*" in pattern[:-1]:
        raise InvalidInput(f"The topic {pattern!r} has a * before its end; only a prefix such as 'parts.*' works.")
    return pattern


def seconds(what: str, value: object) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not math.isfinite(number):
        raise InvalidInput(f"{what} is {value!r}; pass seconds or a timedelta.")
    if not 0 <= number <= MAX_SECONDS:
        raise InvalidInput(f"{what} is {value!r}; pass a duration from 0 to 100 years.")
    return float(number)


def optional_seconds(what: str, value: object) -> float | None:
    return None if value is None else seconds(what, value)


def whole(what: str, value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidInput(f"{what} is {value!r}; pass a whole number from {least:,} to {most:,}.")
    return value


def storable(value: str, limit: int) -> str:
    """Makes an error's text fit a text column. It is only ever read by people."""
    if len(value) > limit:
        value = f"{value[: limit // 2]} [...] {value[-limit // 2 :]}"
    return value.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
