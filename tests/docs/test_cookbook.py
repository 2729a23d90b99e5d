"""Every query of the SQL cookbook, read from the page, gives the answer that its heading promises."""

import re

from postbus import Bus
from tests.apps.archive import AGENTS, Case, Entry, Stray
from tests.support import ROOT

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


def test_no_recipe_is_left_out_or_reads_what_is_private():
    assert set(RECIPES) == {*ANSWERS, TRIGGER, TASKS}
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
