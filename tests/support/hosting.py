"""Serves an application of the test's own, in which Postbus is mounted, on a loopback port."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import uvicorn
from fastapi import FastAPI

from postbus._tools.server.running import listen, url_of
from postbus.server import ALL_TENANTS, Access, create_app
from tests.support import until
from tests.support.serving import client

OPERATOR = Access(actor="olga", tenant=ALL_TENANTS, write=True)


def host_of(bus, authorize=lambda request: OPERATOR, prefix="/postbus", **options):
    """The options are FastAPI's."""

    @asynccontextmanager
    async def lifespan(app):
        async with bus:
            yield

    host = FastAPI(lifespan=lifespan, **options)
    host.mount(prefix, create_app(bus, authorize=authorize))
    return host


@asynccontextmanager
async def hosted(app, **options):
    """Yields an httpx client with no token. The options are uvicorn's."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **options))
    server.capture_signals = nullcontext
    with listen("127.0.0.1", 0) as listening:
        serving = asyncio.create_task(server.serve([listening]))
        try:
            await until(lambda: server.started or serving.done())
            async with client(url_of(listening), None) as http:
                yield http
        finally:
            server.should_exit = True
            await serving
