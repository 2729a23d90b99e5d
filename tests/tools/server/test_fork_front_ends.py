"""Forks over HTTP, from the command line and in the dashboard."""

import pytest

from tests.apps.repair_shop import Essay, bench
from tests.support.browser import page_fixture  # noqa: F401
from tests.support.cli import bus_fixture, cli_fixture, finished  # noqa: F401
from tests.support.serving import api_fixture, ok  # noqa: F401

FROM_DRAFT = ["outline", "draft", "polish", "draft", "polish"]


async def test_a_fork_over_http_is_made_once(api, bus):
    await finished(bus, await bus.start(Essay(), task_id="t"))
    request = {"json": {"from_step": "draft"}, "headers": {"Idempotency-Key": "f"}}

    first, again = [await api.post("/api/tasks/t/fork", **request) for _ in range(2)]
    await finished(bus, bus.task("f"))

    assert (ok(first, 201)["reused_steps"], ok(again)["duplicate"]) == (["outline"], True)
    assert bench.calls() == FROM_DRAFT
    assert "another fork" in (await api.post("/api/tasks/t/fork", json={"task_id": "f"})).json()["detail"]
    assert (await api.post("/api/tasks/t/fork", json={"payload": 3})).status_code == 422
    assert (await api.post("/api/tasks/none/fork")).status_code == 404


async def test_the_command_prints_the_id_and_show_tells_where_the_fork_came_from(bus, cli):
    await finished(bus, await bus.start(Essay(), task_id="t"))

    fork_id = (await cli.ok("fork", "t", "--from-step", "draft")).strip()
    await finished(bus, bus.task(fork_id))

    assert bench.calls() == FROM_DRAFT
    assert "from step: draft; from task: t" in await cli.ok("show", fork_id)
    assert "JSON" in await cli.fails("fork", "t", "--payload", "{")


@pytest.mark.slow
async def test_the_button_forks_from_the_chosen_step_and_opens_the_fork(page, bus, sql):
    await finished(bus, await bus.start(Essay(), task_id="t"))
    await page.goto("/task?id=t")
    await page.get_by_role("button", name="Fork…").click()
    await page.get_by_role("dialog").get_by_role("combobox").select_option("draft")
    await page.get_by_role("button", name="Fork the task").click()
    await page.wait_for_url(lambda url: not url.endswith("id=t"))

    await finished(bus, bus.task(page.url.partition("id=")[2]))
    assert bench.calls() == FROM_DRAFT
