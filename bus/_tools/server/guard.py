"""Stands in front of every route: the token, other sites, and what a body may be."""

import asyncio
import re
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from postbus._tools.server import sign_in
from postbus._tools.server.responses import error, too_large
from postbus._tools.server.settings import Settings, is_loopback

HEALTH_PATHS = ("/healthz", "/readyz")

_LINGER = 5.0
_READS = ("GET", "HEAD")
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([^:]+))(?::[0-9]+)?")
_JSON = re.compile(r"application/([\w.-]+\+)?json")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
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
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        hangs_up = False

        async def send_guarded(message: Message) -> None:
            nonlocal hangs_up
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                hangs_up = headers.get("connection") == "close"
            elif hangs_up and not message.get("more_body"):
                await send({**message, "more_body": True})
                await _linger(receive)
                message = {"type": "http.response.body"}
            await send(message)

        # Routes match the path as it was sent, and decode their ids themselves.
        scope["path"] = scope["raw_path"].decode("ascii")
        request = Request(scope)
        refusal = self._refusal(request)
        if refusal and _has_body(request):
            refusal.headers["Connection"] = "close"  # or the server would go on reading the body
        await (refusal or self._app)(scope, receive, send_guarded)

    def _refusal(self, request: Request) -> Response | None:
        settings, path, reads = self._settings, request.scope["path"], request.method in _READS
        access = request.state.access = sign_in.access_of(request, settings)
        if access is None and not (reads and path in HEALTH_PATHS):
            return sign_in.refusal(request)
        # A site can point its own name at 127.0.0.1 and so pass for this one. But it has no token.
        if not settings.tokens and not _names_loopback(request.headers.get("host", "")):
            return error(403, "With no POSTBUS_TOKEN, this server answers only to localhost, 127.0.0.1 and [::1].")
        if _is_from_another_site(request):
            return error(
                403, "A page on another site may not use this server. A proxy must pass the Host header unchanged."
            )
        if access == "read" and not reads and path != sign_in.SESSION_PATH:
            return error(403, "This token is read-only. Use POSTBUS_TOKEN to change anything.")
        if int(request.headers.get("content-length", 0)) > settings.max_body:
            return too_large(settings.max_body)
        # No form can send JSON, and no script on another site may without a preflight, which nothing here answers.
        content_type = request.headers.get("content-type")
        if not reads and (_has_body(request) if content_type is None else not is_json(content_type)):
            return error(415, "Send JSON, with the header `Content-Type: application/json`.")
        return None


async def _linger(receive: Receive) -> None:
    """Closing on a client that is still sending resets the connection, and it would never read the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER):
            while (await receive()).get("more_body"):
                pass


def _has_body(request: Request) -> bool:
    return "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > 0


def _names_loopback(host: str) -> bool:
    parts = _HOST.fullmatch(host)
    return parts is not None and is_loopback(parts[1] or parts[2])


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
    return fetched != ("GET", "navigate", "document") or request.scope["path"].startswith("/api/")
