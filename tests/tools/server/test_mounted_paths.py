"""The app under a prefix, and how it starts and ends without a lifespan."""

import asyncio
import re
import signal
import subprocess
import sys
from urllib.parse import quote

import pytest
from fastapi import APIRouter, FastAPI
from starlette.testclient import TestClient

from postbus import Bus
from postbus.server import create_app
from tests.support import until
from tests.support.hosting import OPERATOR, host_of, hosted
from tests.support.serving import client, ok, refused, start

IDS = ("a/b", "100%", "a%2Fb", "é ?#", "..", "two\nlines")


def nested(bus):
    host, inner = host_of(bus, prefix="/other"), FastAPI()
    inner.mount("/jobs", create_app(bus, authorize=lambda request: OPERATOR))
    host.mount("/{name}", inner)
    return host


def included(bus):
    host, router = host_of(bus, prefix="/other"), APIRouter()
    router.mount("/jobs", alone(bus))
    host.include_router(router, prefix="/v1")
    return host


def alone(bus):
    return create_app(bus, authorize=lambda request: OPERATOR)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
@pytest.mark.parametrize(
    ("make", "root_path", "sent", "public"),
    [
        (lambda bus: host_of(bus, prefix="/api/"), "", "/api", "/api"),
        (lambda bus: host_of(bus, prefix="/"), "", "", ""),
        (nested, "/proxy", "/caf%C3%A9%20100%25/jobs", "/proxy/caf%C3%A9%20100%25/jobs"),
        (lambda bus: host_of(bus, root_path="/proxy"), "", "/postbus", "/proxy/postbus"),
        (host_of, "/", "/postbus", "/postbus"),
        (included, "", "/v1/jobs", "/v1/jobs"),
        (alone, "/api", "", "/api"),
    ],
    ids=[
        "like a route",
        "at the root",
        "nested",
        "FastAPI's root_path",
        "a root_path of one slash",
        "in a router",
        "alone",
    ],
)
async def test_addresses_hold_under_any_prefix(dsn, make, root_path, sent, public):
    async with hosted(make(Bus(dsn)), root_path=root_path) as http:
        for id in IDS:
            started = await http.post(f"{sent}/api/tasks", json={"type": "A", "payload": {}, "task_id": id})
            location = started.headers["location"]
            assert location.startswith(f"{public}/api/tasks/")
            assert ok(await http.get(sent + location.removeprefix(public)))["task_id"] == id
        assert ok(await http.post(f"{sent}/api/tasks/a%2Fb/cancel"))["changed"]
        assert '"cancelled"' in (await http.get(f"{sent}/api/tasks/a%2Fb")).text

        assert "assets/main.js" in (await http.get(f"{sent}/")).text
        assert (await http.get(f"{sent}/assets/main.js")).status_code == 200
        assert 'href="../assets/base.css"' in (await http.get(f"{sent}/a/b", headers={"Accept": "text/html"})).text


@pytest.mark.slow
async def test_the_openapi_document_names_the_prefix_of_each_request_and_no_token(dsn):
    async with hosted(nested(Bus(dsn)), root_path="/proxy") as http:
        for name in ("one", "two"):
            document = ok(await http.get(f"/{name}/jobs/openapi.json"))
            assert document["servers"] == [{"url": f"/proxy/{name}/jobs"}]
            assert "/api/tasks" in document["paths"] and "security" not in document


async def test_the_prefix_without_its_slash_leads_to_the_dashboard(dsn):
    async with hosted(host_of(Bus(dsn))) as http:
        assert (await http.get("/postbus?x=1", follow_redirects=True)).url.raw_path == b"/postbus/?x=1"

    app = alone(Bus(dsn))

    async def with_root_path(scope, receive, send):
        await app(scope | {"root_path": "/postbus"}, receive, send)

    async with hosted(with_root_path) as http:
        page = await http.get("/postbus?x=1", follow_redirects=True)
        assert (page.status_code, page.url.raw_path) == (200, b"/postbus/?x=1")


def test_it_works_in_starlettes_test_client_each_time_that_the_bus_is_opened(dsn):
    host = host_of(Bus(dsn))
    for id in ("a%2Fb", "a/b"):
        with TestClient(host) as http:
            ok(http.post("/postbus/api/tasks", json={"type": "A", "payload": {}, "task_id": id}), 201)
            assert ok(http.get(f"/postbus/api/tasks/{quote(id, safe='')}"))["task_id"] == id


async def test_a_bus_that_is_not_open_is_named_with_the_remedy(dsn, caplog):
    host = FastAPI()
    host.mount("/postbus", alone(Bus(dsn)))
    async with hosted(host) as http:
        for path in ("/postbus/api/tasks", "/postbus/readyz"):
            assert "async with bus" in refused(await http.get(path), 503)
    assert "async with bus" in caplog.text


@pytest.mark.slow
async def test_sweeper_streams_and_connections_end_with_the_bus(dsn, sql):
    bus, host = Bus(dsn), FastAPI()
    others = "SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    async with hosted(host) as http:
        async with bus:
            host.mount("/postbus", alone(bus))
            for id, deadline in (("late", 60), ("open", None)):
                job = {"type": "A", "payload": {}, "task_id": id, "deadline": deadline}
                ok(await http.post("/postbus/api/tasks", json=job), 201)
            await sql.skip(120)
            await sql.until_count("_tasks WHERE halt IS NOT NULL", 1)
            ok(await http.put("/postbus/api/agents/Idle", json={"subscriptions": [{"type": "B"}]}))
            claiming = asyncio.create_task(http.post("/postbus/api/agents/Idle/claim", json={"wait": 60}))
            await until(lambda: sql.count("workers"))
            events = await http.send(http.build_request("GET", "/postbus/api/tasks/open/events"), stream=True)

        assert (await events.aread()).startswith(b"retry:")
        assert ok(await claiming) == {"deliveries": []}
        await until(lambda: sql.value(others + " AND backend_type = 'client backend'"))
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("postbus")]


@pytest.mark.slow
async def test_alone_under_uvicorn_it_opens_the_bus_and_ends_its_streams_at_ctrl_c(workers):
    program = """
import postbus, uvicorn
from postbus.server import Access, create_app
uvicorn.run(create_app(postbus.Bus(), authorize=lambda _: Access(actor="ada", tenant="acme", write=True)), port=0)
"""
    process = await workers.python("-c", program)
    (url,) = await until(lambda: re.findall(r"running on (\S+)", workers.log()))
    async with client(url, None) as http:
        await start(http, "A", task_id="job")
        async with http.stream("GET", "/api/tasks/job/events") as events:
            process.send_signal(signal.SIGINT)
            assert (await events.aread()).startswith(b"retry:")
    assert await process.wait() == 0
    assert "Application shutdown complete" in workers.log() and "Traceback" not in workers.log()


@pytest.mark.slow
def test_a_missing_extra_is_named_and_the_bus_needs_none():
    program = (
        "import sys; sys.modules['fastapi'] = sys.modules['starlette'] = None; import postbus._bus, postbus.server"
    )
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: postbus.server needs an extra" in said
