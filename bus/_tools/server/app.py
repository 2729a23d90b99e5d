"""Puts the routes together behind the guard."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from postbus._tools.server import agents, dashboard, events, forks, health, messages, metrics, sign_in, tasks, waits
from postbus._tools.server.backend import Backend
from postbus._tools.server.credentials import Credentials
from postbus._tools.server.guard import Guard
from postbus._tools.server.mounting import place_of
from postbus._tools.server.responses import handle_errors
from postbus._tools.server.tenancy import CLOSED, NO_DATA
from postbus._tools.server.visitors import Authority


def build_app(
    authority: Authority,
    *,
    backend: Callable[[], Backend],
    alone: AbstractAsyncContextManager[object],
    max_body: int,
    credentials: Credentials | None = None,
) -> ASGIApp:
    """`backend` is called for each request. With `credentials`, browsers sign in and out with tokens.

    `alone` is entered for the app's lifespan, which it has only if it is not mounted.
    """

    def prepare() -> None:
        now, state = backend(), app.state
        state.db, state.streams_db, state.probe_db = now.db, now.streams_db, now.probe_db
        state.listener, state.stopping = now.listener, now.stopping

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with alone:
            prepare()
            yield

    app = FastAPI(
        title="Postbus",
        summary="A durable event bus on Postgres for multi-agent jobs.",
        version=version("postbus"),
        openapi_url=None,  # also leaves out both stock pages, which load their scripts from a CDN
        redirect_slashes=False,
        dependencies=[CLOSED],
        lifespan=lifespan,
        max_body_size=max_body,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"logs": False},  # its logs would quote payloads
    )
    app.state.max_body, app.state.credentials = max_body, credentials
    handle_errors(app)
    for module in (messages, tasks, forks, waits, events, agents, health):
        app.include_router(module.router)
    for module in (metrics, dashboard):
        app.include_router(module.router, include_in_schema=False)
    if credentials:
        app.include_router(sign_in.router)
    app.add_api_route(
        "/openapi.json", _openapi, methods=["GET", "HEAD"], dependencies=[NO_DATA], include_in_schema=False
    )
    return Guard(app, authority, max_body, prepare)


async def _openapi(request: Request) -> JSONResponse:
    document = dict(request.app.openapi())
    if prefix := place_of(request).prefix:
        document["servers"] = [{"url": prefix}]
    if request.app.state.credentials:
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        document |= {"components": document["components"] | {"securitySchemes": schemes}, "security": [{"token": []}]}
    return JSONResponse(document)
