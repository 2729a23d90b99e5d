"""Every query of the SQL cookbook, read from the page, gives the answer that its heading promises."""

import re
from datetime import timedelta

from postbus import Bus
from tests.apps.archive import AGENTS, Case, Entry, Stray
from tests.support import ROOT
from tests.support.jobs import Go, job

PAGE = (ROOT / "docs/sql-cookbook.md").read_text()
RECIPES = dict(re.findall(r"^### (.+)\n(?:(?!#).*\n)*?```sql\n((?s:.+?))```", PAGE, re.MULTILINE))
TRIGGER, TASKS = "A message for each new row", "A task for each existing row"
OBJECTION, ILLEGIBLE = "RuntimeError: objection", "RuntimeError: illegible"

# The leading columns of each row.
ANSWERS = {
    "Tasks that need a person": [("die", "failed", f"Lawyer: {OBJECTION}"), ("stall", "stalled", None)],
    "What each handler waits for": [("wait", "Lawyer", "signal", "verdict", None)],
    "The backlog of each agent, and its workers": [("Lawyer", 2)],
    "Mailboxes with mail that cannot move": [("Register", "held", 1)],
    "Mail that nobody subscribes to": [("Stray", "lost", 1)],
    "Dead letters by error": [("Lawyer", OBJECTION, 1), ("Register", ILLEGIBLE, 1)],
    "Deliveries that needed a retry today": [("job-42", "Lawyer", 1, OBJECTION)],
    "A task's messages as a tree": [("Case", None), ("  Query", "Lawyer"), ("  Entry", "Lawyer")],
    "A task with its descendants": [("job-42", "completed")],
    "What became of a message": [("Folder", "held", "handled"), ("Register", "held", "blocked")],
    "Messages by a field of their payload": [("order-17", None)],
    "A field of an agent's state": [("shared", ["closed", "closed"])],
    "Time in the queue and in the handler": [("Folder", 4), ("Lawyer", 2), ("Register", 2), ("Witness", 1)],
    "Tokens and cost by agent": [("Lawyer", 10)],
}
SLOWEST, DAILY, CONVERSATIONS = "The slowest steps", "Cost per tenant per day", "Cost per conversation"


def test_no_recipe_is_left_out_or_reads_what_is_private():
    assert set(RECIPES) == {*ANSWERS, TRIGGER, TASKS, SLOWEST, DAILY, CONVERSATIONS}
    assert len(RECIPES) == PAGE.count("```sql")
    assert "postbus._" not in PAGE


async def test_the_queries_answer_their_questions(dsn, sql):
    async with Bus(dsn, agents=AGENTS) as bus:
        await bus.start(Case(script="stumble ask"), task_id="job-42")
        for script in ("die", "stall", "wait"):
            await bus.start(Case(script=script), task_id=script)
        await bus.publish(Entry(text="poison"), key="held")
        await bus.publish(Entry(text="refund"), key="held", id="order-17")
        await bus.publish(Stray(), topic="lost")
        await bus.run_until_idle()
        await bus.publish_many([Case(), Case()])

    async with sql.connection.transaction(readonly=True):
        found = {
            heading: [row[: len(expected[0])] for row in await sql.rows(RECIPES[heading])]
            for heading, expected in ANSWERS.items()
        }
    assert found == ANSWERS


async def test_cost_goes_to_its_tenant_its_day_and_its_conversation(dsn, sql):
    async def work(ctx):
        await ctx.step("first", lambda: ctx.spend(tokens=10, cost=1))
        await ctx.sleep(3 * 24 * 3600)
        ctx.spend(model="acme", input_tokens=5)

    to_noon = await sql.value("SELECT extract(epoch FROM date_trunc('day', now(), 'UTC') + '36h' - now())")
    await sql.skip(to_noon)
    first = await sql.value("SELECT (postbus._clock() AT TIME ZONE 'UTC')::date")
    async with Bus(dsn, agents=[job(work)]) as bus:
        for tenant, key in (("a", "trip"), ("a", "trip"), ("a", "rent"), ("b", "trip")):
            await bus.start(Go(), tenant=tenant, key=key)
        await bus.run_until_idle()
        await sql.skip(to_noon + 73 * 3600)
        await bus.run_until_idle()

    last = first + timedelta(days=3)
    assert await sql.rows(RECIPES[DAILY]) == [
        ("a", first, 30, 3, 0),
        ("a", last, 15, 0, 3),
        ("b", first, 10, 1, 0),
        ("b", last, 5, 0, 1),
    ]
    assert [row[:4] for row in await sql.rows(RECIPES[CONVERSATIONS])] == [
        ("a", "trip", 30, 2),
        ("a", "rent", 15, 1),
        ("b", "trip", 15, 1),
    ]


async def test_the_slowest_step_is_found_among_those_of_its_label(dsn, sql):
    async def work(ctx):
        async def fetch() -> None:
            pass

        for n in range(3):
            await ctx.step(f"fetch-{n}", fetch)
        await ctx.step("sum", lambda: 1)

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.publish(Go())
        await bus.run_until_idle()
    await sql.execute("UPDATE postbus._steps SET started_at = started_at - interval '1h' WHERE name = 'fetch-1'")
    found = [row[:4] for row in await sql.rows(RECIPES[SLOWEST])]
    assert found == [("Job", "fetch", 3, "fetch-1"), ("Job", "sum", 1, "sum")]


async def test_the_recipes_that_publish(sql):
    await sql.execute("CREATE TABLE orders (id integer, note text); INSERT INTO orders VALUES (1, 'before')")
    await sql.execute(RECIPES[TRIGGER])
    await sql.execute(RECIPES[TASKS])
    await sql.execute("BEGIN; INSERT INTO orders VALUES (2, 'undone'); ROLLBACK")
    await sql.execute("INSERT INTO orders VALUES (3, 'after')")
    await sql.execute(RECIPES[TASKS])

    assert await sql.rows("SELECT type, key, payload ->> 'note' FROM postbus.messages ORDER BY 1, 2") == [
        ("CheckOrder", "check-1", "before"),
        ("CheckOrder", "check-3", "after"),
        ("OrderPlaced", "3", "after"),
    ]
