"""What a browser sees before it is let in. Each page is whole in itself, as nothing else is served to a stranger."""

import hashlib
from base64 import b64encode
from html import escape

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from postbus._tools.server.credentials import CHALLENGE
from postbus._tools.server.responses import root_of

LINK_PATH = "/sign-in"

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
main, form { display: grid; gap: .6rem }
main { max-width: 24rem; margin: 18vh auto 0; padding: 0 1rem }
h1, p { margin: 0 }
input, button { font: inherit; padding: .45rem .6rem }
[role=alert] { color: light-dark(#b3261e, #ffb4ab) }
"""
_SCRIPT = """
const form = document.forms[0], alert = document.querySelector("[role=alert]");
const session = form.dataset.root + "api/session";

function enter() {
  if (location.pathname.endsWith("/sign-in")) location.replace(form.dataset.root);
  else if (location.hash) location.reload();
  else location.replace(location.href);
}

async function signIn(token, ifWrong) {
  alert.textContent = "";
  if (!/^[!-~]+$/.test(token)) return (alert.textContent = ifWrong);
  const options = {method: "POST", headers: {authorization: "Bearer " + token}, signal: AbortSignal.timeout(20000)};
  const answer = await fetch(session, options).catch(() => null);
  if (answer?.ok) return enter();
  if (answer?.status === 401) return (alert.textContent = ifWrong);
  const {detail} = (await answer?.json().catch(() => null)) ?? {};
  const reason = !answer
    ? "The server does not answer. Check that it is running."
    : detail ?? `The server, or a proxy in front of it, answered ${answer.status}.`;
  alert.textContent = `${reason} Your token may well be right: try again.`;
  form.token.value ||= token;
}

function followLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token, "That link was not accepted. A server's own link ends when it stops: use the one it printed last.");
  return true;
}

form.addEventListener("submit", event => {
  event.preventDefault();
  signIn(form.token.value.trim(), "That token was not accepted. It may be mistyped or revoked.");
});
addEventListener("hashchange", followLink);
// A link from another site arrives without the cookie, so the page looks whether it has one after all.
if (!followLink()) fetch(session).then(answer => answer.ok && enter(), () => {});
"""
_FORM = """<p>Sign in with the link that <code>postbus serve</code> printed, or with a token.
<code>postbus token create NAME</code> makes one.</p>
<form data-root="{root}"><label for="token">Token</label>
<input id="token" type="password" autocomplete="current-password" required autofocus>
<button>Sign in</button><p role="alert"></p></form><script>{script}</script>"""


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_hash(_SCRIPT)}; style-src {_hash(_STYLE)}; img-src data:; connect-src 'self'; "
    "form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
)


def link(url: str, token: str) -> str:
    """A browser sends a fragment to nobody, so the token reaches no access log and no Referer."""
    return f"{url}{LINK_PATH}#token={token}"


def form(request: Request) -> Response:
    return _page("Sign in to Postbus", _FORM.format(root=root_of(request), script=_SCRIPT), 401, CHALLENGE)


def signed_out() -> Response:
    """For an app whose host has the sign-in."""
    return _page("Not signed in", "<p>You are not signed in. Sign in to this site, then come back.</p>", 401, {})


def outage(reason: str) -> Response:
    text = f'<p role="alert">{escape(reason)} Trying again.</p>'
    return _page("Postbus is unavailable", text, 503, {"Refresh": "3", "Retry-After": "1"})


def _page(title: str, body: str, status: int, headers: dict[str, str]) -> Response:
    text = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<main><h1>Postbus</h1>{body}</main></html>
"""
    return HTMLResponse(text, status, {**headers, "Content-Security-Policy": _POLICY})
