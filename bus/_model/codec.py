"""Values to JSON text and back. A value is encoded only if it decodes to an equal one."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import pydantic_core
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from postbus._model.checks import MAX_VALUE_BYTES
from postbus._model.errors import InvalidInput

Upgrade: TypeAlias = Callable[[Any], Any]

# Pydantic's defaults turn NaN into null and refuse most bytes.
LOSSLESS = ConfigDict(ser_json_inf_nan="strings", ser_json_bytes="base64", val_json_bytes="base64")


class Undecodable(Exception):
    """Stored JSON does not fit the type. The text names the fields, and quotes no value."""


class Codec:
    def __init__(self, annotation: Any, upgrade: Upgrade | None = None) -> None:
        self._is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        has_config = self._is_model or is_typeddict(annotation) or dataclasses.is_dataclass(annotation)
        self._adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=None if has_config else LOSSLESS)
        self._adapter.rebuild()
        self._upgrade = upgrade
        self._to_json = self._adapter.serializer.to_json
        self._from_json = self._adapter.validator.validate_json
        self.decode: Callable[[str | bytes], Any] = self._upgrade_and_validate if upgrade else self._validate

    def decode_whole(self, text: str) -> tuple[Any, dict[str, Any]]:
        """For a value that will be written back. Also returns the top-level fields that its model lacks.

        An unknown field beside a missing one is taken for a rename, where a default would replace data.
        """
        data = self._upgraded(text)
        try:
            return self._from_json(data, by_name=True, extra="forbid"), {}
        except ValidationError as error:
            unknown = [fault["loc"] for fault in error.errors() if fault["type"] == "extra_forbidden"]
        value, others = self._validate(data), []
        for *path, name in unknown:
            owner = reduce(lambda parent, part: dict(_children(parent)).get(part, parent), path, value)
            if not isinstance(owner, BaseModel) or "extra" in owner.model_config or name in type(owner).model_fields:
                continue
            if missing := type(owner).model_fields.keys() - owner.model_fields_set:
                raise Undecodable(f"field {name!r} is stored but not declared, and {min(missing)!r} is the reverse")
            if not path:
                others.append(name)
        return value, {name: stored for name, stored in json.loads(data).items() if name in others} if others else {}

    def _upgraded(self, text: str | bytes) -> str | bytes:
        try:
            return json.dumps(self._upgrade(json.loads(text))) if self._upgrade else text
        except Exception as error:
            raise Undecodable(f"its upgrade function raised {error!r}") from error

    def _upgrade_and_validate(self, text: str | bytes) -> Any:
        return self._validate(self._upgraded(text))

    def _validate(self, text: str | bytes) -> Any:
        try:
            return self._from_json(text, by_name=True)
        except ValidationError as error:
            raise Undecodable(_faults(error)) from None

    def coerce(self, subject: str, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value, by_name=True)
        except ValidationError as error:
            raise InvalidInput(f"{subject} does not fit its declared type: {_faults(error)}.") from None

    def encode(self, subject: str, value: Any) -> str:
        try:
            data = self._to_json(value, round_trip=True, warnings=False)
        except ValueError as error:
            raise InvalidInput(_unwritable(subject, value, error)) from None
        if len(data) > MAX_VALUE_BYTES:
            raise _too_large(subject, len(data))
        try:
            copy = self.decode(data)
        except Undecodable as error:
            raise InvalidInput(
                f"{subject} would not read back: {error}. Give the field a value of its declared type. For NaN or "
                "infinity, set ser_json_inf_nan='strings' in the model_config of the model that holds it."
            ) from None
        if self._is_model and type(copy) is type(value) and not (value.__pydantic_extra__ or copy.__pydantic_extra__):
            is_equal = copy.__dict__ == value.__dict__  # far quicker than a model's ==
        else:
            is_equal = copy == value
        if not is_equal and (difference := _difference(value, copy, "")):
            raise InvalidInput(
                f"{subject} would not read back equal: {difference}. Declare the field with the value's exact "
                "type, or as a union that has it."
            )
        return data.decode()


@lru_cache(maxsize=1024)
def codec_for(annotation: Any) -> Codec:
    return Codec(annotation)


def encode_plain(subject: str, value: Any, *, remedy: str, models: bool = False) -> str:
    """For a value with no declared type. Tuples become lists and, with `models`, models become objects."""
    try:
        if fault := _not_plain(value, "", models):
            raise InvalidInput(f"{subject} is not plain JSON: {fault}. {remedy}")
        data = pydantic_core.to_json(value, by_alias=False, round_trip=True)
    except InvalidInput:
        raise
    except RecursionError:
        raise InvalidInput(f"{subject} contains itself or is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise InvalidInput(_unwritable(subject, value, error)) from None
    if len(data) > MAX_VALUE_BYTES:
        raise _too_large(subject, len(data))
    return data.decode()


def decode_as(annotation: Any, text: str) -> Any:
    """Plain JSON where the annotation is None."""
    return json.loads(text) if annotation is None else codec_for(annotation).decode(text)


def _too_large(subject: str, size: int) -> InvalidInput:
    return InvalidInput(
        f"{subject} has {size:,} bytes as JSON, and the limit is {MAX_VALUE_BYTES >> 20} MiB. "
        "Store the content elsewhere and pass a reference to it."
    )


def _faults(error: ValidationError) -> str:
    faults = [f"{_where('.'.join(map(str, e['loc'])))}: {e['msg']}" for e in error.errors()[:5]]
    return "; ".join(faults)


def _where(path: str) -> str:
    return f"field {path.lstrip('.')!a}" if path else "the value"


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, BaseModel):
        yield from value
    elif dataclasses.is_dataclass(value):
        yield from ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)


def _difference(value: Any, copy: Any, path: str) -> str | None:
    """Where two unequal values differ. None if only in NaN or in private attributes."""
    if (_is_nan(value) and _is_nan(copy)) or value == copy:
        return None
    if type(value) is not type(copy):
        return f"{_where(path)} is a {type(value).__name__} and would come back as a {type(copy).__name__}"
    ours, theirs = dict(_children(value)), dict(_children(copy))
    if ours.keys() != theirs.keys() or not (ours or isinstance(value, BaseModel)):
        return f"{_where(path)} would come back changed"
    return next(filter(None, (_difference(ours[n], theirs[n], f"{path}.{n}") for n in ours)), None)


def _is_nan(value: Any) -> bool:
    return value.is_nan() if isinstance(value, Decimal) else isinstance(value, float) and math.isnan(value)


def _unwritable(subject: str, value: Any, error: ValueError) -> str:
    def fails(part: Any) -> bool:
        try:
            pydantic_core.to_json(part, bytes_mode="utf8" if isinstance(part, BaseModel) else "base64")
        except ValueError:
            return True
        return False

    path = ""
    for _ in range(20):  # a value may contain itself
        children = list(_children(value))
        culprit = next((c for c in children if fails(c[1])), None)
        culprit = culprit or next((c for c in children if isinstance(c[1], bytes)), None)
        if culprit is None:
            break
        path, value = f"{path}.{culprit[0]}", culprit[1]
    if "surrogate" in str(error):
        problem = "holds a lone surrogate, which is not text. Clean it with text.encode(errors='replace').decode()"
    elif isinstance(value, bytes):
        problem = "holds bytes. Set ser_json_bytes and val_json_bytes to 'base64' in that model's model_config"
    else:
        problem = f"has no JSON form ({error}). Convert it, or give the field a serializer"
    return f"{subject} cannot be stored: {_where(path)} {problem}."


def _not_plain(value: Any, path: str, models: bool) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"{_where(path)} is {value}"
    if value is None or isinstance(value, str | int | float):
        return None
    if models and (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
        kind: Any = type(value)
        codec_for(kind).encode(_where(path).capitalize(), value)
        return None
    if not isinstance(value, dict | list | tuple):
        return f"{_where(path)} is a {type(value).__name__}"
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return f"{_where(path)} has a key that is no string"
    for name, child in _children(value):
        if fault := _not_plain(child, f"{path}.{name}", models):
            return fault
    return None
