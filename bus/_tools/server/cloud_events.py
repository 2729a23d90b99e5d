"""Reads CloudEvents 1.0 over HTTP: structured, batched and binary."""

import base64
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from starlette.datastructures import Headers

from postbus._model import checks, trace_context
from postbus._model.addressing import tenant_id
from postbus._model.errors import InvalidInput
from postbus._model.origins import TrustedId
from postbus._operations.exact_json import members
from postbus._operations.publishing import Draft
from postbus._tools.server.bodies import listed
from postbus._tools.server.guard import is_json
from postbus._tools.server.headers import Key, unquoted
from postbus._tools.server.tenancy import chosen

STRUCTURED = "application/cloudevents+json"
BATCH = "application/cloudevents-batch+json"

_REQUIRED = ("specversion", "id", "source", "type")
_MEANINGS = {
    "specversion": "1.0",
    "id": "With the source, it makes the message's id.",
    "source": "With the id, it makes the message's id.",
    "type": "The message's wire name.",
    "subject": "The key, unless there is a partitionkey.",
    "partitionkey": "The key.",
    "topic": "By default the type.",
    "taskid": "The task that it belongs to.",
    "tenant": "Whose it is. By default its task's, or the token's.",
    "traceparent": "A W3C trace context.",
    "tracestate": "Goes with the traceparent.",
}
_READ = (*_MEANINGS, "datacontenttype", "data_base64")

SCHEMA: dict[str, Any] = {
    "title": "CloudEvent",
    "type": "object",
    "required": list(_REQUIRED),
    "properties": {name: {"type": "string", "description": meaning} for name, meaning in _MEANINGS.items()}
    | {"specversion": {"const": "1.0"}, "data": {"type": "object", "description": "The payload."}},
}
HEADERS = [
    {"name": f"ce-{name}", "in": "header", "schema": {"type": "string"}, "description": f"Binary mode. {meaning}"}
    for name, meaning in _MEANINGS.items()
]


def is_binary(headers: Headers) -> bool:
    return any(name.startswith("ce-") for name in headers)


def binary(headers: Headers, data: str | None, own: str | None) -> Draft:
    attributes = {
        name: _decoded(unquoted(value)) for name in _MEANINGS if (value := headers.get(f"ce-{name}")) is not None
    }
    return _draft(attributes, data, "the header ce-{}", own)


def binary_id(headers: Headers) -> Key:
    """Of an event of no tenant that `binary` has accepted."""
    source, id = headers["ce-source"], headers["ce-id"]
    return Key(_id(_decoded(unquoted(source)), _decoded(unquoted(id))), _id(_decoded(source), _decoded(id)))


def _decoded(value: str) -> str:
    return unquote(value.encode("latin-1"), errors="surrogateescape")


def structured(text: str, own: str | None) -> Draft:
    if not text.startswith("{"):
        raise InvalidInput(f"A CloudEvent is a JSON object. For an array of them, send Content-Type: {BATCH}.")
    given = {name: value for name, value in members(text).items() if value != "null"}
    for name in _READ:
        if not given.get(name, '"').startswith('"'):
            raise InvalidInput(f"The CloudEvent's {name} is not a string; put it in quotes.")
    attributes = {name: json.loads(given[name]) for name in _READ if name in given}
    if not is_json(attributes.get("datacontenttype", "application/json")):
        raise InvalidInput("A payload is JSON, so the CloudEvent's datacontenttype must be application/json.")
    data = given.get("data")
    if "data_base64" in attributes:
        if data is not None:
            raise InvalidInput("The CloudEvent has both data and data_base64; remove one.")
        try:
            data = base64.b64decode(attributes["data_base64"], validate=True).decode("utf-8-sig")
        except ValueError:
            raise InvalidInput("The CloudEvent's data_base64 is not JSON in base64. Send it as data.") from None
    return _draft(attributes, data, "the attribute {}", own)


def batch(text: str) -> list[str]:
    if not text.startswith("["):
        raise InvalidInput(f"A batch of CloudEvents is a JSON array. For one event, send Content-Type: {STRUCTURED}.")
    return listed(text)


def _draft(attributes: Mapping[str, str], data: str | None, place: str, own: str | None) -> Draft:
    for name in _REQUIRED:
        if not attributes.get(name):
            raise InvalidInput(f"The CloudEvent lacks {place.format(name)}; add it.")
    if attributes["specversion"] != "1.0":
        raise InvalidInput("Only version 1.0 of CloudEvents is understood; send specversion 1.0.")
    id = _id(checks.text("The CloudEvent's source", attributes["source"]), attributes["id"])
    if (tenant := chosen(own, attributes.get("tenant"))) is not None:
        id = TrustedId(tenant_id(tenant, id))
    return Draft(
        attributes["type"],
        "{}" if data is None else data,
        topic=attributes.get("topic"),
        key=attributes.get("partitionkey", attributes.get("subject")),
        id=checks.text("The CloudEvent's source with its id", id),
        task_id=attributes.get("taskid"),
        trace=trace_context.joined(attributes.get("traceparent"), attributes.get("tracestate")),
        tenant=tenant,
    )


def _id(source: str, id: str) -> TrustedId:
    """An event's id is unique only within its source. Escaping the source's # keeps any two pairs apart."""
    return TrustedId(f"{quote(source, safe='/:@?&=+,;')}#{id}")
