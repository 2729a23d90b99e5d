"""Checks JSON that a person wrote. It is stored as written, so numbers and the order of keys stay exact."""

import json
from typing import NoReturn

from postbus._model import checks
from postbus._model.errors import InvalidInput


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f'{name} is not a JSON value; write "{name}" in quotes')


# Numbers stay text: Python refuses to convert a very long one.
DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=str.encode, parse_float=str.encode)


def json_value(what: str, text: str) -> str:
    """Returns the text without the white space around it."""
    try:
        size = len(text.encode())
        if size <= checks.MAX_VALUE_BYTES:
            DECODER.decode(text)
            return text.strip()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{what} is not UTF-8 at column {error.start + 1}; convert it to UTF-8.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise InvalidInput(f"{what} is not JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except ValueError as error:
        raise InvalidInput(f"{what} is not JSON: {error}.") from None
    except RecursionError:
        raise InvalidInput(f"{what} is nested too deeply; flatten it.") from None
    raise InvalidInput(
        f"{what} has {size:,} bytes, and the limit is {checks.MAX_VALUE_BYTES >> 20} MiB. "
        "Store the content elsewhere and pass a reference to it."
    )


def json_object(what: str, text: str) -> str:
    text = json_value(what, text)
    if not text.startswith("{"):
        raise InvalidInput(f'{what} is not a JSON object; write the fields in braces, as in {{"kind": "draft"}}.')
    return text
