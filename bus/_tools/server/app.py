"""Puts the routes together behind the guard."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from postbus._db import schema
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._db.listener import Listener
from postbus._model.errors import PostbusError
from postbus._tools.server import agents, dashboard, events, forks, health, messages, metrics, sign_in, tasks, waits
from postbus._tools.server.guard import Guard
from postbus._tools.server.resources import ServingDatabase
from postbus._tools.server.responses import handle_errors
from postbus._tools.server.settings import Settings
from postbus._tools.server.visitors import Visitors
from postbus.recovery.sweep.sweeper import Sweeper

log = logging.getLogger("postbus")


def create_app(dsn: Dsn, settings: Settings, visitors: Visitors, stopping: asyncio.Event) -> ASGIApp:
    """Streams and waiting claims end once `stopping` is set."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Separate pools, so that neither many streams, slow requests nor wrong tokens hold up the rest.
        async with (
            ServingDatabase(dsn, 8) as app.state.db,
            ServingDatabase(dsn, 2) as app.state.streams_db,
            ServingDatabase(dsn, 3) as app.state.probe_db,
            visitors.db,
        ):
            app.state.listener = Listener(dsn)
            sweeping = asyncio.create_task(_sweep(app.state.probe_db), name="postbus sweeper")
            try:
                yield
            finally:
                sweeping.cancel()
                await asyncio.wait([sweeping])
                await app.state.listener.close()

    app = FastAPI(
        title="Postbus",
        summary="A durable event bus on Postgres for multi-agent jobs.",
        version=version("postbus"),
        docs_url=None,  # both stock pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        max_body_size=settings.max_body,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"logs": False},  # its logs would quote payloads
    )
    app.state.settings, app.state.visitors, app.state.stopping = settings, visitors, stopping
    handle_errors(app)
    for module in (messages, tasks, forks, waits, events, agents, health, sign_in):
        app.include_router(module.router)
    for module in (metrics, dashboard):
        app.include_router(module.router, include_in_schema=False)
    _document_token(app)
    return Guard(app, visitors, settings.max_body)


def _document_token(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, object]:
        document = generate()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]


async def _sweep(db: Database) -> None:
    """Agents over HTTP may be the only ones, and then no worker times out tasks or frees expired leases."""
    last_warning = None
    while True:
        try:
            await schema.require(db)
            last_warning = None
            await Sweeper(db).run()
        except Exception as error:
            if str(error) != last_warning:
                last_warning = str(error)
                log.warning("Not ready. %s", error, exc_info=not isinstance(error, PostbusError))
        await asyncio.sleep(1)
