"""With a tenant's token, each of the dashboard's routes shows that tenant alone. An operator's filter does the same."""

import json
import re
from urllib.parse import quote

import pytest

from postbus._tools.server.dashboard.pages import PAGES
from postbus._tools.server.dashboard.task import _KINDS
from tests.apps.lodgers import house_fixture  # noqa: F401
from tests.support.serving import api_fixture, client, ok  # noqa: F401
from tests.support.tokens import tokens_fixture  # noqa: F401

A, B = "Ann's <b>&shop", "bobmark"
FILES = {f"/{name}" for name in PAGES} | {"/assets/{name}"}
WHOLE_BUS = {"workers", "series"}
BY_ID = {"task", "children", "states", "transcript", "value", "settling", "question", "record"}
LISTS = {
    "bus": [{}],
    "overview": [{}],
    "starts": [{"span": "7d"}],
    "map": [{}],
    "dead-letters": [{}],
    "approvals": [{}, {"q": "mark"}, {"q": "bobmark"}, {"offset": 2}],
    "history": [{}, {"answers": True}, {"q": "mark"}, {"q": "bobmark"}, {"q": "token"}],
    "cancellable": [{"status": status, "q": q} for status in ("running", "failed", "paused") for q in ("", "mark")],
}


async def calls_by_id(api, sql, mark):
    """For each route that takes an id, calls whose answers hold the mark."""
    done = {"message_id": f"postbus.start:{mark}-done", "agent": "Keeper", "key": "shared"}
    (key,) = await sql.column("SELECT key FROM postbus.dead_letters WHERE task_id = $1", f"{mark}-charge")
    dead = {"message_id": f"postbus.start:{mark}-charge", "agent": "Cashier", "key": key}
    turn = ok(await api.get("/dashboard/transcript", params={"id": f"{mark}-chat"}))["items"][0]
    wait_id = await sql.value("SELECT wait_id FROM postbus.waits WHERE task_id = $1", f"{mark}-asks")
    (signal,) = ok(await api.get("/dashboard/history", params={"q": f"{mark}-parent"}))["items"]
    values = {
        "payload": {"id": f"{mark}-loose"},
        "result": {"id": f"{mark}-done"},
        "state": {"agent": "Keeper", "key": mark},
        "reply": done,
        "step": done | {"name": "copy", "id": f"{mark}-done"},
        "traceback": dead,
        "turn": {"id": f"{mark}-chat", "key": turn["conversation"], "name": turn["position"]},
    }
    assert set(values) == set(_KINDS)
    tasks = await sql.column("SELECT task_id FROM postbus.tasks WHERE starts_with(task_id, $1)", mark)
    return {
        "task": [{"id": id, "q": "mark"} for id in tasks],
        "children": [{"id": f"{mark}-parent"}],
        "states": [{"id": f"{mark}-chat"}],
        "transcript": [{"id": f"{mark}-chat"}],
        "value": [place | {"kind": kind, "whole": whole} for kind, place in values.items() for whole in (False, True)],
        "settling": [dead | {"step": "charge"}],
        "question": [{"task": f"{mark}-asks", "id": wait_id}],
        "record": [{name: signal[name] for name in ("at", "place", "is_signal")}],
    }


async def answers(visitor, calls, **more):
    """The status and text of each answer, without the time at which it was given."""
    found = {}
    for route, queries in calls.items():
        for query in queries:
            response = await visitor.get(f"/dashboard/{route}", params=query | more)
            text = response.text
            if route == "starts":
                text = str(sum(response.json()["started"]))
            found[route, str(query)] = response.status_code, re.sub(r'"now": ?".+?"', "", text)
    return found


async def rows_with(sql, mark):
    tables = await sql.column("SELECT tablename FROM pg_tables WHERE schemaname = 'postbus'")
    query = "SELECT t::text FROM postbus.{} t WHERE strpos(t::text, $1) > 0 ORDER BY 1"
    return {table: await sql.column(query.format(table), mark) for table in tables}


@pytest.fixture(name="ann")
async def ann_fixture(api, tokens):
    async with client(api.base_url, await tokens.create("ann", "--tenant", A)) as ann:
        yield ann


@pytest.mark.slow
async def test_every_route_shows_a_tenant_its_own_and_nothing_else(api, ann, house, sql, tokens):
    await house.lodge(A, "annmark")
    own = await calls_by_id(api, sql, "annmark")
    assert set(own) == BY_ID
    lists_alone, own_alone = await answers(ann, LISTS), await answers(ann, own)
    assert {status for status, _ in lists_alone.values()} == {200}
    workers = await sql.column("SELECT DISTINCT worker FROM postbus.handled")
    assert workers
    for call, (status, text) in own_alone.items():
        assert status == 200, (call, text)
        assert "annmark" in text, call
        assert not any(worker in text for worker in workers), call

    await house.lodge(B, "bobmark")
    await house.lodge(None, "nomark")
    await tokens.create("bobmark", "--tenant", B)
    before = await rows_with(sql, "bobmark")

    # No count, list or search has changed.
    assert await answers(ann, LISTS) == lists_alone
    assert await answers(ann, own) == own_alone
    for tenant, mark in ((B, "bobmark"), (None, "nomark")):
        others = await calls_by_id(api, sql, mark)
        for call, (status, text) in (await answers(api, others, **{"tenant": tenant} if tenant else {})).items():
            assert (status, mark in text) == (200, True), call
        for call, (status, text) in (await answers(ann, others)).items():
            assert status == 404, call
            # An error may repeat the id that was asked for.
            assert mark not in re.sub(rf"There is no \w+ '[\w.:]*{mark}-\w+'", "", text), call
    for route, (query, *_) in (LISTS | {"value": own["value"]}).items():
        assert (await ann.get(f"/dashboard/{route}", params=query | {"tenant": B})).status_code == 403, route
    for route in WHOLE_BUS:
        assert [(await each.get(f"/dashboard/{route}")).status_code for each in (ann, api)] == [403, 200]
    for path in FILES:
        assert (await ann.get(path.format(name="main.js"))).status_code == 200
    assert await rows_with(sql, "bobmark") == before

    filtered = await answers(api, LISTS, tenant=A)
    # An operator is also told of workers, and why a message is unrouted.
    assert {route for route, query in filtered if filtered[route, query] != lists_alone[route, query]} == {"bus", "map"}
    drawn, own_map = (json.loads(each["map", "{}"][1]) | {"unrouted": None} for each in (filtered, lists_alone))
    assert drawn == own_map


@pytest.mark.slow
async def test_a_tenants_counts_are_those_of_its_rows_and_an_operators_are_of_all(api, ann, house, sql):
    await house.lodge(A, "annmark")
    await house.lodge(None, "nomark")

    async def read(route, visitor=ann):
        return ok(await visitor.get(f"/dashboard/{route}"))

    bar, whole = await read("bus"), await read("bus", api)
    assert [bar[name] for name in ("tenant", "dead_letters", "approvals", "workers")] == [A, 3, 2, None]
    assert [whole[name] for name in ("tenant", "dead_letters", "approvals", "has_tenants")] == [None, 6, 4, True]
    assert (await read(f"bus?tenant={quote(A)}", api))["dead_letters"] == 3
    overview, whole = await read("overview"), await read("overview", api)
    statuses = await sql.rows("SELECT status, count(*) FROM postbus.tasks WHERE tenant = $1 GROUP BY 1", A)
    assert overview["tasks"] == dict(statuses)
    assert (overview["stuck_count"] * 2, overview["unrouted"] * 2) == (whole["stuck_count"], whole["unrouted"])
    assert [(row["agent"], row["count"]) for row in overview["unserved"]] == [("Absentee", 1)]
    assert {task["tenant"] for task in whole["stuck"]} == {A, None}
    assert sum((await read("starts"))["started"]) == sum(overview["tasks"].values())
    groups = (await read("dead-letters", api))["groups"]
    assert sorted((group["count"], group["tenants"]) for group in groups) == [(1, []), (1, [A]), (4, [A])]
    assert [row["event"] for row in (await read("history"))["items"]] == ["cancelled", "paused", "signalled"]
    drawn = await read("map")
    agents = {row.pop("agent"): row for row in drawn["agents"]}
    assert agents["Cashier"] == {"dead": 3, "backlog": 0, "unserved": 0}
    assert agents["Absentee"] == {"dead": 0, "backlog": 1, "unserved": 1}
    assert "annmark.notes" in {row["topic"] for row in drawn["subscriptions"]}
    assert sum(group["count"] for group in drawn["unrouted"]) == overview["unrouted"] > 0

    nobody = await read("overview?tenant=Ann", api)
    assert (overview["has_messages"], nobody["has_messages"], nobody["tasks"]) == (True, False, {})

    for mark, tenant in (("annmark", A), ("nomark", None)):
        (state,) = (await read(f"states?id={mark}-done", api))["items"]
        assert (state["agent"], state["tenant"], state["key"]) == ("Keeper", tenant, "shared")
    shared = "value?kind=state&agent=Keeper&key=shared"
    assert "annmark" in (await read(shared))["text"]
    assert "nomark" in (await read(shared, api))["text"]

    taskless = next(row for row in (await read("history", api))["items"] if row["task_id"] is None)
    place = {name: taskless[name] for name in ("at", "place", "is_signal")}
    assert [(await each.get("/dashboard/record", params=place)).status_code for each in (ann, api)] == [404, 200]
