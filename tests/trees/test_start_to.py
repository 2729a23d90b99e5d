"""Every front end can start a task for one agent, whose reply completes it."""

import asyncpg
import pytest

from postbus import Bus, Conflict, Schedule
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture, ok, refused, start  # noqa: F401


async def seven(ctx):
    return 7


async def test_each_front_end_starts_one_and_refuses_its_id_for_another_agent(dsn, sql, api):
    cli = Cli(dsn)
    in_sql = "SELECT postbus.start('Go', '{}'::jsonb, task_id => 'sql', to_agent => $1)"
    on_the_line = ("publish", "Go", "{}", "--start", "--task", "cli", "--to")
    async with Bus(dsn, agents=[job(seven)]) as bus:
        await bus.start(Go(), to="Job", task_id="python")
        await start(api, "Go", to="Job", task_id="http")
        await cli.ok(*on_the_line, "Job")
        await sql.value(in_sql, "Job")
        await bus.run_until_idle()
        assert await sql.count("tasks WHERE status = 'completed' AND result = '7'") == 4

        for other in ("Other", None):
            with pytest.raises(Conflict, match="another recipient"):
                await bus.start(Go(), to=other, task_id="python")
            with pytest.raises(asyncpg.PostgresError, match="another recipient"):
                await sql.value(in_sql, other)
            body = {"type": "Go", "payload": {}, "task_id": "http", "to": other}
            assert "another recipient" in refused(await api.post("/api/tasks", json=body))
        assert "another recipient" in await cli.fails(*on_the_line, "Other")
    with pytest.raises(asyncpg.PostgresError, match="not both"):
        await sql.value("SELECT postbus.start('Go', '{}', topic => 't', to_agent => 'Job')")


async def test_a_schedule_starts_one(dsn, sql):
    schedule = Schedule("daily", "0 0 * * *", Go(), start=True, to="Job")
    async with Bus(dsn, agents=[job(seven)], schedules=[schedule]) as bus:
        await bus.run_until_idle()
        await sql.skip(86_400)
        async with running(bus):
            await until(lambda: sql.count("tasks WHERE status = 'completed' AND result = '7'"))


async def test_an_http_agent_reports_progress_starts_children_and_completes_with_its_reply(api, sql):
    ok(await api.put("/api/agents/Tally", json={"subscriptions": [{"type": "Add"}]}))
    await start(api, "Add", to="Tally", task_id="job")
    (delivery,) = ok(await api.post("/api/agents/Tally/claim", json={"wait": 30}))["deliveries"]
    lease = f"/api/leases/{delivery['lease']}"

    ok(await api.post(f"{lease}/extend", json={"progress": {"done": 1}}))
    assert "the limit is 16,384" in refused(await api.post(f"{lease}/extend", json={"progress": "x" * 20_000}))
    new = {"type": "Add", "payload": {}, "start": True}
    messages = [new | {"task_id": "child"}, new | {"task_id": "free", "detached": True}]
    ok(await api.post(f"{lease}/complete", json={"reply": 7, "messages": messages}))
    refused(await api.post(f"{lease}/extend", json={"progress": 2}), 409)

    tasks = await sql.rows("SELECT task_id, parent_id, result::text, progress::text FROM postbus.tasks ORDER BY 1")
    assert tasks == [("child", "job", None, None), ("free", None, None, None), ("job", None, "7", '{"done": 1}')]
