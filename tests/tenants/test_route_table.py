"""Each route of the app either refuses a tenant, or is one that the tests of isolation walk."""

import re

import pytest
from fastapi import APIRouter
from fastapi.routing import APIRoute, iter_route_contexts

from postbus._tools.server import app as app_module
from postbus._tools.server.guard import Guard
from postbus._tools.server.tenancy import NO_DATA, Tenant
from tests.support.serving import client, ok, served
from tests.support.tokens import Tokens
from tests.tenants.test_tenant_dashboard import BY_ID, FILES, LISTS
from tests.tenants.test_tenant_routes import CALLS, CREATING, FORBIDDEN, PUBLIC, SWEEPING

WITHOUT_DATA = FILES | {"/openapi.json", "/api/session"}


@pytest.fixture
async def serving(dsn, monkeypatch):
    """The app behind the guard of `postbus serve`, and the clients of an operator and a tenant."""
    apps = []
    monkeypatch.setattr(app_module, "Guard", lambda app, *more: apps.append(app) or Guard(app, *more))
    token = await Tokens(dsn).create("ann", "--tenant", "a")
    async with served(dsn) as operator, client(operator.base_url, token) as tenant:
        yield *apps, operator, tenant


async def test_each_route_refuses_a_tenant_or_is_walked(serving):
    app, _, tenant = serving
    walked = {*CALLS, *CREATING, *SWEEPING, *PUBLIC}
    pages = {f"/dashboard/{name}" for name in (*LISTS, *BY_ID)}
    closed = set()
    for route in iter_route_contexts(app.routes):
        assert isinstance(route.original_route, APIRoute), f"The app's dependencies do not close {route.path}"
        is_walked = (
            route.name in walked if route.include_in_schema else route.path in pages and route.methods == {"GET"}
        )
        if is_walked or route.name in PUBLIC or route.path in WITHOUT_DATA:
            continue
        for method in route.methods:
            response = await tenant.request(method, re.sub(r"{.*?}", "x", route.path))
            assert response.status_code == 403, f"A tenant reaches {method} {route.path}, and no test walks it"
        closed.add(route.name)
    assert closed >= {*FORBIDDEN, "metrics", "workers", "series"}
    for path in WITHOUT_DATA:
        assert (await tenant.get(path.format(name="main.js"))).status_code == 200, path


async def test_a_plain_router_is_closed_until_a_route_opens_itself(serving):
    app, operator, tenant = serving

    async def silent():
        return "all"

    async def confined(tenant: Tenant):
        return tenant

    router = APIRouter()
    router.add_api_route("/silent", silent)
    router.add_api_route("/confined", confined)
    router.add_api_route("/harmless", silent, dependencies=[NO_DATA])
    app.include_router(router)
    paths = ("/silent", "/confined", "/harmless")
    assert [(await tenant.get(path)).status_code for path in paths] == [403, 200, 200]
    assert [ok(await operator.get(path)) for path in paths] == ["all", None, "all"]
    assert ok(await tenant.get("/confined")) == "a"
