"""Reads request bodies. Users' values stay the text that was sent, and the rest is checked by a model."""

import json
from collections.abc import Callable, Coroutine
from itertools import islice
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, PlainValidator, ValidationError, WithJsonSchema

from postbus._model.errors import InvalidInput
from postbus._model.json_text import json_value
from postbus._operations.exact_json import Raw, elements, members
from postbus._tools.server.replies import Error
from postbus._tools.server.resources import take_id_from_query
from postbus._tools.server.tenancy import with_dependencies

M = TypeVar("M", bound=BaseModel)

MAX_MESSAGES = 10_000  # in one request: reading more would keep the server from its other clients

_EXACT = ("payload", "value", "state", "reply", "result", "progress")


def _exact(value: Raw | None) -> Raw:
    return value or Raw("null")


AnyJson = Annotated[Raw, PlainValidator(_exact), WithJsonSchema({})]
JsonObject = Annotated[Raw, PlainValidator(_exact), WithJsonSchema({"type": "object"})]


async def json_text(request: Request) -> str:
    """The body, which is valid JSON."""
    try:
        return json_value("The body", (await request.body()).decode("utf-8-sig", "surrogateescape"))
    except InvalidInput as problem:
        raise HTTPException(400, str(problem)) from None


def listed(array: str) -> list[str]:
    """The text of each message."""
    texts = list(islice(elements(array), MAX_MESSAGES + 1))
    if len(texts) > MAX_MESSAGES:
        raise InvalidInput(f"One request may publish {MAX_MESSAGES:,} messages. Split them among several.")
    return texts


def fields(text: str, *, is_nested: bool = False) -> dict[str, Any]:
    if not text.startswith("{"):
        raise InvalidInput(f"{'Each of the messages' if is_nested else 'The body'} must be a JSON object.")
    found: dict[str, Any] = {}
    for name, value in members(text).items():
        if name in _EXACT and value != "null":
            found[name] = Raw(value)
        elif name == "messages" and value.startswith("[") and not is_nested:
            found[name] = [fields(element, is_nested=True) for element in listed(value)]
        else:
            try:
                found[name] = json.loads(value)
            except (ValueError, RecursionError):
                raise InvalidInput(f"The field {name!r} holds too long a number or too deep a nesting.") from None
    return found


def validated(model: type[M], text: str) -> M:
    """Checks the body of a route that reads its own."""
    try:
        return model.model_validate(fields(text))
    except ValidationError as problem:
        raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in problem.errors()]) from None


def _check_query(request: Request, parameters: list[str]) -> None:
    """A filter that was passed over would widen the answer."""
    known = [*parameters, "id"] if request.path_params else parameters
    for name in request.query_params:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise InvalidInput(f"{name[:200]!a} is no query parameter of this route. It takes: {takes}.")
        if len(request.query_params.getlist(name)) > 1:
            raise InvalidInput(f"The query parameter {name!r} takes one value. Make a request for each.")


class _ExactRequest(Request):
    parsed: dict[str, Any]

    async def json(self) -> dict[str, Any]:
        return self.parsed


class _ExactRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        parameters = [field.alias for each in with_dependencies(self.dependant) for field in each.query_params]

        async def handle_exactly(request: Request) -> Response:
            request = _ExactRequest(request.scope, request.receive)
            _check_query(request, parameters)
            take_id_from_query(request)
            # The body is parsed here, since FastAPI would hide the reason for a refusal. A route with no use for
            # a body reads it too, so that it does not act on a request that is then refused for its size.
            if await request.body() and self.body_field:
                request.parsed = fields(await json_text(request))
            return await handle(request)

        return handle_exactly


def api_router(tag: str) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": Error, "description": "Refused. Nothing was changed."},
        503: {"model": Error, "description": "The database is out of reach. A write may have happened."},
    }
    return APIRouter(prefix="/api", tags=[tag], route_class=_ExactRoute, responses=errors)
