"""Reads and writes JSON in which users' values keep their text: key order, long numbers and escapes."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import asyncpg

from postbus._model.errors import InvalidInput
from postbus._model.json_text import DECODER

_PUNCTUATION = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class Raw:
    """Valid JSON text, which `dumps` writes as it is."""

    text: str


def raw(text: str | None) -> Raw | None:
    return None if text is None else Raw(text)


def dumps(value: Any) -> str:
    """Also takes records, dataclasses, instants and decimals."""
    marker, texts = secrets.token_hex(16), []

    def convert(item: Any) -> Any:
        if isinstance(item, Raw | Decimal):
            texts.append(item.text if isinstance(item, Raw) else f"{item:f}")
            return marker
        if isinstance(item, datetime):
            return item.isoformat()
        return dict(item) if isinstance(item, asyncpg.Record) else vars(item)

    first, *rest = json.dumps(value, default=convert, separators=(",", ":")).split(f'"{marker}"')
    return first + "".join(text + after for text, after in zip(texts, rest, strict=True))


def elements(text: str) -> Iterator[str]:
    """The text of each element of a valid array. Of a valid object: each name, then its value."""

    def skip(position: int) -> int:
        gap = _PUNCTUATION.match(text, position)
        return gap.end() if gap else position

    start = skip(1)
    while text[start] not in "]}":
        try:
            _, end = DECODER.raw_decode(text, start)
        except RecursionError:  # the stack is deeper here than where it was found valid
            raise InvalidInput("The JSON is nested too deeply; flatten it.") from None
        yield text[start:end]
        start = skip(end)


def members(text: str) -> dict[str, str]:
    """The text of each member of a valid object, by name."""
    found: dict[str, str] = {}
    parts = elements(text)
    for quoted in parts:
        if (name := json.loads(quoted)) in found:
            raise InvalidInput(f"The field {name!r} is there twice; remove one.")
        found[name] = next(parts)
    return found
