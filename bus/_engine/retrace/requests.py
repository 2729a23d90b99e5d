"""What an ask with no name is known by."""

import json
from functools import lru_cache
from typing import Any

from postbus._engine.retrace.entries import Entry
from postbus._model.message import Message
from postbus._model.plain_data import fingerprint
from postbus._model.rows import MessageRow


def ask_digest(key: str, message: Message) -> str:
    return f"{fingerprint(key)[:8]}:{fingerprint(message)}"


def with_key(digest: str, key: str) -> str:
    """The digest of the same request to another key."""
    return f"{fingerprint(key)[:8]}{digest[8:]}"


def has_same_key(stored: Entry, new: Entry) -> bool:
    """Another instance's reply is never this request's."""
    ours = stored.digest or (stored.request and fingerprint(json.loads(stored.request)[0]))
    return not ours or ours[:8] == (new.digest or "")[:8]


def is_same_request(request: MessageRow, message: Message, old: Entry) -> bool:
    """Revision 0002 kept no digest, so its requests are compared, but for generated and added fields."""
    if old.request is None:
        return False
    key, payload = _parsed(old.request)
    theirs, fields = _parsed(payload), type(message).model_fields
    for name, value in _parsed(request.payload).items():
        is_given = name in message.model_fields_set or name not in fields
        is_generated = not is_given and fields[name].default_factory and not isinstance(value, list | dict)
        if (theirs[name] != value and not is_generated) if name in theirs else is_given:
            return False
    return bool(key == request.key)


@lru_cache(maxsize=64)
def _parsed(text: str) -> Any:
    return json.loads(text)
