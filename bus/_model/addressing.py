"""Turns a message and its address into a row. Everything is checked and encoded here, at the call."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import count, islice
from typing import Any, TypeAlias, TypeVar

from postbus._model import checks
from postbus._model.agent import Agent
from postbus._model.checks import Duration
from postbus._model.errors import InvalidInput
from postbus._model.message import Message, codec_of
from postbus._model.policies import Budget
from postbus._model.routing import Routing
from postbus._model.rows import MessageRow

M = TypeVar("M", bound=Message)
Recipient: TypeAlias = str | type[Agent[Any]]

RESTART = "postbus.restart:"  # begins the id of a task's first message with a corrected payload
UNDO = "postbus.undo:"


def new_id() -> str:
    """A UUID of version 7. Ids that grow with time keep inserts at one end of an index."""
    digits = ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(9)).hex()
    return f"{digits[:8]}-{digits[8:12]}-7{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


def _new_ids() -> Iterator[str]:
    """Consecutive ones, from a random start."""
    first = new_id()
    return map(f"{first[:-12]}{{:012x}}".format, count(int(first[-12:], 16) // 2))


def agent_name(to: Recipient) -> str:
    if isinstance(to, type) and issubclass(to, Agent):
        return to.__agent__.name
    if not isinstance(to, str):
        raise InvalidInput(f"to is {to!r}; pass an agent's class or its name.")
    return checks.text("to", to, checks.MAX_NAME_BYTES)


def routing_of(agent: type[Agent[Any]], type_name: str) -> Routing:
    """Refuses a type that the agent cannot handle."""
    routing: Routing | None = vars(agent).get("__routing__")
    if routing is None or type_name not in routing.types:  # a subclass may have been defined since
        routing = agent.__routing__ = Routing(agent)  # type: ignore[attr-defined]
    if type_name not in routing.types:
        raise InvalidInput(
            f"{agent.__agent__.name} has no handler for {type_name}; it takes {', '.join(routing.types)}. "
            "Add a handler, or address another agent."
        )
    return routing


def encoded(message: Message) -> tuple[str, str]:
    """The wire name and the payload."""
    if not isinstance(message, Message):
        given = f"the class {message.__name__}" if isinstance(message, type) else f"a {type(message).__name__}"
        raise InvalidInput(f"The message is {given}; pass an instance of a postbus.Message subclass.")
    name = message.__wire_name__
    return name, (message.__codec__ or codec_of(type(message))).encode(name, message)


def addressed(
    content: tuple[str, str],
    *,
    topic: str | None = None,
    key: str | None = None,
    task_id: str | None = None,
    id: str | None = None,
    to: Recipient | None = None,
    delay: Duration | None = None,
    priority: int | None = None,
    tenant: str | None = None,
) -> MessageRow:
    type_name, payload = content
    if task_id is not None:
        checks.text("task_id", task_id)
    recipient = None if to is None else agent_name(to)
    if isinstance(to, type):
        routing_of(to, type_name)
    if priority is not None:
        checks.whole("priority", priority, -checks.MAX_PRIORITY, checks.MAX_PRIORITY)
    return MessageRow(
        new_id() if id is None else checks.text("id", id),
        task_id,
        type_name if topic is None else checks.topic(topic),
        (task_id or "default") if key is None else checks.text("key", key),
        type_name,
        payload,
        recipient,
        None if delay is None else checks.seconds("delay", delay) or None,
        priority,
        tenant=None if tenant is None else checks.tenant(tenant),
    )


def listed(messages: Iterable[M]) -> list[M]:
    """Reads no further than one commit could hold, so an endless iterator is refused too."""
    if isinstance(messages, Message):
        raise InvalidInput("publish_many takes a list of messages; use publish for one.")
    return list(islice(messages, checks.MAX_COMMIT_BYTES // 200 + 1))


def many(messages: list[M], *, key: str | Callable[[M], str] | None, **address: Any) -> list[MessageRow]:
    """The address is checked once for each class of message."""
    rows, size, kind = [], 0, None
    key_of, key = (key, None) if callable(key) else (None, key)
    for message, id in zip(messages, _new_ids(), strict=False):
        content = encoded(message)
        if type(message) is not kind:
            kind, like = type(message), addressed(content, id=id, key=key, **address)
            rest = like[6:]
        own_key = key_of(message) if key_of else None
        own_key = like.key if own_key is None else checks.text("key", own_key)
        rows.append(row := MessageRow._make((id, like.task_id, like.topic, own_key, *content, *rest)))
        size = grown(size, row)
    return rows


def grown(size: int, row: MessageRow) -> int:
    """Adds a row to the size of one commit."""
    size += 200 + len(row.payload if row.payload.isascii() else row.payload.encode())
    if size > checks.MAX_COMMIT_BYTES:
        raise InvalidInput(
            f"One commit may publish {checks.MAX_COMMIT_BYTES >> 20} MiB, at 200 bytes a message plus its JSON. "
            "Publish in several calls or, in a handler, call ctx.flush() in between."
        )
    return size


def start_id(task_id: str | None) -> str:
    """The id of the message that opens that task."""
    return f"postbus.start:{task_id}"


def tenant_id(tenant: str, key: str) -> str:
    """The id for a key that is unique only within its tenant. Escaping the colons keeps any two pairs apart."""
    return f"postbus.tenant:{checks.tenant(tenant).replace('%', '%25').replace(':', '%3A')}:{key}"


def corrected_id(message_id: str) -> str:
    """An id for the message with another payload. It shows that the message began its task, or is an undo."""
    role = message_id.partition(":")[0]
    return {"postbus.start": RESTART, RESTART[:-1]: RESTART, UNDO[:-1]: UNDO}.get(role, "") + new_id()


def starting(
    content: tuple[str, str],
    *,
    task_id: str,
    deadline: Duration | datetime | None = None,
    budget: Budget | None = None,
    parent: str | None = None,
    **address: Any,
) -> MessageRow:
    """The first message of a task. Its id comes from the task's, so a second start is a duplicate.

    To one agent it is a request, whose reply completes the task.
    """
    if address.get("to") is not None and address.get("topic") is not None:
        raise InvalidInput("A task goes to one agent or to a topic's subscribers; pass to= or topic=, not both.")
    row = addressed(content, task_id=task_id, **address)
    if row.recipient:
        row = row._replace(wants_reply=True)
    settings = deadline_setting(deadline) | ({"parent": parent} if parent else {})
    if budget is not None:
        if not isinstance(budget, Budget):
            raise InvalidInput(f"budget is {budget!r}; write budget=Budget(tokens=...).")
        settings |= {name: str(value) for name, value in vars(budget).items() if value is not None}
    return row._replace(message_id=start_id(row.task_id), settings=json.dumps(settings) if settings else None)


def deadline_setting(deadline: Duration | datetime | None) -> dict[str, str]:
    if deadline is None:
        return {}
    if not isinstance(deadline, datetime):
        return {"deadline": str(checks.seconds("deadline", deadline))}
    if deadline.utcoffset() is None:
        raise InvalidInput("deadline is a datetime with no time zone; add one, or pass seconds or a timedelta.")
    return {"deadline_at": deadline.isoformat()}
