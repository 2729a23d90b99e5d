"""Replies to `ask`: how a handler's return value is stored, and how the asker gets it back."""

import json
from typing import Any

from pydantic import PydanticUserError

from postbus._codec import Undecodable, codec_for, decode_as, encode_plain
from postbus._envelope import Recipient, routing_of
from postbus._errors import AskFailed
from postbus._message import Message, codec_of, family
from postbus._routing import Handler
from postbus._storage.rows import MessageRow


def encode_reply(handler: Handler, value: Any) -> tuple[str, str | None]:
    """The JSON, and the wire name if the value is a message."""
    subject = f"The reply of {handler.name}"
    if isinstance(value, Message):
        return codec_of(type(value)).encode(subject, value), value.__wire_name__
    if (declared := handler.reply_type()) is not None:
        try:
            codec = codec_for(declared)
        except PydanticUserError:
            pass  # a type with no JSON form: the plain encoder says so, with the remedy
        else:
            return codec.encode(subject, codec.coerce(subject, value)), None
    remedy = "Return a Message, or annotate the handler's return type."
    return encode_plain(subject, value, remedy=remedy, models=True), None


def expected_reply(request: MessageRow, to: Recipient, known: dict[str, Any]) -> Any:
    """The return annotation of the handler that will answer, where its class is at hand."""
    agent = to if isinstance(to, type) else known[to].cls if to in known else None
    if agent is None or (isinstance(to, str) and request.type not in known[to].routing.types):
        return None
    return routing_of(agent, request.type).handler_for(request.type, request.topic).reply_type()


def decode_reply(text: str, wire_name: str | None, returns: Any, expected: Any) -> Any:
    declared = expected if returns is None else returns
    try:
        if wire_name is not None and (kind := _message_class(wire_name, declared, anywhere=returns is None)):
            return codec_of(kind).decode(text)
        return json.loads(text) if declared is None else decode_as(declared, text)
    except Undecodable as error:
        raise AskFailed(f"The reply does not fit the expected type: {error}. Pass the right returns=.") from None


def _message_class(wire_name: str, declared: Any, *, anywhere: bool) -> type[Message] | None:
    """Looks among classes that are already imported; a stored name never causes an import."""
    members = [declared, *getattr(declared, "__args__", ())]
    bases = [member for member in members if isinstance(member, type) and issubclass(member, Message)]
    if anywhere:
        bases.append(Message)
    for base in bases:
        if found := [kind for kind in family(base) if kind.__wire_name__ == wire_name]:
            return base if base in found else found[-1]
    return None
