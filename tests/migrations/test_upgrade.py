"""The upgrade of CHANGELOG.md. The last release's own code stores the data, and today's code goes on with it."""

import asyncio
import json
from collections import Counter

import pytest

from postbus import Budget, Bus
from tests.migrations.programs import RELEASED_REVISION
from tests.support import until

APP = "tests.apps.unfinished_jobs"
WAITS = ("signal", "timer", "reply", "step")

# Where the release leaves the jobs.
AT_GATE = {"reply", "step", "diary", "join", "team", "hub", "autogen-core", "autogen-team"}
PENDING = {
    "signal": ["Writer waiting"],
    "timer": ["Writer waiting"],
    "reply": ["Reviewer claimed", "Writer waiting"],
    "step": ["Writer claimed"],
    "diary": ["Diary claimed", "Diary parked", "Diary parked"],
    "dead-letter": ["Accountant dead"],
    "once": ["Accountant dead"],
    "budget": ["Accountant paused"],
    "approval": ["Clerk waiting", "Desk waiting"],
    "runs": ["Studio waiting"],
    "join": ["Author claimed"],
    "delayed": ["Secretary delayed"],
    "team": ["ann claimed"],
    "person": ["editor waiting"],
    "autogen-core": ["autogen.librarian claimed", "autogen.researcher claimed"],
    "autogen-team": ["autogen:(unnamed) claimed"],
    "http": ["Remote claimed"],
}

RESULTS = {
    "signal": ["SIGNAL START", "SIGNAL END", "SIGNAL REVIEW", "signalled", "SIGNAL PRINT"],
    "timer": ["TIMER START", "TIMER END", "TIMER REVIEW", None, "TIMER PRINT"],
    "reply": ["REPLY START", "REPLY END", "REPLY REVIEW", "REPLY SLOW REVIEW", "REPLY PRINT"],
    "step": ["STEP START", "STEP END", "STEP REVIEW", None, "STEP PRINT"],
    "diary": ["first", "slow", "queued", "last"],
    "dead-letter": ["DEAD-LETTER CHECK", "receipt"],
    "once": ["ONCE CHECK", "by phone"],
    "budget": ["BUDGET CHECK", "receipt"],
    "approval": "Done: APPROVAL PAY_BACK 7",
    "runs": ["RUNS FIRST", "RUNS LEFT", "RUNS RIGHT", "RUNS NAMED", "RUNS LAST"],
    "join": ["JOIN ONE", "JOIN TWO", "JOIN THREE"],
    "delayed": "DELAYED CALL",
    "schedule": ["SCHEDULE CALL"],
    "unrouted": "delivered",
    "team": ["Begin.", *(f"TEAM/DEBATE {name} AFTER {n}" for n, name in enumerate(["ANN", "BOB"] * 2, 1))],
    "person": ["Begin.", "PERSON/INTERVIEW ANN AFTER 1", "Go on.", "PERSON/INTERVIEW BOB AFTER 3"],
    "hub": ["DEFAULT ANN AFTER 1", "DEFAULT BOB AFTER 2"],
    "autogen-core": "[{'seen': [Sources(text='SHELF 1 FOR OUTBOXES'), Sources(text='SHELF 2 FOR INBOXES')]}, "
    "{'seen': [Order(topic='OUTBOXES'), Order(topic='INBOXES')]}]",
    "autogen-team": ["A poem.", "draft one", "too short", "draft two", "long enough"],
}
PAID_BEFORE = [
    *(f"{wait} {call}" for wait in WAITS for call in ("start", "end", "review")),
    "reply slow review",
    *("dead-letter check", "once check", "once charge", "budget check"),
    *("approval model 0", "approval look_up 7", "approval model 1"),
    *("runs first", "runs left", "runs right", "runs named"),
    *("join one", "join two", "join three"),
    *("team/debate ann after 1", "team/debate bob after 2", "team/debate ann after 3"),
    "person/interview ann after 1",
    "default ann after 1",
    "autogen-core researcher: outboxes",
    "autogen-core librarian: shelf 1 for OUTBOXES",
    "autogen-core researcher: inboxes",
    "autogen-core librarian: shelf 2 for INBOXES",
    "autogen-team poet: A poem.",
    "autogen-team critic: A poem. | draft one",
    *["autogen-team poet: A poem. | draft one | too short"] * 2,  # before and after its first tool call
    "autogen-team rhyme box",
]
PAID_AFTER = [
    *(f"{wait} print" for wait in WAITS),
    *("dead-letter charge", "budget charge"),
    *("approval pay_back 7", "approval model 2"),
    "runs last",
    *("delayed call", "schedule call"),
    "team/debate bob after 4",
    "person/interview bob after 3",
    "default bob after 2",
    "autogen-team poet: A poem. | draft one | too short",
    "autogen-team critic: A poem. | draft one | too short | draft two",
]

_PUBLIC_VIEWS = "SELECT viewname FROM pg_views WHERE schemaname = 'postbus' AND viewname !~ '^_'"
_PENDING = """
SELECT task_id, array_agg(agent || ' ' || status ORDER BY agent, status) FROM (
    SELECT task_id, agent, CASE WHEN worker IS NULL THEN status ELSE 'claimed' END AS status FROM postbus.pending
    UNION ALL SELECT task_id, agent, 'dead' FROM postbus.dead_letters) unfinished
GROUP BY task_id
"""
_USERS_OWN = """
CREATE VIEW public.own_view AS SELECT status, message_id FROM postbus.tasks JOIN postbus.messages USING (task_id);
CREATE FUNCTION public.own_publish(id text) RETURNS text RETURN postbus.publish('Memo', '{}'::jsonb, id => id);
GRANT SELECT ON public.own_view TO bus_reader;
"""


async def rows_of(deployment, views):
    async with deployment.sql_as("bus_reader") as reader:
        return {view: await reader.column(f"SELECT to_jsonb(v) FROM {view} v") for view in views}


def unordered(rows):
    return sorted(json.dumps(row, sort_keys=True) for row in rows)


def handed_back(row, migrated_at):
    """What the migration makes of a row of `pending`. A lease over HTTP holds."""
    if row["worker"] is None or row["worker"].startswith("http:"):
        return row
    return row | {"worker": None, "status": "ready", "run_at": migrated_at[row["message_id"], row["agent"]]}


async def take_lease(version):
    async with version.serving() as api:
        (
            await api.put("/api/agents/Remote", json={"subscriptions": [{"type": "Text"}], "per": "key"})
        ).raise_for_status()
        (await api.post("/api/tasks", json={"type": "Text", "payload": {}, "task_id": "http"})).raise_for_status()
        claim = await api.post("/api/agents/Remote/claim", json={"lease": 600})
        return claim.json()["deliveries"][0]["lease"]


async def complete_lease(version, lease):
    async with version.serving() as api:
        ending = {"state": {"words": 6}, "outcome": "completed", "result": 6}
        (await api.post(f"/api/leases/{lease}/complete", json=ending)).raise_for_status()


async def begin_jobs(deployment):
    """The release works until each job is at rest, and is killed. Returns an open lease."""
    beginning = await deployment.old.start(APP)
    lease = await take_lease(deployment.old)
    await beginning.until(lambda: set(deployment.noted("at_gate")) == AT_GATE)

    async def is_at_rest():
        return dict(await deployment.sql.rows(_PENDING)) == PENDING

    await beginning.until(is_at_rest)
    await beginning.kill()
    await deployment.until_disconnected("bus_worker")
    assert sorted(deployment.noted("paid")) == sorted(PAID_BEFORE)
    return lease


async def migrate(deployment):
    """Returns the rows of each public view, which the migration must not change."""
    public = [f"postbus.{view}" for view in await deployment.sql.column(_PUBLIC_VIEWS) if view != "workers"]
    before = await rows_of(deployment, ["public.own_view", *public])
    await deployment.new.postbus("migrate", role="bus_owner")
    after = await rows_of(deployment, before)

    due = {(row["message_id"], row["agent"]): row["run_at"] for row in after["postbus.pending"]}
    before["postbus.pending"] = [handed_back(row, due) for row in before["postbus.pending"]]
    for view, rows in before.items():
        # A later version may add columns. An approval's time is that of its wait, an instant after its request's.
        columns = [name for name in (rows[0] if rows else ()) if (view, name) != ("postbus.approvals", "asked_at")]
        new, old = (unordered({name: row[name] for name in columns} for row in each) for each in (after[view], rows))
        assert new == old, view
        assert rows or view == "postbus.withdrawn", f"{view} had nothing to compare"
    assert await deployment.sql.count("workers WHERE pid IS NOT NULL") == 0
    return after


async def do_what_people_must(deployment, approval, lease):
    async with Bus(deployment.url("bus_publisher")) as bus:
        await bus.task("signal").signal("go", "signalled")
        await bus.task("approval").signal(approval["signal"], True)
        await bus.task("runs").signal("go")
        await bus.task("person").signal("editor", "Go on.")
    async with Bus(deployment.url("bus_worker")) as bus:
        assert await bus.fetch("SELECT name FROM postbus.waits WHERE task_id IN ('approval', 'person')") == []
        await bus.task("budget").set_budget(Budget(tokens=1000))
        await bus.task("dead-letter").replay()
    settling = deployment.new.postbus("settle", "postbus.start:once", "charge", "--result", '"by phone"')
    await asyncio.gather(settling, complete_lease(deployment.new, lease))


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_todays_code_finishes_the_jobs_that_the_last_release_began(deployment):
    """Each role has only the rights that the release granted it."""
    sql = deployment.sql
    await deployment.install(deployment.old)
    assert await sql.value("SELECT version_num FROM postbus.alembic_version") == RELEASED_REVISION
    await sql.execute(_USERS_OWN)
    lease = await begin_jobs(deployment)

    await deployment.old.postbus("budget", "timer", "--tokens", "99999")
    await deployment.until_disconnected("bus_worker")

    views = await migrate(deployment)
    assert await sql.rows("SELECT actor, task_id FROM postbus.audit WHERE details ->> 'note' ~ '99.?999'") == [
        (None, "timer")
    ]
    (old,) = (await rows_of(deployment, ["postbus.spending"])).values()
    assert sum(row["tokens"] for row in old) == sum(row["tokens"] for row in views["postbus.usage"])
    known = {"task_id": "budget", "agent": "Accountant", "tokens": 100, "cost": 0.25}
    (charge,) = (row for row in old if row["task_id"] == "budget")
    assert {name: value for name, value in charge.items() if value is not None} == known | {"at": charge["at"]}
    async with deployment.sql_as("bus_publisher") as publisher:
        assert await publisher.value("SELECT public.own_publish('memo')") == "memo"

    await deployment.new.postbus("verify", f"{APP}:bus")

    deployment.open_gate()
    finishing = await deployment.new.start(APP)
    await do_what_people_must(deployment, *views["postbus.approvals"], lease)
    await sql.skip(367 * 24 * 3600)  # past the timer, the delay and the schedule's next tick

    def has_ended():
        # A job that repeats a call may never end, so the repeat is reported first.
        assert not Counter(deployment.noted("paid")) - Counter(PAID_BEFORE + PAID_AFTER), "paid for twice"
        return finishing.process.returncode is not None

    await until(has_ended, 60)
    assert await finishing.status() == 0
    async with Bus(deployment.url("bus_worker")) as bus:
        states = {agent: await bus.export_state(agent) for agent in ("Diary", "Remote")}

    assert json.loads((deployment.folder / "results.json").read_text()) == RESULTS
    assert sorted(deployment.noted("paid")[len(PAID_BEFORE) :]) == sorted(PAID_AFTER)
    assert await sql.count("tasks WHERE status <> 'completed'") == 0
    assert sorted(states["Diary"]["progress"]["texts"]) == sorted(f"{wait} drafted" for wait in WAITS)
    assert states["Remote"] == {"http": {"words": 6}}
    assert await sql.count("steps WHERE agent = 'Writer'") == len(WAITS) * 7  # none was stored under a second name
    assert await sql.count("tasks WHERE task_id IN ('budget', 'once', 'dead-letter') AND tokens = 100") == 3
    assert await sql.count("failures") == len(views["postbus.failures"])
