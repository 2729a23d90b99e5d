"""What people see of a handler's stored entries, and the repair of one that strayed, over HTTP."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from postbus import Retry
from tests.support.browser import launched, page_fixture  # noqa: F401
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.serving import api_fixture, ok  # noqa: F401
from tests.support.shop import Shop


async def strayed(dsn):
    """Returns the shop, and the code that stopped."""
    shop, arguments = Shop(dsn), iter([1, 2, 3])

    async def code(ctx):
        result = await ctx.step("a", shop.do, next(arguments))
        await ctx.wait_for("go")
        ctx.complete(result)

    await shop.start(code)
    assert await shop.work(code, signal="go") == "failed"
    return shop, code


async def test_a_stray_needs_attention_until_it_is_replayed_with_its_steps(dsn, api):
    shop, code = await strayed(dsn)
    assert ok(await api.get("/dashboard/overview"))["diverged"] == 1
    assert ok(await api.get("/api/tasks/t/explain"))["findings"][0]["kind"] == "diverged"

    ok(await api.post("/api/tasks/t/replay", json={"keep_steps": True}))
    assert await shop.work(code) == "did 1"
    assert ok(await api.get("/dashboard/overview"))["diverged"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/task?id=t", "/dead-letters"])
async def test_the_dashboard_goes_on_with_the_stored_steps(dsn, page, path):
    shop, code = await strayed(dsn)
    await page.goto("/")
    await expect(page.locator(".attention")).to_contain_text("1 handler strayed from stored steps")
    await page.goto(path)
    await page.get_by_role("button", name="Go on with the stored steps…").first.click()
    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text("1 stored step would be reused")
    await dialog.get_by_role("button", name="Replay", exact=True).click()
    await expect(dialog).to_have_count(0)
    assert await shop.work(code) == "did 1"


async def busy_job(dsn):
    shop = Shop(dsn)
    shop.broken.add("down")

    async def code(ctx):
        async def outer() -> str:
            return await ctx.step("inner", shop.do, "inner")

        ctx.now()
        loser = asyncio.create_task(ctx.wait_for("never"))
        await ctx.step("outer", outer)
        loser.cancel()
        await asyncio.wait([loser])
        await asyncio.gather(ctx.step("caught", shop.do, "down"), return_exceptions=True)
        await ctx.step("flaky", shop.do, "down", retry=Retry(attempts=2, delay=1000))

    await shop.start(code)
    return shop, code


async def test_steps_show_with_their_errors_and_without_the_engines_own_entries(dsn, api, cli, sql):
    shop, code = await busy_job(dsn)

    assert await sql.rows("SELECT name, kind, status FROM postbus.steps ORDER BY name") == [
        ("caught", "step", "failed"),
        ("flaky:retry:1.1", "retry", "waiting"),
        ("inner", "step", "done"),
        ("outer", "step", "done"),
        ("signal:never#1", "signal", "abandoned"),
    ]
    shown = await cli.ok("show", "t")
    assert "* inner  done  in outer" in shown
    assert "! an attempt of flaky failed" in shown
    assert shown.count("ConnectionError: down is down") == 2
    assert "tries step 'flaky' again at" in await cli.ok("explain", "t")

    async with shop.bus(code) as bus:
        await bus.task("t").cancel()
        await bus.run_until_idle()
    frames = (await api.get("/api/tasks/t/events")).text.split("\n\n")
    steps = [json.loads(frame.partition("data: ")[2]) for frame in frames if "event: step" in frame]
    assert [(each["name"], each["status"]) for each in steps] == [
        ("inner", "done"),
        ("outer", "done"),
        ("caught", "failed"),
    ]


@pytest.mark.slow
async def test_the_timeline_lists_a_steps_retries_apart(dsn, page):
    await busy_job(dsn)
    await page.goto("/task?id=t")
    await page.locator("button.delivery").click()
    for text in ("4 steps", "step in outer", "1 retry of a step", "An attempt of flaky"):
        await expect(page.locator(".inspector")).to_contain_text(text)
