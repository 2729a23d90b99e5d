"""The routes that feed the dashboard. test_dashboard_browser.py has the pages themselves."""

import asyncio
import json
import re
from datetime import datetime
from pathlib import Path

from postbus import Agent, Budget, Bus, Context, Message, handler
from postbus._tools.server import dashboard
from postbus._tools.server.dashboard.pages import PAGES
from tests.apps.newsdesk import desk_fixture  # noqa: F401
from tests.apps.newsroom import FAULTS, InvoiceDue
from tests.support import until
from tests.support.serving import api_fixture, client, served  # noqa: F401

FOLDER = Path(dashboard.__file__).parent


class Translate(Message):
    pass


class Translator(Agent):
    @handler
    async def on_translate(self, message: Translate, ctx: Context) -> None: ...


async def read(api, route, **parameters):
    return (await api.get(f"/dashboard/{route}", params=parameters)).raise_for_status().json()


async def test_every_page_and_all_that_it_refers_to_is_served(api):
    for name in PAGES:
        assert "<main" in (await api.get(f"/{name}")).text
    wanted, found = set(re.findall(r'"assets/(.+?)"', (await api.get("/")).text)), set()
    while name := min(wanted - found, default=None):
        response = (await api.get(f"/assets/{name}")).raise_for_status()
        assert re.search("javascript|css|svg", response.headers["content-type"])
        wanted |= set(re.findall(r'from "\./(.+?)"', response.text))
        found.add(name)
    assert found == {path.name for path in (FOLDER / "assets").iterdir()}
    assert (await api.get("/assets/missing.js")).status_code == 404


def test_no_script_parses_markup_or_names_another_server():
    for path in [FOLDER / "index.html", *(FOLDER / "assets").iterdir()]:
        text = path.read_text()
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(", text), path
        assert not re.search(r"https?://(?!www\.w3\.org/)", text), path


async def test_an_empty_bus_and_bad_input_get_clear_answers(api):
    assert (await read(api, "overview"))["has_messages"] is False
    assert await read(api, "workers") == {"workers": [], "agents": []}
    assert (await read(api, "map"))["flows"] == (await read(api, "dead-letters"))["groups"] == []
    assert (await read(api, "approvals"))["total"] == 0
    for query in ("task?id=nothing", "value?kind=payload&id=nothing", "value?kind=payload&id=nothing&whole=true"):
        assert (await api.get(f"/dashboard/{query}")).status_code == 404, query
    for query in (
        *("task", "task?id=%00", "states?id=a&offset=-1", "series?span=1y"),
        *("approvals?q=%00", "value", "value?kind=state&agent=a", "starts", "overview?tenant=%20"),
    ):
        response = await api.get(f"/dashboard/{query}")
        assert response.status_code in (400, 422), query
        assert isinstance(response.json()["detail"], str)


async def test_the_overview_names_each_stuck_task_and_its_cause(api, desk, dsn, sql):
    await desk.report("fine")
    await desk.writing("busy")
    await desk.in_review("waits")
    await desk.report("poor", "paused", budget=Budget(tokens=100))
    await desk.failed("broken", "no model")
    await desk.unrouted("lost")
    async with Bus(dsn, agents=[Translator]) as absent:
        await absent.start(Translate(), task_id="orphan")

    overview = await read(api, "overview")
    assert overview["tasks"] == dict(await sql.rows("SELECT status, count(*) FROM postbus.tasks GROUP BY 1"))
    assert overview["stuck_count"] == 4
    orphan, lost, broken, poor = overview["stuck"]
    assert (orphan["task_id"], orphan["unserved_agent"]) == ("orphan", "Translator")
    assert (lost["task_id"], lost["unrouted_type"]) == ("lost", "Unwanted")
    assert (broken["task_id"], broken["error"]) == ("broken", "Writer: ConnectionError: no model")
    assert (poor["task_id"], poor["over_budget"]) == ("poor", True)
    assert [(row["agent"], row["count"]) for row in overview["unserved"]] == [("Translator", 1)]
    bar = await read(api, "bus")
    assert (bar["dead_letters"], bar["approvals"], bar["workers"]) == (1, 1, 1)

    workers = await read(api, "workers")
    agents = {row["agent"]: row for row in workers["agents"]}
    assert [(row["is_live"], row["running"] > 0) for row in workers["workers"]] == [(True, True)]
    assert [agents["Translator"][name] for name in ("workers", "backlog", "unserved")] == [0, 1, 1]
    assert [agents["Writer"][name] for name in ("workers", "running", "dead")] == [1, 1, 1]

    topics = await read(api, "map")
    assert {"sender": "Planner", "topic": "SectionPlanned", "type": "SectionPlanned", "recipient": None} in topics[
        "flows"
    ]
    assert {"topic": "SectionPlanned", "agent": "Writer", "types": ["SectionPlanned"]} in topics["subscriptions"]
    (unrouted,) = topics["unrouted"]
    assert [unrouted[name] for name in ("topic", "recipient", "count", "task_id")] == ["Unwanted", None, 1, "lost"]


async def test_the_quick_statuses_agree_with_the_tasks_view(sql):
    """Every pair of deliveries in one task, with and without a mailbox that one of them holds."""
    await sql.execute("""
        CREATE TEMPORARY TABLE kinds AS
        SELECT row_number() OVER () AS n, * FROM unnest('{ready,parked,running,waiting,paused,dead}'::text[]) state,
            unnest('{-1h,1h}'::interval[]) due, generate_series(0, 1) runs;
        CREATE TEMPORARY TABLE pairs AS
        SELECT concat_ws('-', a.n, b.n, box) AS id, a.n AS a, b.n AS b, box
        FROM kinds a, kinds b, unnest('{none,free,held}'::text[]) box;
        INSERT INTO postbus._tasks (task_id, key, created_at) SELECT id, id, now() FROM pairs;
        INSERT INTO postbus._deliveries (
            queued_at, run_at, runs, mailbox, held, priority, wants_reply, after_end, state, message_id, task_id,
            agent, key, type, place)
        SELECT now(), now() + due, runs, CASE WHEN box <> 'none' THEN 1 END, box = 'held' AND place = 1, 0, false,
            false, state, id || place, id, 'A', id, 'T', place
        FROM pairs, unnest(ARRAY[a, b]) WITH ORDINALITY u (n, place) JOIN kinds USING (n);
        ANALYZE postbus._tasks, postbus._deliveries
    """)
    quick = dict(await sql.rows("SELECT task_id, status FROM postbus._open_task_statuses"))
    assert quick == dict(await sql.rows("SELECT task_id, status FROM postbus.tasks"))
    assert set(quick.values()) == {"running", "waiting", "failed"}


async def test_charts_turn_totals_into_rates_and_leave_gaps_in_levels(api, sql):
    await until(lambda: sql.count("_samples"))
    await sql.execute("""
        INSERT INTO postbus._samples
        SELECT now() - interval '50 minutes' + i * interval '10 seconds', 20 * i, 10 * i, i, 7, 3.5
        FROM generate_series(0, 180) i WHERE i NOT BETWEEN 60 AND 119
    """)
    series = await read(api, "series", span="1h")
    first, now = datetime.fromisoformat(series["first"]), await sql.value("SELECT now()")

    def at(minutes_ago):
        index = int(((now - first).total_seconds() - 60 * minutes_ago) // series["step"])
        return [series[name][index] for name in ("published", "handled", "failed", "backlog", "oldest_wait")]

    assert at(55) == [None] * 5
    assert at(45) == at(25) == [120, 60, 6, 7, 3.5]
    assert at(35) == [120, 60, 6, None, None]
    for span in ("15m", "6h", "24h", "7d"):
        assert (await read(api, "series", span=span))["backlog"][-1] == 0


async def test_one_sample_is_taken_in_a_period_and_old_ones_go(sql):
    await sql.execute("SELECT postbus.publish(type => 'Part', payload => '{}')")
    await sql.execute("SELECT postbus._record_sample(), postbus._record_sample()")
    assert await sql.column("SELECT published FROM postbus._samples") == [1]
    for seconds, count in ((10, 2), (8 * 86400, 1)):
        await sql.skip(seconds)
        await sql.execute("SELECT postbus._record_sample()")
        assert await sql.count("_samples") == count


async def test_a_task_has_its_verdict_state_cost_and_exact_values(api, desk):
    long = "é" * 40_000
    await desk.report("long", sections=[long])
    await desk.failed("broken", "no model", budget=Budget(tokens=10**6))

    task = (await read(api, "task", id="broken"))["task"]
    assert [finding["kind"] for finding in task["findings"]] == ["dead_letter"]
    assert task["budget"]["tokens"] == {"spent": 3250, "limit": 10**6}
    assert [(row["agent"], row["tokens"]) for row in task["usage"]] == [("Writer", 2400), ("Planner", 850)]
    (dead,) = [(m["message_id"], d) for m in task["messages"] for d in m["deliveries"] if d["status"] == "dead"]
    place = {"message_id": dead[0], "agent": "Writer", "key": "broken"}
    assert "raise ConnectionError" in (await read(api, "value", kind="traceback", **place))["text"]
    assert (await read(api, "value", kind="step", id="broken", name="search", **place))[
        "text"
    ] == '["source on broken"]'
    assert [row["agent"] for row in (await read(api, "states", id="broken"))["items"]] == ["Editor"]

    state = {"kind": "state", "agent": "Editor", "key": "long"}
    start = await read(api, "value", **state)
    whole = await api.get("/dashboard/value", params=state | {"whole": True})
    assert (start["is_cut"], start["bytes"]) == (True, len(whole.content))
    assert whole.text.startswith(start["text"])
    assert json.loads(whole.text) == {"sections": [f"All about {long}."]}
    assert whole.headers["content-disposition"].startswith("attachment")
    assert len((await api.get("/dashboard/task?id=long")).content) < 10_000


async def test_a_group_is_replayed_without_other_errors_or_later_failures(api, desk, sql):
    tasks = [await desk.failed(f"limited-{n}", f"429 for request req_{n}a") for n in range(2)]
    await desk.failed("down", "503 for request req_9a")
    await desk.until(await desk.bus.start(InvoiceDue(amount=-1), task_id="odd"), "failed")
    page = await read(api, "dead-letters")
    groups = {group["error"]: group for group in page["groups"]}
    assert {error: group["count"] for error, group in groups.items()} == {
        "ConnectionError: 429 for request …": 2,
        "ConnectionError: 503 for request req_9a": 1,
        "Reject: The amount is negative": 1,
    }
    await desk.failed("later", "429 for request req_7a")
    FAULTS.clear()

    limited = {"only": [ref for each in page["groups"][0]["errors"] for ref in each["refs"]]}
    assert len((await api.post("/api/replay", json=limited | {"dry_run": True})).json()["deliveries"]) == 2
    assert await sql.count("dead_letters") == 5
    (await api.post("/api/replay", json=limited)).raise_for_status()
    for task in tasks:
        await desk.until(task, "completed")
    for route in ("replay", "discard"):  # an emptied group must not come to mean all
        assert (await api.post(f"/api/{route}", json=limited)).json()["deliveries"] == []
    odd = {"only": groups["Reject: The amount is negative"]["errors"][0]["refs"]}
    (await api.post("/api/discard", json=odd)).raise_for_status()
    assert await sql.column("SELECT task_id FROM postbus.dead_letters ORDER BY 1") == ["down", "later"]


async def test_a_wait_takes_one_answer_however_many_are_sent(api, desk, sql):
    review = await desk.in_review("review")
    await desk.asking("tidy", "/srv/old")
    await desk.chatting("chat", "Hello")
    plain, approval, turn = (await read(api, "approvals"))["items"]
    assert (plain["name"], plain["question"], plain["prompt"]) == ("decision", None, None)
    assert json.loads(approval["details"]) == {"path": "/srv/old"}
    assert turn["prompt"] == "You said: Hello"
    for text, task_id in {"JANITOR": "tidy", "/SRV/old": "tidy", "said: h": "chat", "ReportDrafted": "review"}.items():
        assert [row["task_id"] for row in (await read(api, "approvals", q=text))["items"]] == [task_id]
    turns = (await read(api, "transcript", id="chat"))["items"]
    assert [(each["speaker"], each["text"]) for each in turns] == [("user", "Hello"), ("Parrot", "You said: Hello")]

    path = f"/api/waits/{plain['wait_id']}/answer"
    answers = await asyncio.gather(*(api.post(path, json={"value": n}) for n in range(4)))
    assert sorted(answer.status_code for answer in answers) == [200, 409, 409, 409]
    assert answers[await review.result(timeout=30)].status_code == 200
    assert await sql.count("_signals") == 1


async def test_a_read_only_token_sees_everything_and_changes_nothing(dsn, desk, sql):
    task = await desk.in_doubt("invoice")
    settlement = {"message_id": "postbus.start:invoice", "agent": "Billing", "key": "invoice", "step": "charge"}
    settlement["result"] = "paid"
    async with served(dsn, token="all", read_token="look") as api, client(api.base_url, "look") as reader:
        assert [(await read(each, "bus"))["may_write"] for each in (api, reader)] == [True, False]
        assert (await read(reader, "task", id="invoice"))["task"]["findings"][0]["kind"] == "outcome_unknown"
        assert (await reader.post("/api/settle", json=settlement)).status_code == 403
        assert await sql.count("dead_letters") == 1
        (await api.post("/api/settle", json=settlement)).raise_for_status()
    assert await task.result(timeout=30) == "paid"
