"""Tasks that the last release left paused, half withdrawn, or ended with work outstanding."""

import pytest

from postbus import Bus

_TASKS = ("by hand", "over budget", "half withdrawn", "done", "done over budget", "done and paused", "done and late")
_LEAVE = """
UPDATE postbus._tasks SET paused_by_hand = task_id IN ('by hand', 'done and paused'), max_tokens = 100,
    spent_tokens = CASE WHEN task_id ~ 'over budget' THEN 150 ELSE 90 END,
    deadline = CASE task_id WHEN 'done and late' THEN now() END;
SELECT postbus._end_task(task_id, 'completed', NULL, NULL) FROM postbus._tasks WHERE task_id ^@ 'done';
SELECT postbus._end_task('half withdrawn', 'cancelled', NULL, NULL);
"""
_SPEND = """
SELECT postbus._charge(NULL, NULL, postbus._store_charges(
    array_agg(('', task_id, 'Remote', 'default', NULL, '[{"tokens": 50, "cost": 0}]')::postbus._bill)))
FROM unnest($1::text[]) task_id
"""


async def claimed(api):
    reply = await api.post("/api/agents/Remote/claim", json={"lease": 600, "limit": 10, "wait": 0})
    return {each["task_id"] for each in reply.raise_for_status().json()["deliveries"]}


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_pauses_and_cancels_hold_and_ended_tasks_have_their_budget_anew(deployment):
    sql, done = deployment.sql, [name for name in _TASKS if name.startswith("done")]
    await deployment.install(deployment.old)
    async with deployment.old.serving() as api:
        (await api.put("/api/agents/Remote", json={"subscriptions": [{"type": "Text"}]})).raise_for_status()
        for name in _TASKS:
            (await api.post("/api/tasks", json={"type": "Text", "payload": {}, "task_id": name})).raise_for_status()
    await deployment.until_disconnected("bus_worker")
    await sql.execute(_LEAVE)
    await deployment.new.postbus("migrate", role="bus_owner")

    await sql.rows(_SPEND, done)
    async with deployment.new.serving() as api, Bus(deployment.url("bus_worker")) as bus:
        assert await claimed(api) == set(done)
        await sql.until_count("_tasks WHERE ending IS NOT NULL", 0)
        assert await sql.rows("SELECT task_id, reason FROM postbus.withdrawn") == [("half withdrawn", "cancelled")]
        await bus.task("by hand").resume()
        assert await claimed(api) == {"by hand"}
        assert await bus.task("over budget").status() == "paused"
