"""The host's own sign-in decides who gets into a mounted app."""

import threading
from dataclasses import replace
from typing import Annotated

import pytest
from fastapi import Depends, HTTPException
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse

from postbus import Bus, InvalidInput
from postbus.server import ALL_TENANTS, Access, create_app
from tests.support import until
from tests.support.hosting import OPERATOR, host_of, hosted
from tests.support.serving import ok, refused
from tests.support.tokens import tokens_fixture  # noqa: F401

JOB = {"type": "A", "payload": {}, "task_id": "job"}
EVENTS = "/postbus/api/tasks/job/events"


class Scripted:
    """An `authorize` that returns or raises what the test says."""

    def __init__(self):
        self.verdict, self.calls = OPERATOR, 0

    async def __call__(self, request):
        self.calls += 1
        if isinstance(self.verdict, Exception):
            raise self.verdict
        return self.verdict


def test_access_has_safe_defaults():
    assert Access(actor="ada", tenant="acme").write is False
    with pytest.raises(TypeError, match="tenant"):
        Access(actor="ada")
    with pytest.raises(InvalidInput, match="ALL_TENANTS"):
        Access(actor="ada", tenant=None)
    for wrong in ({"tenant": ""}, {"tenant": " "}, {"tenant": 7}, {"actor": None}, {"actor": ""}, {"write": "false"}):
        with pytest.raises(InvalidInput, match=next(iter(wrong))):
            Access(**{"actor": "ada", "tenant": ALL_TENANTS} | wrong)


def test_what_cannot_be_called_with_a_request_is_refused_at_once():
    def with_dependency(user: Annotated[str, Depends(str)]): ...

    for authorize in (None, OPERATOR, lambda: None, lambda request, user: None, with_dependency):
        with pytest.raises(InvalidInput, match="authorize"):
            create_app(Bus(), authorize=authorize)
    with pytest.raises(InvalidInput, match="takes a Bus"):
        create_app("postgresql://", authorize=Scripted())


async def test_authorize_sees_the_hosts_request_and_its_actor_goes_on_record(dsn, sql):
    threads, after = set(), []

    def authorize(request):
        threads.add(threading.current_thread())
        assert request.url.path.startswith("/acme/api/") and request.url_for("openapi").path == "/openapi.json"
        may_write = request.app.state.db[request.state.visitor]
        return Access(actor=request.state.visitor, tenant=request.path_params["task_id"], write=may_write)

    host = host_of(Bus(dsn), authorize, prefix="/{task_id}")
    host.state.db = {"ada": True, "rita": False}

    @host.middleware("http")
    async def sign_in(request, call_next):
        request.state.visitor = request.cookies["user"]
        response = await call_next(request)
        after.append((request.state.visitor, request.app))
        return response

    async with hosted(host) as http:
        ada, rita = {"Cookie": "user=ada"}, {"Cookie": "user=rita"}
        ok(await http.post("/acme/api/tasks", json=JOB, headers=ada), 201)
        assert "read-only" in refused(await http.post("/acme/api/tasks/job/cancel", headers=rita), 403)
        ok(await http.post("/acme/api/tasks/job/pause", headers=ada))
    assert await sql.column("SELECT actor FROM postbus.audit") == ["ada"]
    assert after == [("ada", host), ("rita", host), ("ada", host)]
    assert threading.current_thread() not in threads


async def test_every_other_verdict_keeps_the_request_out(dsn, sql, tokens, monkeypatch, caplog):
    monkeypatch.setenv("POSTBUS_TOKEN", "from-env")
    authorize = Scripted()
    host = host_of(Bus(dsn), authorize, exception_handlers={418: lambda *_: RedirectResponse("/tea")})
    async with hosted(host) as http:

        async def answer_to(verdict, **headers):
            authorize.verdict = verdict
            # After an error that nothing handled, uvicorn hangs up unannounced.
            return await http.post("/postbus/api/tasks", json=JOB, headers={"Connection": "close"} | headers)

        for token in ("from-env", await tokens.create("ada")):
            answer = await answer_to(None, Authorization=f"Bearer {token}")
            assert "token" not in refused(answer, 401) and "www-authenticate" not in answer.headers
        page = await http.get("/postbus/sign-in", headers={"Accept": "text/html"})
        assert page.status_code == 401 and "not signed in" in page.text and "token" not in page.text.lower()
        ok(await http.get("/postbus/readyz"))

        assert (await answer_to(RedirectResponse("/login"))).headers["location"] == "/login"
        assert refused(await answer_to(HTTPException(403, "Staff only.")), 403) == "Staff only."
        assert (await answer_to(HTTPException(418))).headers["location"] == "/tea"
        for wrong in (True, False, "ada", {"actor": "ada"}):
            assert (await answer_to(wrong)).status_code == 500
            await until(lambda wrong=wrong: f"authorize returned a {type(wrong).__name__}" in caplog.text)

        authorize.verdict = OPERATOR
        refused(await http.post("/postbus/api/session", headers={"Authorization": "Bearer from-env"}), 404)
    assert await sql.count("outbox") == 0


async def test_alone_it_answers_an_http_exception_itself(dsn):
    authorize = Scripted()
    authorize.verdict = HTTPException(302, headers={"Location": "/login"})
    async with hosted(create_app(Bus(dsn), authorize=authorize)) as http:
        answer = await http.get("/")
    assert (answer.status_code, answer.headers["location"]) == (302, "/login")


async def test_another_site_cannot_use_the_visitors_cookie_whatever_the_host_allows(dsn, sql):
    host = host_of(Bus(dsn))
    host.add_middleware(CORSMiddleware, allow_origin_regex=".*", allow_credentials=True, allow_methods=["*"])
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
    async with hosted(host) as http:
        for headers in ({"Origin": "https://other.example"}, {"Sec-Fetch-Site": "same-site"}, link):
            refused(await http.post("/postbus/api/tasks", json=JOB, headers=headers), 403)
            refused(await http.get("/postbus/api/tasks", headers=headers), 403)
        refused(await http.post("/postbus/api/tasks", data={"type": "A"}), 415)
        assert (await http.get("/postbus/tasks", headers=link)).status_code == 200
    assert await sql.count("outbox") == 0


@pytest.mark.slow
@pytest.mark.parametrize("verdict", [None, replace(OPERATOR, tenant="acme"), HTTPException(403), KeyError("ada")])
async def test_a_stream_ends_when_authorize_changes_its_answer(dsn, monkeypatch, verdict):
    monkeypatch.setattr("postbus.server._ASK_EVERY", 0)
    authorize = Scripted()
    async with hosted(host_of(Bus(dsn), authorize)) as http:
        ok(await http.post("/postbus/api/tasks", json=JOB), 201)
        async with http.stream("GET", EVENTS) as events:
            authorize.verdict = verdict
            assert (await events.aread()).startswith(b"retry:")


async def test_a_stream_sits_out_a_503_of_authorize(dsn, monkeypatch):
    monkeypatch.setattr("postbus.server._ASK_EVERY", 0)
    authorize = Scripted()
    async with hosted(host_of(Bus(dsn), authorize)) as http:
        ok(await http.post("/postbus/api/tasks", json=JOB), 201)
        async with http.stream("GET", EVENTS) as events:
            authorize.verdict, calls = HTTPException(503), authorize.calls
            await until(lambda: authorize.calls > calls + 1)
            authorize.verdict = OPERATOR
            ok(await http.post("/postbus/api/tasks/job/cancel"))
            assert b'"cancelled"' in await events.aread()


async def test_a_stream_asks_seldom_and_does_not_last_for_ever(dsn, monkeypatch):
    now = 0
    monkeypatch.setattr("postbus._tools.server.visitors.monotonic", lambda: now)
    authorize = Scripted()
    async with hosted(host_of(Bus(dsn), authorize)) as http:
        ok(await http.post("/postbus/api/tasks", json=JOB), 201)
        async with http.stream("GET", EVENTS) as events:
            lines = events.aiter_lines()
            ok(await http.post("/postbus/api/messages", json=JOB | {"type": "Later"}), 201)
            while "Later" not in await anext(lines):
                pass
            assert authorize.calls == 3  # once for each request
            now = 5
            await until(lambda: authorize.calls == 4)
            now = 300
            async for _ in lines:
                pass
    assert authorize.calls == 4
