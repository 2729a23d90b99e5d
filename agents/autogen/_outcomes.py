"""What a handler returned or raised, in a form that another process can raise again."""

import asyncio
import traceback
from contextlib import suppress
from typing import Any

from postbus import InvalidInput
from postbus._engine.hosting import checks
from postbus.agents.autogen._values import Codec

Outcome = dict[str, Any]  # {"value": ...} or {"error": ...}
# Any exception but these is a failure of the code that raised it. AutoGen's ToolException is no Exception.
EXITS = (KeyboardInterrupt, SystemExit, GeneratorExit)
INTERRUPTIONS = (asyncio.CancelledError, *EXITS)


class HandlerTraceback(Exception):
    """The cause of a rebuilt exception. It shows where the first was raised."""


def raised(codec: Codec, error: BaseException) -> Outcome:
    text = checks.storable(str(error), 64_000)
    args, attributes = [text], {}
    with suppress(InvalidInput):
        args = codec.encode(list(error.args))
    for name, value in vars(error).items():
        with suppress(InvalidInput):
            attributes[name] = codec.encode(value)
    return {
        "error": {
            "summary": f"{type(error).__name__}: {text}",
            "classes": [codec.add_class(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)],
            "text": text,
            "args": args,
            "attributes": attributes,
            "traceback": checks.storable("".join(traceback.format_exception(error)), 64_000),
        }
    }


def error_of(codec: Codec, outcome: Outcome) -> BaseException:
    error = _rebuilt(codec, outcome["error"])
    error.__cause__ = HandlerTraceback(f"\n{outcome['error']['traceback']}")
    return error


def _rebuilt(codec: Codec, stored: dict[str, Any]) -> BaseException:
    """The nearest class that this process has, and that can be made to say the same."""
    for tag in stored["classes"]:
        kind: Any = codec.find_class(tag, lambda kind: issubclass(kind, BaseException))
        for args in (stored["args"], [stored["text"]]) if kind else ():
            with suppress(Exception):
                values = codec.decode(args)
                error: BaseException = kind(*values) if kind.__module__ == "builtins" else kind.__new__(kind, *values)
                error.args = tuple(values)
                vars(error).update(codec.decode(stored["attributes"]))
                if checks.storable(str(error), 64_000) == stored["text"]:
                    return error
    return Exception(stored["summary"])
