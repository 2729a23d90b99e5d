"""The base of all messages, and the events that the bus itself publishes."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from postbus._model import checks, keywords
from postbus._model.codec import LOSSLESS, Codec, Upgrade
from postbus._model.errors import DeclarationError, InvalidInput


class Message(BaseModel):
    """An immutable value that agents exchange.

        class Part(Message, name="part.v1"):
            kind: str

    `name` is the wire name, by default the class's name. It is stored with every message, so set it
    to the old name when you rename the class. `upgrade` is a function from stored JSON of any earlier
    shape to the current one; it must leave the current shape as it is.

    An unknown keyword is refused, unless the class sets pydantic's `extra`.
    """

    model_config = ConfigDict(frozen=True) | LOSSLESS

    __wire_name__: ClassVar[str] = "Message"
    __upgrade__: ClassVar[Upgrade | None] = None
    __codec__: ClassVar[Codec | None] = None

    def __init_subclass__(cls, *, name: str | None = None, upgrade: Upgrade | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        try:
            cls.__wire_name__ = checks.text("name=", cls.__name__ if name is None else name, checks.MAX_NAME_BYTES)
        except InvalidInput as error:
            raise DeclarationError(f"Message {cls.__name__}: {error}") from None
        if "*" in cls.__wire_name__:
            raise DeclarationError(f"Message {cls.__name__}: a wire name is also a topic, so remove the * from it.")
        cls.__upgrade__ = upgrade or cls.__upgrade__
        cls.__codec__ = None

    # extra="forbid" would also refuse stored JSON with a field that only another version declares.
    if not TYPE_CHECKING:  # type checkers keep pydantic's signatures

        def __init__(self, /, **data: Any) -> None:
            super().__init__(**data)
            if not self.__pydantic_fields_set__.issuperset(data):
                keywords.refuse_unknown(self, data)
            keywords.refuse_nested_near_miss(self, data)

        __init__.__pydantic_base_init__ = True  # as on RootModel: decoding need not call it

        @classmethod
        def model_validate(cls, obj: Any, **options: Any) -> "Message":
            return keywords.without_near_miss(super().model_validate(obj, **options), obj)

        @classmethod
        def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> "Message":
            return keywords.without_near_miss(super().model_validate_json(json_data, **options), from_json(json_data))

        def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> "Message":
            keywords.refuse_unknown_update(self, update or {})
            return super().model_copy(update=update, deep=deep)


def codec_of(kind: type[Message]) -> Codec:
    codec = kind.__codec__
    if codec is None:
        codec = kind.__codec__ = Codec(kind, kind.__upgrade__)
    return codec


def family(kind: type[Message]) -> Iterator[type[Message]]:
    """The class and all its subclasses known now."""
    if kind is not Message:
        yield kind
    for subclass in kind.__subclasses__():
        yield from family(subclass)


class DeliveryFailed(Message):
    """A delivery became a dead letter. Published in that same commit, with its task and its message's key."""

    message_id: str
    type: str
    topic: str
    agent: str
    key: str
    attempts: int
    error: str


class TaskTimedOut(Message):
    """A task's deadline passed. Its handlers, and what they publish, run although the task has ended."""

    task_id: str
    deadline: datetime


class TaskCancelled(Message):
    """A task was cancelled, and its handlers have stopped. Like those of TaskTimedOut, its own run all the same."""

    task_id: str


class TaskStalled(Message):
    """A task has nothing left to run, and nobody ended it. Published once for a task, until it is replayed."""

    task_id: str
