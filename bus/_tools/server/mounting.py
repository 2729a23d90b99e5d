"""Tells the prefix under which the app is reached from the route, and keeps the host's scope apart from the app's."""

import re
from itertools import chain, islice
from typing import NamedTuple
from urllib.parse import quote, unquote

from starlette.requests import Request
from starlette.types import Scope

_PLACE = "postbus.place"
_DEEPEST_PREFIX = 32  # segments
# What the host's routing left in the scope, which the app's own would take for its own.
_HOSTS_OWN = ("app_root_path", "endpoint", "fastapi", "path_params", "route", "router")


class Place(NamedTuple):
    """Both parts of a request's path, percent-encoded."""

    prefix: str  # as the client sees it: a proxy's root_path, and the mounts
    route: str  # as it was sent, so that a %2F in an id does not end it


def place_of(request: Request) -> Place:
    place: Place = request.scope.get(_PLACE) or _split(request.scope)
    return place


def own_scope(host: Scope) -> Scope:
    """The request as if the app stood alone at the root. Its `app` and `state` will not be the host's."""
    place = _split(host)
    kept = {name: value for name, value in host.items() if name not in _HOSTS_OWN}
    return kept | {"path": place.route, "root_path": "", "state": {}, _PLACE: place}


def _split(scope: Scope) -> Place:
    path, root = scope["path"], scope.get("root_path", "")
    # uvicorn puts a proxy's root_path before the path. FastAPI(root_path=...) does not, so the mounts alone lead it.
    mounts = root.removeprefix(scope.get("app_root_path", ""))
    lead = next((each for each in (root, mounts) if f"{path}/".startswith(f"{each}/")), "")
    prefix = quote(re.sub("/+", "/", root).rstrip("/"))
    return Place(prefix, _as_sent(scope.get("raw_path") or b"", lead, path.removeprefix(lead)))


def _as_sent(raw_path: bytes, lead: str, route: str) -> str:
    """Finds the route in the raw path, by what it decodes to or else by what leads it.

    Middleware may have rewritten the decoded path's lead, and Starlette's TestClient decodes a path twice.
    """
    sent = quote(raw_path, safe=bytes(range(33, 127)))
    cuts = [slash.start() for slash in islice(re.finditer("/", sent), _DEEPEST_PREFIX)]
    by_route = (cut for cut in cuts if unquote(sent[cut:]) == route)
    by_lead = (cut for cut in cuts if unquote(sent[:cut]) == lead)
    return next((sent[cut:] for cut in chain(by_route, by_lead)), quote(route))
