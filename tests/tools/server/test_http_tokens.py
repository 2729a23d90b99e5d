"""Named tokens and sessions: what they allow, whose name they put on record, and how they end."""

import asyncio
import json
import re
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import asyncpg
import pytest

from postbus import Agent, Bus, Context, Message, Reject, handler
from postbus._operations import audit
from postbus._tools.server.running import listen, url_of
from tests.support import running, until
from tests.support.proxy import Proxy
from tests.support.roles import deployment_fixture, prepared_deployment_fixture  # noqa: F401
from tests.support.serving import api_fixture, client, ok, publish, refused, served, start  # noqa: F401
from tests.support.tokens import Tokens, tokens_fixture  # noqa: F401

HTML = {"Accept": "text/html"}
RECORD = "SELECT actor, action, task_id FROM postbus.audit ORDER BY at"


@asynccontextmanager
async def signed_in(api, token):
    """A client with only a cookie. All servers share its Host, as behind a load balancer."""
    async with client(api.base_url, None) as browser:
        browser.headers["Host"] = "bus.example"
        answer = await browser.post("/api/session", headers={"Authorization": f"Bearer {token}"})
        ok(answer)
        browser.headers["Cookie"] = answer.headers["set-cookie"].partition(";")[0]  # so that it outlasts a sign-out
        yield browser


async def statuses(visitor, *servers):
    return [(await visitor.get(server.base_url.join("/api/tasks"))).status_code for server in servers]


async def test_tokens_are_created_listed_and_revoked_on_record_and_never_stored(tokens, api, sql):
    assert "no named tokens" in await tokens.ok("list")
    printed = await tokens.ok("create", "Zoë O'Neil")
    second = json.loads(await tokens.ok("create", "ops@example.com", "--read-only", "--json"))
    assert re.fullmatch(r"\S{40,}\n", printed)

    listed = [(row["name"], row["access"], row["created_by"]) for row in json.loads(await tokens.ok("list", "--json"))]
    assert listed == [("Zoë O'Neil", "write", audit.actor()), ("ops@example.com", "read", audit.actor())]
    assert re.search(r"ops@example.com +read ", await tokens.ok("list"))
    async with signed_in(api, second["token"]) as browser:
        cookie = browser.headers["Cookie"].partition("=")[2]
    tables = ("_tokens", "_browser_sessions", "_task_log")
    stored = str([await sql.column(f"SELECT t::text FROM postbus.{table} t") for table in tables])
    for secret in (printed.strip(), second["token"], *cookie.split(".")):
        assert secret[-32:] not in stored and secret[-32:].encode().hex() not in stored
    assert second["token"][-32:] not in cookie

    await tokens.ok("revoke", "Zoë O'Neil")
    assert await sql.rows("SELECT actor, action, details FROM postbus.audit ORDER BY at") == [
        (audit.actor(), "token created", {"name": "Zoë O'Neil", "access": "write"}),
        (audit.actor(), "token created", {"name": "ops@example.com", "access": "read"}),
        (audit.actor(), "token revoked", {"name": "Zoë O'Neil", "access": "write"}),
    ]


async def test_a_name_that_is_taken_unknown_or_odd_is_refused(tokens, sql):
    token = await tokens.create("Zoë")
    for same in ("Zoë", "Zoe\u0308"):
        assert "already a token named 'Zoë'" in await tokens.fails("create", same)
    assert "is empty" in await tokens.fails("create", "")
    assert "limit is 200" in await tokens.fails("create", "a" * 201)
    assert "kept for the token in that variable" in await tokens.fails("create", "postbus_token")
    for odd in (" ", "ada ", "a  b", "a\nb", "a\x1b[2J", "a\u202eb", "a\u00a0b", "../x", "<i>", ".a"):
        assert "cannot name a token" in await tokens.fails("create", odd)

    assert "no token named 'Zoe'" in await tokens.fails("revoke", "Zoe")
    assert "change the variable" in await tokens.fails("revoke", "POSTBUS_READ_TOKEN")
    complaint = await tokens.fails("revoke", token)
    assert "not a name" in complaint and token not in complaint
    assert await sql.count("_tokens") == await sql.count("audit") == 1


class Order(Message):
    is_broken: bool = False


class Clerk(Agent):
    @handler
    async def on_order(self, message: Order, ctx: Context) -> None:
        if message.is_broken:
            raise Reject("broken")
        ctx.complete((await ctx.approve("Pay?")).by)


async def test_what_is_done_over_http_is_on_record_under_the_tokens_name(tokens, dsn, sql):
    ada, bob = await tokens.create("ada"), await tokens.create("bob")
    async with (
        running(Bus(dsn, agents=[Clerk])) as bus,
        served(dsn, token="from-env") as api,
        client(api.base_url, ada) as program,
        signed_in(api, bob) as browser,
    ):
        order = await bus.start(Order(), task_id="order")
        await sql.until_status(await bus.start(Order(is_broken=True), task_id="broken"), "failed")
        await start(api, "Idle", task_id="idle")
        wait_id = await until(lambda: sql.value("SELECT wait_id FROM postbus.waits"))

        ok(await program.post("/api/tasks/idle/pause"))
        ok(await browser.post("/api/tasks/idle/resume"))
        ok(await api.post("/api/tasks/idle/signal", json={"name": "go"}))
        ok(await program.post("/api/tasks/idle/cancel"))
        ok(await browser.post(f"/api/waits/{wait_id}/answer", json={"value": True}))
        ok(await program.post("/api/tasks/broken/replay"))

        assert await order.result(timeout=30) == "bob"
        bars = await asyncio.gather(*(each.get("/dashboard/bus") for each in (program, browser, api) * 3))
        assert [ok(bar)["actor"] for bar in bars] == ["ada", "bob", "POSTBUS_TOKEN"] * 3
    assert (await sql.rows(RECORD))[2:] == [
        ("ada", "paused", "idle"),
        ("bob", "resumed", "idle"),
        ("POSTBUS_TOKEN", "signalled", "idle"),
        ("ada", "cancelled", "idle"),
        ("bob", "answered", "order"),
        ("ada", "replayed", "broken"),
    ]


async def test_a_named_token_keeps_its_name_rights_and_end_even_in_the_servers_variable(tokens, dsn):
    token = await tokens.create("viewer", "--read-only")
    async with served(dsn, token=token) as api:
        assert ok(await api.get("/api/session")) == {"name": "viewer", "access": "read", "tenant": None}
        assert "read-only" in refused(await api.post("/api/messages", json={"type": "A", "payload": {}}), 403)
        await tokens.ok("revoke", "viewer")
        refused(await api.get("/api/tasks"), 401)


async def test_signing_out_ends_that_session_at_every_server_and_no_other(tokens, api, dsn):
    token = await tokens.create("ada")
    async with served(dsn) as other, signed_in(api, token) as laptop, signed_in(api, token) as phone:
        assert await statuses(laptop, api, other) == [200, 200]
        assert (await laptop.delete("/api/session")).status_code == 204
        assert await statuses(laptop, api, other) == [401, 401]
        assert await statuses(phone, api, other) == [200, 200]

        ok(await phone.post("/api/session", headers={"Authorization": f"Bearer {token}"}))
        assert await statuses(phone, api) == [401]  # with the cookie that this sign-in replaced


async def test_a_session_outlasts_a_restart_only_with_its_token(tokens, dsn):
    named = await tokens.create("ada")
    async with (
        served(dsn, token="first") as api,
        signed_in(api, "first") as by_variable,
        signed_in(api, named) as by_name,
    ):
        for token, expected in (("first", [200]), ("second", [401])):
            async with served(dsn, token=token) as restarted:
                assert await statuses(by_variable, restarted) == expected
                assert await statuses(by_name, restarted) == [200]


async def test_revoking_ends_a_tokens_sessions_streams_and_claims_before_they_get_more(tokens, api, dsn, sql):
    token = await tokens.create("ada")
    await start(api, "A", task_id="job")
    ok(await api.put("/api/agents/Remote", json={"subscriptions": [{"type": "Secret"}]}))
    async with (
        served(dsn) as other,
        client(other.base_url, token) as program,
        signed_in(api, token) as browser,
        program.stream("GET", "/api/tasks/job/events") as first,
        browser.stream("GET", "/api/tasks/job/events") as second,
    ):
        claiming = asyncio.create_task(program.post("/api/agents/Remote/claim", json={"wait": 60}))
        await until(lambda: sql.count("workers"))

        await tokens.ok("revoke", "ada")
        await publish(api, "Secret", task_id="job")

        assert "revoked" in refused(await claiming, 401)
        for stream in (first, second):
            assert b"Secret" not in await stream.aread()
        assert await sql.column("SELECT status FROM postbus.pending WHERE agent = 'Remote'") == ["ready"]
        await tokens.create("ada")
        assert await statuses(program, api, other) == await statuses(browser, api, other) == [401, 401]


async def test_signing_out_ends_the_sessions_stream(api, tokens):
    await start(api, "A", task_id="job")
    async with (
        signed_in(api, await tokens.create("ada")) as browser,
        browser.stream("GET", "/api/tasks/job/events") as stream,
    ):
        await browser.delete("/api/session")
        await publish(api, "Secret", task_id="job")
        assert b"Secret" not in await stream.aread()


async def test_a_request_whose_body_comes_after_the_revocation_does_nothing(tokens, api, sql, monkeypatch):
    monkeypatch.setattr("postbus._tools.server.guard._SLOW_BODY", 0)
    token, body = await tokens.create("ada"), b'{"type": "A", "payload": {}}'
    reader, writer = await asyncio.open_connection("127.0.0.1", api.base_url.port)
    writer.write(
        f"POST /api/messages HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nExpect: 100-continue\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    )
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    await tokens.ok("revoke", "ada")
    writer.write(body)
    status = await reader.readline()
    writer.close()
    assert b" 401 " in status and await sql.count("outbox") == 0


@pytest.mark.slow
async def test_an_outage_is_a_503_that_names_nothing_and_ends_no_session(tokens, dsn):
    token = await tokens.create("ada")
    async with (
        Proxy(dsn) as proxy,
        served(proxy.url, token="from-env") as api,
        client(api.base_url, token) as program,
        signed_in(api, token) as browser,
    ):
        proxy.refuse()
        *answers, page, by_variable = await asyncio.gather(
            program.get("/api/tasks"),
            program.post("/api/session"),
            browser.get("/dashboard/bus"),
            browser.delete("/api/session"),
            browser.get("/", headers=HTML),
            api.post("/api/session"),
        )
        for answer in (*answers, page):
            assert answer.status_code == 503 and "set-cookie" not in answer.headers
            assert "cannot reach its Postgres" in answer.text and proxy.address not in answer.text
        assert "Postgres" in refused(by_variable, 503)
        proxy.accept()
        assert await statuses(program, api) == await statuses(browser, api) == [200]


@asynccontextmanager
async def process(dsn, monkeypatch):
    """Yields the address of `postbus serve`, which has no token in its environment, and its standard error."""
    for variable in ("POSTBUS_TOKEN", "POSTBUS_READ_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    command = sys.executable, "-m", "postbus", "serve", "--port", "0", "--dsn", dsn
    server = await asyncio.create_subprocess_exec(*command, stderr=PIPE)
    try:
        yield re.search(r"http://\S+", (await server.stderr.readline()).decode())[0], server.stderr
    finally:
        server.kill()
        await server.wait()


@pytest.mark.slow
async def test_a_server_makes_its_token_once_the_database_is_ready_and_acts_as_the_system_user(empty_dsn, monkeypatch):
    async with process(empty_dsn, monkeypatch) as (url, said):
        assert b"token=" not in await said.readuntil(b"postbus migrate")
        await Bus(empty_dsn).migrate()
        await said.readuntil(f"{url}/sign-in#token=".encode())
        async with client(url, (await said.readline()).decode().strip()) as api:
            assert ok(await api.get("/api/session")) == {"name": audit.actor(), "access": "write", "tenant": None}


@pytest.mark.slow
async def test_a_server_makes_no_token_beside_named_ones_even_if_it_starts_in_an_outage(tokens, dsn, monkeypatch):
    token = await tokens.create("ada")
    async with Proxy(dsn) as proxy:
        proxy.refuse()
        async with process(proxy.url, monkeypatch) as (url, said), client(url, token) as api:
            assert b"token=" not in await said.readuntil(b"Not ready")
            proxy.accept()
            assert b"token=" not in await said.readuntil(b"Sign in with a named token")
            ok(await api.get("/api/tasks"))


def test_the_link_of_a_server_on_every_address_names_loopback():
    class Everywhere:
        def getsockname(self):
            return "0.0.0.0", 8000

    assert url_of(Everywhere(), to_open=True) == "http://127.0.0.1:8000"
    with listen("localhost", 0) as listening:
        assert url_of(listening, to_open=True) == url_of(listening)


async def test_only_the_owner_makes_tokens_and_a_workers_role_serves_with_them(deployment):
    token = await Tokens(deployment.url("bus_owner")).create("ada")
    for role in ("bus_worker", "bus_reader", "bus_publisher"):
        for command in (("create", "eve"), ("revoke", "ada")):
            assert "role that ran `postbus migrate`" in await Tokens(deployment.url(role)).fails(*command)
    async with deployment.sql("bus_worker") as sql:
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await sql.execute("UPDATE postbus._tokens SET digest = ''")
    assert "permission denied" in await Tokens(deployment.url("bus_publisher")).fails("list")

    async with served(deployment.url("bus_worker")) as api, signed_in(api, token) as browser:
        assert await statuses(browser, api) == [200]
        await browser.delete("/api/session")
        assert await statuses(browser, api) == [401]
