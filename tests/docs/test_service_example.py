"""examples/service.py under uvicorn, run as its docstring says."""

import json
import re
import signal
from contextlib import AsyncExitStack
from itertools import count

import pytest

from tests.support import until
from tests.support.serving import client, ok, refused

pytestmark = pytest.mark.slow

ADA, BOB = ("ada", "ada-secret"), ("bob", "bob-secret")
SECTIONS = ["summary", "sales", "costs", "risks", "outlook"]


@pytest.fixture
async def serve(workers):
    """Returns the process, and a client that is signed in as Ada."""
    starts = count()

    async def start():
        number = next(starts)
        process = await workers.python("-m", "uvicorn", "--app-dir", "examples", "service:app", "--port", "0")
        (url,) = await until(lambda: re.findall(r"running on (\S+)", workers.log())[number:])
        http = await clients.enter_async_context(client(url, None))
        http.auth = ADA
        return process, http

    async with AsyncExitStack() as clients:
        yield start


async def events_of(response):
    fields = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        fields[name] = value
        if name == "data":
            yield int(fields["id"]), fields["event"], json.loads(value)


async def test_a_report_and_its_row_commit_together_and_belong_to_their_customer(serve, sql):
    _, http = await serve()
    refused(await http.post("/reports", json={"title": "Q3"}, auth=None), 401)
    report = ok(await http.post("/reports", json={"title": "Q3"}), 201)
    task = f"/postbus/api/tasks/{report['task_id']}"

    refused(await http.post("/reports", json={"title": "Q3"}), 409)
    assert await sql.rows("SELECT customer, task_id FROM reports") == [("acme", report["task_id"])]
    assert await sql.rows("SELECT tenant, task_id FROM postbus.tasks") == [("acme", report["task_id"])]
    assert await sql.count("messages") == 1

    ok(await http.get(task))
    refused(await http.post(f"{task}/cancel"), 403)
    for path in (task, report["events"]):
        refused(await http.get(path, auth=BOB), 404)
        refused(await http.get(path, auth=("ada", "wrong")), 401)
    bobs = ok(await http.post("/reports", json={"title": "Q3"}, auth=BOB), 201)
    listed = ok(await http.get("/postbus/api/tasks", auth=BOB))["items"]
    assert [each["task_id"] for each in listed] == [bobs["task_id"]]


async def test_a_report_and_its_stream_go_on_after_a_kill(serve, sql):
    process, http = await serve()
    report, seen = ok(await http.post("/reports", json={"title": "Q3"}), 201), []
    async with http.stream("GET", report["events"]) as response:
        async for event in events_of(response):
            seen.append(event)
            if event[1] == "progress":
                process.kill()
                break
    await process.wait()
    assert await sql.count("tasks WHERE status = 'completed'") == 0

    _, http = await serve()
    async with http.stream("GET", report["events"], headers={"Last-Event-ID": str(seen[-1][0])}) as response:
        seen += [event async for event in events_of(response)]

    assert [number for number, _, _ in seen] == sorted({number for number, _, _ in seen})
    assert [data["name"] for _, kind, data in seen if kind == "step"] == SECTIONS
    assert seen[-1][2]["result"] == " ".join(f"The {section} of Q3." for section in SECTIONS)


async def test_an_open_stream_does_not_hold_up_the_shutdown(serve, workers):
    process, http = await serve()
    report = ok(await http.post("/reports", json={"title": "Q3"}), 201)
    async with http.stream("GET", report["events"], params={"follow": True}) as response:
        process.terminate()
        await response.aread()  # raises if the stream is cut instead of ended
    assert await process.wait() in (0, -signal.SIGTERM)
    assert "Application shutdown complete" in workers.log() and "Traceback" not in workers.log()
