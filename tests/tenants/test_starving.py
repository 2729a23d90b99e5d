"""What must not cost a tenant its turns."""

import pytest

from postbus import Agent, Bus, Context, Rate, handler
from tests.support.jobs import Go, Note, job


@pytest.mark.parametrize("limit", [{}, {"tenant_concurrency": 50}])
@pytest.mark.parametrize("obstacle", ["mailbox", "paused task"])
async def test_a_tenants_rows_that_cannot_start_do_not_use_up_its_turns(obstacle, limit, dsn, sql):
    class Keyed(Agent[Go], **limit):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None: ...

    publish = "SELECT postbus.publish('Go', '{}', key => %s, tenant => $1, task_id => $2) FROM generate_series(1, $3) n"
    async with Bus(dsn, agents=[Keyed], concurrency=1) as bus:
        task = await bus.start(Note(text=""), tenant="stuck")
        await sql.execute(publish % "'long'", "stuck", task.id, 200)
        await sql.execute(publish % "'other'", "stuck", None, 1)
        await sql.execute(publish % "n::text", "busy", None, 30)
        if obstacle == "paused task":
            await task.pause()
        leased = [await lease(sql, "Keyed", "Go") for _ in range(8)]
    assert ("stuck", "other") in leased


async def lease(sql, agent, type):
    statement = "SELECT c.tenant, c.key FROM postbus._lease('w', $1, $2, 1, 1, 60, NULL) l, unnest(l.claimed) c"
    return next(map(tuple, await sql.rows(statement, agent, [type])), None)


async def test_http_workers_with_different_types_do_not_set_each_others_turns_back(dsn, sql):
    class Both(Agent):
        @handler
        async def on_any(self, message: Go | Note, ctx: Context) -> None: ...

    async with Bus(dsn, agents=[Both]) as bus:
        await bus.publish_many([Note(text="")] * 3, tenant="notes")
        for tenant in "abc":
            await bus.publish_many([Go()] * 3, tenant=tenant)
    served = set()
    for _ in range(3):
        await lease(sql, "Both", "Note")
        served.add((await lease(sql, "Both", "Go"))[0])
    assert served == set("abc")


async def test_a_newcomer_does_not_wait_for_all_of_anothers_handlers_that_resume(dsn, sql):
    async def work(ctx):
        pass

    async with Bus(dsn, agents=[job(work, tenant_rate=Rate(1000, per=60))]) as bus:
        await bus.publish_many([Go()] * 100, tenant="big")
        await sql.execute("UPDATE postbus._deliveries SET resumes = true")
        await bus.publish_many([Go()] * 100, tenant="new")
    served = [(await lease(sql, "Job", "Go"))[0] for _ in range(40)]
    assert set(served) == {"big", "new"}
