"""The remedies that a dead letter's error names, as options of `postbus replay`."""

import ast
import re
from contextlib import suppress
from typing import Any

DIVERGED = "Diverged: "
MISFIT = "Reject: The stored result of "
_NAME = r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""  # as repr() writes it
_FROM_STEP = re.compile(rf"replay with --from-step {_NAME}\.$")


def replay_options(error: str) -> list[dict[str, Any]]:
    """In the order of the text. One with no options is for after a change to the code."""
    if not error.startswith((DIVERGED, MISFIT)):
        return []
    options: list[dict[str, Any]] = []
    if ", and replay." in error:
        options.append({})
    if "replay with --keep-steps" in error:
        options.append({"keep_steps": True})
    if found := _FROM_STEP.search(error):
        options.append({"from_step": ast.literal_eval(found[1])})
    return options


def quoted_options(error: str) -> list[dict[str, Any]]:
    """The options of every replay that the text speaks of, whatever the kind of error."""
    steps = names_after("(?:replay|replay or fork) with --from-step ", error)
    return [{"keep_steps": True}] * ("with --keep-steps" in error) + [{"from_step": step} for step in steps]


def names_after(pattern: str, error: str) -> list[str]:
    names = []
    for literal in re.findall(pattern + _NAME, error):
        with suppress(SyntaxError, ValueError):  # a handler's own error may hold any text
            names.append(ast.literal_eval(literal))
    return list(dict.fromkeys(names))
