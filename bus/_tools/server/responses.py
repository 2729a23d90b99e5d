"""Answers as JSON, and errors in one shape."""

from collections.abc import Mapping
from typing import Any

import asyncpg
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, JSONResponse, Response

from postbus._model.errors import DatabaseUnavailable, InvalidInput, NotFound, PostbusError, SchemaError
from postbus._operations.exact_json import dumps
from postbus._tools.server.mounting import place_of

ERRORS = {
    400: "malformed",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    415: "unsupported_media_type",
    422: "invalid",
    500: "internal",
    503: "unavailable",
}
_STATUSES = {InvalidInput: 422, NotFound: 404, DatabaseUnavailable: 503, SchemaError: 503, PostbusError: 409}
# Starlette logs what reaches only the handler for Exception, so these have their own.
_EXPECTED = (PostbusError, HTTPException, RequestValidationError, ClientDisconnect, asyncpg.InsufficientPrivilegeError)
_NO_SUCH_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>No such page · Postbus</title><link rel="icon" href="{root}assets/icon.svg">
<link rel="stylesheet" href="{root}assets/base.css"><link rel="stylesheet" href="{root}assets/widgets.css">
<script src="{root}assets/theme.js"></script>
<main><h1>No such page</h1><section class="card"><div class="empty"><h2>There is no page at this address</h2>
<p><a href="{root}">Go to the overview</a>, or <a href="{root}tasks">search the tasks</a>.</p></div></section></main>
</html>
"""


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


def root_of(request: Request) -> str:
    """The server's root as a relative address, which holds under a proxy's prefix too."""
    return "../" * (place_of(request).route.count("/") - 1) or "./"


def wants_page(request: Request) -> bool:
    return request.method == "GET" and "text/html" in request.headers.get("accept", "")


def download(text: str, name: str) -> Response:
    return Response(text, media_type="text/plain", headers={"Content-Disposition": f'attachment; filename="{name}"'})


def error(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Json:
    retry = {"Retry-After": "1"} if status == 503 else {}
    return Json({"error": ERRORS.get(status, "error"), "detail": detail}, status, {**retry, **(headers or {})})


def too_large(limit: int) -> Json:
    detail = (
        f"The body is larger than this server's limit of {limit:,} bytes. "
        "Store the content elsewhere and send a reference, "
        "or raise the limit: `postbus serve --max-body`, or `max_body` of create_app."
    )
    return error(413, detail, {"Connection": "close"})  # or the server would go on reading the body


def handle_errors(app: FastAPI) -> None:
    for kind in (*_EXPECTED, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, problem: Exception) -> Response:
    visitor = getattr(request.state, "visitor", None)
    match problem:
        case DatabaseUnavailable() | SchemaError() if visitor and visitor.holder.tenant:  # their texts name its host
            return error(503, "The server cannot use its database now. Repeat the request later.")
        case PostbusError():
            return error(next(code for kind, code in _STATUSES.items() if isinstance(problem, kind)), str(problem))
        case RequestValidationError():
            return error(422, " ".join(_complaint(each) for each in problem.errors()[:10]))
        case HTTPException(status_code=413):
            return too_large(request.app.state.max_body)
        case HTTPException(status_code=404, detail="Not Found") if wants_page(request) and not _is_for_api(request):
            return HTMLResponse(_NO_SUCH_PAGE.format(root=root_of(request)), 404)
        case HTTPException(status_code=404, detail="Not Found"):
            return error(404, "There is no such route. This app's /openapi.json lists them; write a / in an id as %2F.")
        case HTTPException():
            return error(problem.status_code, problem.detail, problem.headers)
        case ClientDisconnect():
            return error(400, "The body ended early.")
        case asyncpg.InsufficientPrivilegeError():
            return error(403, f"Postgres refused: {problem}. Grant the server's role that right.")
    return error(500, "The server met an error that it did not expect. Its log has the details.")


def _is_for_api(request: Request) -> bool:
    return place_of(request).route.startswith("/api/")


def _complaint(problem: Mapping[str, Any]) -> str:
    """Words one validation error. It leaves the value out, which may be long or private."""
    place = ".".join(map(str, problem["loc"][1:] or problem["loc"]))[:200]
    text = "This is no field of this request" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{place}: {text.removeprefix('Value error, ').rstrip('.')}."
