"""What a tenant's token may publish, and `tenant` for an operator and for agents over HTTP."""

import pytest

from postbus._model.errors import DatabaseUnavailable
from postbus._operations.reading import task_list
from tests.support.serving import api_fixture, client, ok, publish, refused, start  # noqa: F401
from tests.support.tokens import Tokens

GO = {"type": "Go", "payload": {}}
EVENT = {"specversion": "1.0", "source": "shop", "id": "1", "type": "Go"}
STRUCTURED = {"Content-Type": "application/cloudevents+json"}
BATCH = {"Content-Type": "application/cloudevents-batch+json"}
BINARY = {f"ce-{name}": value for name, value in EVENT.items()}


@pytest.fixture
async def a(api, dsn):
    async with client(api.base_url, await Tokens(dsn).create("ann", "--tenant", "a")) as a:
        yield a


async def test_each_tenant_has_its_own_idempotency_keys_and_event_ids(api, a, sql):
    async def send(caller, **named):
        key, binary = {"Idempotency-Key": "1"}, BINARY | {f"ce-{name}": value for name, value in named.items()}
        started = await caller.post("/api/tasks", json=GO | named, headers=key)
        return [
            started,
            await caller.post("/api/messages", json=GO | named, headers=key),
            await caller.post("/api/messages", json=EVENT | named, headers=STRUCTURED),
            await caller.post("/api/messages", json={}, headers=binary | {"ce-id": "2"}),
            await caller.get(started.headers["Location"]),
        ]

    for caller, named in ((a, {}), (api, {"tenant": "b"}), (api, {"tenant": "a:b"}), (api, {})):
        assert [each.status_code for each in await send(caller, **named)] == [201, 201, 201, 201, 200]
        assert [each.status_code for each in await send(caller, **named)] == [200] * 5
    assert [each.status_code for each in await send(api, tenant="a")] == [200] * 5
    counts = dict(await sql.rows("SELECT tenant, count(*) FROM postbus.messages WHERE type = 'Go' GROUP BY 1"))
    assert counts == {"a": 4, "b": 4, "a:b": 4, None: 4}

    await publish(a, "Go", task_id="postbus.tenant:a:1")
    await start(api, "Go", task_id="2")
    fork = ok(await a.post("/api/tasks/postbus.tenant:a:1/fork", headers={"Idempotency-Key": "2"}), 201)
    assert ok(await a.get(f"/api/tasks/{fork['task_id']}"))["tenant"] == "a"


async def test_an_event_is_no_duplicate_of_another_tenants_message(api, a):
    await publish(a, "Go", id="shop#1", task_id="t")
    assert "another tenant" in refused(await api.post("/api/messages", json=EVENT, headers=STRUCTURED))
    other = EVENT | {"id": "2", "taskid": "t"}
    assert "another tenant" in refused(
        await api.post("/api/messages", json=other | {"tenant": "b"}, headers=STRUCTURED)
    )
    for status in (201, 200):
        ok(await api.post("/api/messages", json=other, headers=STRUCTURED), status)


async def test_a_tenant_passes_neither_for_the_bus_nor_for_another_nor_ahead_of_them(api, a, sql):
    await start(api, "Go", task_id="theirs", tenant="b")
    await start(a, "Go", task_id="own")
    forged = [
        {"tenant": "b"},
        {"priority": 1},
        {"type": "DeliveryFailed"},
        {"type": "postbus.Idle"},
        {"topic": "postbus.hub:x"},
        {"task_id": "postbus.tenant:b:1"},
        {"task_id": "nightly@2031-01-01T00:00:00Z"},
    ]
    for fields in forged:
        refused(await a.post("/api/tasks", json=GO | fields), 403)
    for fields in (*forged, {"id": "postbus.start:next"}, {"id": "postbus.undo:1"}):
        refused(await a.post("/api/messages", json=GO | fields), 403)
    refused(await a.post("/api/tasks/own/fork", json={"task_id": "postbus.tenant:b:1"}), 403)
    refused(await a.post("/api/messages", json=GO | {"sender": "postbus"}))
    for fields, status in (({"tenant": "b"}, 403), ({"type": "TaskCancelled"}, 403), ({"taskid": "theirs"}, 404)):
        refused(await a.post("/api/messages", json=EVENT | fields, headers=STRUCTURED), status)
        refused(await a.post("/api/messages", json=[EVENT | {"id": "2"}, EVENT | fields], headers=BATCH), status)
        binary = BINARY | {f"ce-{name}": value for name, value in fields.items()}
        refused(await a.post("/api/messages", json={}, headers=binary), status)
    assert await sql.count("messages WHERE type <> 'TaskStalled'") == 2
    await start(a, "postbus.ChatMessage", {"text": "Hi"}, topic="postbus.team:review", priority=-1)


async def test_anothers_cursor_lists_the_tenants_own(api, a):
    for tenant in "abab":
        await start(api, "Go", tenant=tenant)
    for path, query in (("/api/tasks", {}), ("/api/messages", {"type": "Go"})):
        cursor = ok(await api.get(path, params=query | {"tenant": "b", "limit": 1}))["next_cursor"]
        page = ok(await a.get(path, params=query | {"cursor": cursor}))
        assert ([each["tenant"] for each in page["items"]], page["next_cursor"]) == (["a", "a"], None)


async def test_an_outage_names_no_host_to_a_tenant(api, a, monkeypatch):
    async def unreachable(*_, **__):
        raise DatabaseUnavailable("Cannot reach db.internal.")

    monkeypatch.setattr(task_list, "list_tasks", unreachable)
    assert "db.internal" in refused(await api.get("/api/tasks"), 503)
    assert "db.internal" not in refused(await a.get("/api/tasks"), 503)


async def test_an_operator_names_sees_and_filters_tenants(api):
    for tenant in ("a", "b", None):
        await start(api, "Go", task_id=f"of-{tenant}", tenant=tenant)
    inherited = await publish(api, "Go", task_id="of-a")
    assert ok(await api.get(f"/api/messages/{inherited['message_id']}"))["tenant"] == "a"
    assert [each["tenant"] for each in ok(await api.get("/api/tasks"))["items"]] == [None, "b", "a"]
    for path in ("/api/tasks?", "/api/messages?type=Go&"):
        assert [each["task_id"] for each in ok(await api.get(f"{path}tenant=b"))["items"]] == ["of-b"]
    assert "another tenant" in refused(await api.post("/api/messages", json=GO | {"task_id": "of-a", "tenant": "b"}))
    for bad in ("", " ", "é" * 101):
        assert "tenant" in refused(await api.post("/api/tasks", json=GO | {"tenant": bad}))
        assert "tenant" in refused(await api.post("/api/discard", json={"failed": True, "tenant": bad}))
        for name in ("tasks", "messages", "waits"):
            assert "tenant" in refused(await api.get(f"/api/{name}", params={"tenant": bad}))


async def test_an_agent_over_http_has_tenants_and_their_limits(api, sql):
    limits = {"tenant_concurrency": 1, "tenant_rate": {"count": 9, "per": 60}}
    agent = ok(await api.put("/api/agents/Far", json={"subscriptions": [{"type": "Go"}], **limits}))
    assert {name: agent[name] for name in limits} == limits
    for tenant in ("a", "a", "b", "b", None):
        await start(api, "Go", tenant=tenant)
    claimed = ok(await api.post("/api/agents/Far/claim", json={"limit": 9, "lease": 600}))["deliveries"]
    assert sorted(each["tenant"] or "" for each in claimed) == ["", "a", "b"]
    paths = {each["tenant"]: f"/api/leases/{each['lease']}/complete" for each in claimed}

    def sending(**fields):
        return {"messages": [{"type": "Note", "payload": {}, **fields}]}

    assert "Leave their tenant out" in refused(await api.post(paths["a"], json=sending(tenant="b")))
    assert '"detached": true' in refused(await api.post(paths[None], json=sending(tenant="c")))
    ok(await api.post(paths["a"], json=sending()))
    ok(await api.post(paths[None], json=sending(tenant="c", start=True, detached=True)))
    assert await sql.column("SELECT tenant FROM postbus.messages WHERE type = 'Note' ORDER BY 1") == ["a", "c"]
