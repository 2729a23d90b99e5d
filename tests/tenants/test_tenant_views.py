"""Each public view says whose its rows are, and the docs list its columns."""

import re

from postbus import Bus
from tests.support import ROOT
from tests.support.jobs import Go, job
from tests.support.trees import Undo

FOR_ALL_TENANTS = {"alembic_version", "prices", "subscriptions", "workers"}
_COLUMNS = """
SELECT table_name, array_agg(column_name::text ORDER BY ordinal_position) FROM information_schema.columns
WHERE table_schema = 'postbus' AND table_name !~ '^_' GROUP BY table_name
"""
_FUNCTIONS = """
SELECT DISTINCT proname FROM pg_proc
WHERE pronamespace = 'postbus'::regnamespace AND proname !~ '^_' AND 'tenant' <> ALL (coalesce(proargnames, '{}'))
"""


async def test_all_that_is_public_has_a_tenant_or_serves_them_all(sql):
    assert {name for name, columns in await sql.rows(_COLUMNS) if "tenant" not in columns} == FOR_ALL_TENANTS
    assert await sql.column(_FUNCTIONS) == ["grant_access"]


async def test_the_docs_list_the_columns_that_the_views_have(sql):
    listed = dict(re.findall(r"^\| `(\w+)` \|.+\| `(\w+(?:, \w+)+)` \|$", (ROOT / "docs/sql.md").read_text(), re.M))
    actual = {name: ", ".join(columns) for name, columns in await sql.rows(_COLUMNS)}
    assert "spending" in listed and listed == {name: actual[name] for name in listed}


async def test_steps_waits_undos_and_records_have_their_tasks_tenant(dsn, sql):
    async def work(ctx):
        await ctx.step("book", lambda: ctx.spend(tokens=1), undo=Undo(what="book"))
        await ctx.wait_for("go")

    async with Bus(dsn, agents=[job(work)]) as bus:
        for task_id, tenant in (("own", "a"), ("none", None)):
            task = await bus.start(Go(), task_id=task_id, tenant=tenant)
            await task.signal("other")
        await bus.run_until_idle()
    for view in ("steps", "waits", "undos", "audit", "usage", "spending"):
        assert set(await sql.rows(f"SELECT task_id, tenant FROM postbus.{view}")) == {("own", "a"), ("none", None)}, (
            view
        )
