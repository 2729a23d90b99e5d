"""The HTTP API and the dashboard as an ASGI app, to mount in your own. It needs the `server` extra."""

import inspect
from functools import partial
from importlib.util import find_spec
from typing import get_args

if not all(map(find_spec, ("fastapi", "prometheus_client"))):
    raise ImportError("postbus.server needs an extra: pip install '/path/to/clone[server]'")

from fastapi.params import Depends
from starlette.types import ASGIApp

from postbus._bus import Bus
from postbus._model import checks
from postbus._model.errors import InvalidInput, PostbusError
from postbus._tools.server.access import ALL_TENANTS, Access, Authorize
from postbus._tools.server.app import build_app
from postbus._tools.server.backend import Backend
from postbus._tools.server.settings import MAX_BODY
from postbus._tools.server.visitors import Authority

__all__ = ["ALL_TENANTS", "Access", "create_app"]

_ASK_EVERY = 5.0  # seconds
# What the host's middleware put on a request goes stale, and a server may wait for all streams before it shuts down.
_LONGEST_VISIT = 300.0


def create_app(bus: Bus, *, authorize: Authorize, max_body: int = MAX_BODY) -> ASGIApp:
    """Returns an app for `app.mount("/postbus", ...)`, or for uvicorn to run alone. It hosts no agents.

    bus        must be open while the host serves: put `async with bus:` in its lifespan. Alone, the app opens it.
    authorize  is called with each request, and again every few seconds while that streams. It returns an Access,
               None for a 401, or a Response such as a redirect, or it raises HTTPException. Unless it is async,
               it runs in a thread.
    max_body   the largest request body, in bytes
    """
    if not isinstance(bus, Bus):
        raise InvalidInput(f"create_app takes a Bus, not a {type(bus).__name__}: create_app(Bus(dsn), authorize=...).")
    _check_signature(authorize)
    return build_app(
        Authority(authorize, _ASK_EVERY, _LONGEST_VISIT),
        backend=partial(_backend_of, bus),
        alone=bus,
        max_body=checks.whole("max_body", max_body, most=checks.MAX_VALUE_BYTES),
    )


def _backend_of(bus: Bus) -> Backend:
    """The apps of a bus share one. It starts on first use, so that a worker or script with the same bus has none."""
    try:
        connections = bus._opened()
    except PostbusError:
        raise PostbusError(
            "The bus of this app is not open in the server's event loop. Put `async with bus: yield` in the lifespan "
            "of the outermost application. In a test, run that lifespan: `with TestClient(app) as client:`."
        ) from None
    if Backend not in connections.kept:
        connections.kept[Backend] = Backend(connections.dsn)
        connections.kept[Backend].start()
    backend: Backend = connections.kept[Backend]
    return backend


def _check_signature(authorize: Authorize) -> None:
    try:
        signature = inspect.signature(authorize)
        signature.bind("request")
    except TypeError:
        raise InvalidInput("authorize must be a function of the request alone: def authorize(request): ...") from None
    for name, parameter in signature.parameters.items():
        if any(isinstance(each, Depends) for each in (parameter.default, *get_args(parameter.annotation))):
            raise InvalidInput(
                f"The parameter {name!r} of authorize uses Depends, which FastAPI does not resolve for a mounted app. "
                "Take the request alone, and call the dependency yourself."
            )
