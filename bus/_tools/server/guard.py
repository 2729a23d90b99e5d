"""Stands in front of every route: `authorize`, other sites, and what a body may be."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from postbus._model.errors import DatabaseUnavailable, PostbusError
from postbus._operations import audit
from postbus._tools.server import sign_in, sign_in_page
from postbus._tools.server.mounting import own_scope, place_of
from postbus._tools.server.responses import error, too_large, wants_page
from postbus._tools.server.visitors import Authority, Visitor

log = logging.getLogger("postbus")

HEALTH_PATHS = ("/healthz", "/readyz")

_LINGER = 5.0
_SLOW_BODY = 1.0  # seconds
_READS = ("GET", "HEAD")
_JSON = re.compile(r"application/([\w.-]+\+)?json")
_POLICY = "Content-Security-Policy"
_HEADERS = {
    _POLICY: "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_json(content_type: str) -> bool:
    return bool(_JSON.fullmatch(media_type(content_type)))


class Guard:
    """`prepare` readies the app for a request, or raises PostbusError."""

    def __init__(self, app: ASGIApp, authority: Authority, max_body: int, prepare: Callable[[], None]) -> None:
        self._app = app
        self._authority = authority
        self._max_body = max_body
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
            return

        request = Request(own_scope(scope))
        verdict = await self._verdict(request, Request(scope))
        if isinstance(verdict, Response):
            added = {name: value for name, value in _HEADERS.items() if name != _POLICY}  # it may be the host's page
            if _has_body(request):
                added["Connection"] = "close"  # or the server would go on reading the body
            await verdict(scope, receive, _guarded(send, receive, added))
            return
        send = _guarded(send, receive, _HEADERS, place_of(request).prefix)
        if verdict is None:
            await self._app(request.scope, receive, send)
        else:
            request.state.visitor = verdict
            with audit.acting_as(verdict.holder.name):
                await self._app(request.scope, _checking(receive, verdict) if _has_body(request) else receive, send)

    async def _verdict(self, request: Request, hosts_request: Request) -> Visitor | Response | None:
        """Who is let in, or the refusal. None lets a health probe in."""
        (prefix, route), reads = place_of(request), request.method in _READS
        try:
            self._prepare()
        except PostbusError as problem:
            log.error("%s", problem)
            return error(503, str(problem))
        if not route:  # the pages' relative addresses need the slash
            query = request.scope["query_string"].decode("latin-1")
            return RedirectResponse(f"{prefix}/?{query}" if query else f"{prefix}/")
        if reads and route in HEALTH_PATHS:
            return self._bad_request(request)
        try:
            access = await self._authority.ask(hosts_request)
        except HTTPException as refusal:
            if "app" in hosts_request.scope:
                raise  # the host's exception handlers answer, as for its own routes
            return error(refusal.status_code, refusal.detail, refusal.headers)
        if access is None:
            return sign_in_page.signed_out() if wants_page(request) else error(401, "You are not signed in.")
        if isinstance(access, Response):
            return access
        if not (access.write or reads or route == sign_in.SESSION_PATH):
            return error(403, "Your access is read-only. To change anything, use a token or account that may write.")
        return self._bad_request(request) or Visitor(self._authority, hosts_request, access)

    def _bad_request(self, request: Request) -> Response | None:
        if _is_from_another_site(request):
            return error(
                403, "A page on another site may not use this server. A proxy must pass the Host header unchanged."
            )
        if int(request.headers.get("content-length", 0)) > self._max_body:
            return too_large(self._max_body)
        # No form can send JSON, and no script on another site may without a preflight, which nothing here answers.
        content_type = request.headers.get("content-type")
        is_other = _has_body(request) if content_type is None else not is_json(content_type)
        if is_other and request.method not in _READS:
            return error(415, "Send JSON, with the header `Content-Type: application/json`.")
        return None


def _guarded(send: Send, receive: Receive, added: Mapping[str, str], prefix: str = "") -> Send:
    """Adds the headers that an answer lacks, and puts the prefix before a Location from the app's root."""
    hangs_up = False

    async def send_guarded(message: Message) -> None:
        nonlocal hangs_up
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in added.items():
                headers.setdefault(name, value)
            if headers.get("location", "").startswith("/"):
                headers["location"] = prefix + headers["location"]
            hangs_up = headers.get("connection") == "close"
        elif hangs_up and not message.get("more_body"):
            await send({**message, "more_body": True})
            await _linger(receive)
            message = {"type": "http.response.body"}
        await send(message)

    return send_guarded


def _checking(receive: Receive, visitor: Visitor) -> Receive:
    """A request whose body is slow to arrive must not act on access that was revoked meanwhile."""

    async def receive_checked() -> Message:
        message = await receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            try:
                await visitor.check(unless_within=_SLOW_BODY)
            except DatabaseUnavailable as problem:
                raise HTTPException(503, str(problem)) from None  # FastAPI answers any other with a 400
        return message

    return receive_checked


async def _linger(receive: Receive) -> None:
    """Closing on a client that is still sending resets the connection, and it would never read the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER):
            while (await receive()).get("more_body"):
                pass


def _has_body(request: Request) -> bool:
    return "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > 0


def _is_from_another_site(request: Request) -> bool:
    """Another port of this host is another site too."""
    headers = request.headers
    host = headers.get("host", "").lower()
    if any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in headers.getlist("origin")):
        return True
    if headers.get("sec-fetch-site", "none") in ("same-origin", "none"):
        return False
    # A link, as in an alert, may open a page of the dashboard. The page with the link gets to see nothing.
    fetched = (request.method, headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest"))
    return fetched != ("GET", "navigate", "document") or place_of(request).route.startswith("/api/")
