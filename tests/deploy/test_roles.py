"""Each role of docs/deploy.md can do its job and no more, with no superuser and no extension."""

import json
import re

import asyncpg
import pytest

from postbus import Budget, Bus
from tests.apps.archive import AGENTS, JURY, Case, Entry, Query, Stray, deliberate, serve_over_http
from tests.support import running
from tests.support.cli import Cli
from tests.support.questions import answer_when_asked
from tests.support.roles import GRANT_ACCESS, PAGE, deployment_fixture, prepared_deployment_fixture  # noqa: F401
from tests.support.serving import served

VIEWS = "SELECT viewname FROM pg_views WHERE schemaname = 'postbus' AND left(viewname, 1) <> '_'"
LACKING = """
SELECT oid::regproc::text FROM pg_proc
WHERE pronamespace = 'postbus'::regnamespace AND NOT has_function_privilege(oid, 'EXECUTE')
UNION ALL
SELECT relname FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) wanted
WHERE relnamespace = 'postbus'::regnamespace AND relkind = 'r' AND NOT has_table_privilege(oid, wanted)
"""


async def refused(deployment, role, *statements):
    async with deployment.sql(role) as sql:
        for statement in statements:
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await sql.execute(statement)


async def test_a_worker_runs_jobs_chats_serves_and_prunes_but_cannot_change_the_schema(deployment):
    url = deployment.url("bus_worker")
    cli = Cli(url)
    async with deployment.sql("bus_worker") as sql:
        assert await sql.column("SELECT extname FROM pg_extension") == ["plpgsql"]
        assert await sql.column("SELECT rolname FROM pg_roles WHERE rolsuper") == ["postgres"]
        async with served(url) as api, running(Bus(url, agents=[*AGENTS, *JURY], retention=86400)) as bus:
            task = await bus.start(Case(script="stumble ask child wait"), task_id="trial")
            assert await deliberate(bus, "trial") == ["I heard 1", "I heard 2"]
            await task.signal("verdict")
            assert await task.result(timeout=30) == "won"
            assert "event: handled" in await serve_over_http(api, "parcel")
            assert 'postbus_tasks_ended_total{outcome="completed"}' in (await api.get("/metrics")).text
            await sql.until_status(await bus.start(Case(script="die"), task_id="dead"), "failed")
            await sql.until_count("pending", 0)
        await cli.ok("replay", "dead")
        await cli.ok("cancel", "dead")
        await Bus(url, agents=[*AGENTS, *JURY]).run_until_idle()  # the task is kept until its ending is over
        await cli.ok("rebuild", "tests.apps.archive:bus", "Register")
        await cli.ok("unsubscribe", "--agent", "Diarist")
        assert (await cli.json("prune", "--older-than", "0s"))["tasks"] == 4
    await refused(
        deployment,
        "bus_worker",
        "DROP VIEW postbus.tasks",
        "CREATE TABLE postbus.more ()",
        "TRUNCATE postbus.inbox",
        "DELETE FROM postbus.alembic_version",
        "SELECT postbus.grant_access('bus_reader', 'worker')",
    )


async def test_a_publisher_publishes_and_reads_no_content(deployment):
    async with (
        running(Bus(deployment.url("bus_worker"), agents=AGENTS)) as worker,
        deployment.sql("bus_publisher") as sql,
    ):
        async with Bus(deployment.url("bus_publisher")) as bus:
            for _ in range(2):
                task = await bus.start(Case(script="wait"), task_id="job", deadline=3600)
                await bus.publish(Entry(text="python"), task_id="job", id="once")
            await bus.send(Entry(text="sent"), to="Folder", task_id="job", session=sql.connection)
            await bus.publish_many([Stray(), Stray()])
            await sql.execute("""SELECT postbus.publish('Entry', '{"text": "sql"}', task_id => 'job')""")
            await sql.execute("SELECT postbus.start('Case', '{}', task_id => 'other')")
            await task.signal("verdict")
        assert [await worker.task(id).result(timeout=30) for id in ("job", "other")] == ["won", "won"]
        async with deployment.sql("bus_reader") as reader:
            await reader.until_count("pending", 0)
        assert (await worker.export_state("Folder"))["job"] == {"texts": ["python", "sent", "sql", "closed"]}
        await refused(
            deployment,
            "bus_publisher",
            *(f"SELECT * FROM postbus.{view}" for view in await sql.column(VIEWS)),
            "SELECT payload FROM postbus.outbox",
            "SELECT result FROM postbus._tasks",
            "SELECT value FROM postbus._signals",
            "UPDATE postbus._deliveries SET state = 'dead'",
            "DELETE FROM postbus.outbox",
        )

        await deployment.execute("bus_owner", "SELECT postbus.grant_access('bus_publisher', 'reader')")
        async with Bus(deployment.url("bus_publisher")) as bus:
            assert await (await bus.start(Case())).result(timeout=30) == "won"
            assert await bus.ask(Query(), to="Witness", timeout=30) == "yes"
            task = await bus.start(Case(script="wait"))
            await answer_when_asked(bus, None)
            assert await task.result(timeout=30) == "won"
        await Cli(deployment.url("bus_publisher")).ok("publish", "Entry", "{}", "--key", "shell")


async def test_a_publisher_starts_a_task_late_and_for_one_agent(deployment):
    async with Bus(deployment.url("bus_publisher")) as bus:
        await bus.publish(Stray(), task_id="late")
        await bus.start(Case(), task_id="late", budget=Budget(tokens=7))
        await bus.start(Query(), to="Witness", task_id="asked")
    async with deployment.sql("bus_reader") as reader:
        rows = await reader.rows("SELECT task_id, max_tokens FROM postbus._tasks ORDER BY 1")
    assert rows == [("asked", None), ("late", 7)]


async def test_a_reader_sees_everything_and_changes_nothing(deployment):
    async with Bus(deployment.url("bus_worker"), agents=AGENTS) as bus:
        await bus.start(Case(script="die"), task_id="job")
        await bus.run_until_idle()
    cli = Cli(deployment.url("bus_reader"))
    async with deployment.sql("bus_reader") as sql:
        filled = {view for view in await sql.column(VIEWS) if await sql.rows(f"SELECT * FROM postbus.{view}")}
    assert filled >= {"tasks", "messages", "dead_letters", "steps"}
    for command in (["tasks"], ["show", "job"], ["explain", "job"], ["tail", "--no-follow"]):
        assert "job" in await cli.ok(*command)
    levels = {each["check"]: each["level"] for each in json.loads((await cli.run("doctor", "--json")).out)["findings"]}
    assert levels["dead_letters"] == "warning" and "skipped" not in levels.values()
    await refused(deployment, "bus_reader", "SELECT postbus.publish('Case', '{}')", "DELETE FROM postbus.inbox")
    assert "permission denied" in await cli.fails("prune", "--older-than", "0s", "--dead-letters")

    unprivileged = json.loads((await Cli(deployment.url("bus_publisher")).run("doctor", "--json")).out)["findings"]
    assert any(each["level"] == "skipped" and "grant_access" in each["remedy"] for each in unprivileged)

    await deployment.execute("bus_owner", re.search("`(REVOKE .+?)`", PAGE)[1])
    await refused(deployment, "bus_reader", "SELECT FROM postbus.tasks")


async def test_grants_cover_every_table_and_routine_and_those_of_later_revisions(deployment):
    await deployment.execute(
        "bus_owner",
        GRANT_ACCESS,
        "SELECT postbus.grant_access('bus_owner', 'reader')",
        "UPDATE postbus.alembic_version SET version_num = version_num",
        "CREATE TABLE postbus._later (); CREATE PROCEDURE postbus._then() LANGUAGE sql AS 'SELECT'",
    )
    async with deployment.sql("bus_worker") as sql:
        assert sorted(await sql.column(LACKING)) == ["_tokens"] * 3 + ["alembic_version"] * 3
    with pytest.raises(asyncpg.InvalidParameterValueError, match="pass 'worker', 'publisher' or 'reader'"):
        await deployment.execute("bus_owner", "SELECT postbus.grant_access('bus_reader', 'admin')")
    with pytest.raises(asyncpg.UndefinedObjectError, match="nobody; --"):
        await deployment.execute("bus_owner", "SELECT postbus.grant_access('nobody; --', 'reader')")
