"""Tokens, and the cookie that stands for one in a browser."""

import hashlib
import hmac
import time
from base64 import b64encode

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, Response

from postbus._tools.server.responses import Json, error
from postbus._tools.server.settings import Settings

SESSION_PATH = "/api/session"
_LIFETIME = 12 * 3600

router = APIRouter(include_in_schema=False)

# The page is whole in itself, since nothing else is served without a token.
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
form { display: grid; gap: .6rem; max-width: 22rem; margin: 18vh auto 0; padding: 0 1rem }
h1, p { margin: 0 }
input, button { font: inherit; padding: .45rem .6rem }
[role=alert] { color: light-dark(#b3261e, #ffb4ab) }
"""
# A link from another site arrives without the cookie, so the page first looks whether it has one after all.
_SCRIPT = f"""
const form = document.forms[0], alert = document.querySelector("[role=alert]");
const again = () => location.hash ? location.reload() : location.replace(location.href);
fetch("{SESSION_PATH}").then(answer => answer.ok && again());
form.addEventListener("submit", async event => {{
  event.preventDefault();
  const headers = {{authorization: "Bearer " + form.token.value.trim()}};
  const answer = await fetch("{SESSION_PATH}", {{method: "POST", headers}}).catch(() => null);
  if (answer?.ok) again();
  else alert.textContent = answer?.status === 403 ? (await answer.json()).detail : "That token was not accepted.";
}});
"""
_PAGE = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in to Postbus</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<main><form><h1>Postbus</h1><p>Sign in with this server's POSTBUS_TOKEN, or its read-only token.</p>
<label for="token">Token</label><input id="token" type="password" autocomplete="current-password" required autofocus>
<button>Sign in</button><p role="alert"></p></form></main><script>{_SCRIPT}</script></html>
"""


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_hash(_SCRIPT)}; style-src {_hash(_STYLE)}; img-src data:; connect-src 'self'; "
    "form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
)


def access_of(request: Request, settings: Settings) -> str | None:
    """Returns "write", "read" or None."""
    if not settings.tokens:
        return "write"
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        accepted = settings.tokens
    else:
        given = request.cookies.get(_cookie_name(request), "")
        expiry = given.partition(".")[0]
        if not (len(expiry) <= 12 and expiry.isdecimal() and int(expiry) > time.time()):
            return None
        accepted = {access: _session(token, expiry) for access, token in settings.tokens.items()}
    secret = given.strip().encode(errors="replace")
    return next((access for access, text in accepted.items() if hmac.compare_digest(secret, text.encode())), None)


def refusal(request: Request) -> Response:
    challenge = {"WWW-Authenticate": 'Bearer realm="postbus"'}
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(_PAGE, 401, {**challenge, "Content-Security-Policy": _POLICY})
    return error(401, "This server needs its token: send the header `Authorization: Bearer TOKEN`.", challenge)


def _session(token: str, expiry: str) -> str:
    """The cookie's value. It hides the token, is good at every server with that token, and ends when that changes."""
    return f"{expiry}.{hmac.new(token.encode(), f'postbus session {expiry}'.encode(), 'sha256').hexdigest()}"


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, where two servers would sign each other out."""
    return "postbus_" + hashlib.sha256(request.headers.get("host", "").encode()).hexdigest()[:8]


@router.get(SESSION_PATH)
async def session(request: Request) -> Json:
    return Json({"access": request.state.access, "guarded": bool(request.app.state.settings.tokens)})


@router.post(SESSION_PATH)
async def sign_in(request: Request) -> Response:
    response = await session(request)
    if token := request.app.state.settings.tokens.get(request.state.access):
        if not request.headers.get("authorization", "").lower().startswith("bearer "):
            return refusal(request)  # a cookie must not renew itself
        response.set_cookie(
            _cookie_name(request),
            _session(token, str(int(time.time()) + _LIFETIME)),
            max_age=_LIFETIME,
            httponly=True,
            samesite="strict",
            secure=request.headers.get("origin", "").startswith("https:"),
        )
    return response


@router.delete(SESSION_PATH)
async def sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(_cookie_name(request), httponly=True, samesite="strict")
    return response
