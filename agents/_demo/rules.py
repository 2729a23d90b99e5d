"""The rules for a digest. The reviewer knows them all; the writer learns those that it breaks."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

# The sentences of a draft, by their positions in the text.
Extract: TypeAlias = Mapping[int, str]

MAX_CHARACTERS = 400

_REFERS_BACK = re.compile(r"(It|Its|They|Their|This|That|These|Those|He|She|But|So|Then|Otherwise)\b")


def _is_too_long(extract: Extract) -> bool:
    return len(" ".join(extract.values())) > MAX_CHARACTERS


def _dangles(extract: Extract) -> bool:
    return any(n > 0 and n - 1 not in extract and _REFERS_BACK.match(text) for n, text in extract.items())


def _leads_nowhere(extract: Extract) -> bool:
    return any(n > 0 and text.endswith(":") for n, text in extract.items())


_RULES: dict[str, Callable[[Extract], bool]] = {
    f"it is over {MAX_CHARACTERS} characters": _is_too_long,
    "a sentence refers to one that is left out": _dangles,
    "a sentence ends in a colon": _leads_nowhere,
}


def objections(extract: Extract) -> list[str]:
    """The rules that the extract breaks. A text's first sentence alone breaks none, so some draft always passes."""
    return [objection for objection, is_broken in _RULES.items() if is_broken(extract)]
