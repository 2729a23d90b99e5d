"""In headless Chromium: the pages lead up and down a tree, and show its progress, joins and undo messages."""

import re

import pytest
from playwright.async_api import expect

from postbus import Budget, Bus, Reject
from tests.support import running
from tests.support.browser import page_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture  # noqa: F401
from tests.support.trees import Undo, child, forever, start_parts, witness

pytestmark = pytest.mark.slow


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_parent_and_its_children_lead_to_each_other(page, dsn, sql):
    async def lead(ctx):
        await ctx.step("plan", lambda: ctx.spend(tokens=7), undo=Undo(what="plan"))
        await ctx.join(start_parts(ctx, 60))

    async def part(ctx, n):
        ctx.spend(tokens=10)
        if n == 58:
            raise Reject("broken")
        return await ctx.sleep(3600) if n == 59 else n

    async with running(Bus(dsn, agents=[job(lead), child(part)])) as bus:
        await bus.start(Go(), task_id="top")
        await sql.until_count("tasks WHERE status IN ('completed', 'failed')", 59)
        await sql.until_count("pending WHERE status = 'waiting' AND worker IS NULL", 2)
        await sql.execute("""INSERT INTO postbus._progress VALUES ('c59', now(), '"<img src=x> half"')""")

        await page.goto("/tasks")
        await expect(page.locator("tbody tr").filter(has_text="c59")).to_contain_text("<img src=x> half")
        await button(page, "roots only").click()
        await expect(page.locator("tbody tr")).to_have_text([re.compile("^top")])
        await page.get_by_role("link", name="top").click()
        await expect(page.locator(".facts")).to_contain_text("(its own: 7)")
        await page.locator("button.delivery").filter(has_text="waits for 1 task").click()
        await page.get_by_role("button", name="for 60 tasks: 1 waiting").click()
        await expect(page.locator(".awaited").get_by_role("link")).to_have_text(["c59"])
        await expect(page.get_by_role("table", name="Undo messages")).to_contain_text("stored")

        await page.get_by_role("link", name="1 failed, 1 waiting, 58 completed").click()
        rows = page.get_by_role("table", name="Children").locator("tbody tr")
        await expect(rows).to_have_count(50)
        await expect(rows.first).to_contain_text("broken")
        await button(page, "Next").click()
        await expect(rows).to_have_count(10)
        await button(page, "waiting 1").click()
        await expect(rows).to_have_count(1)
        await rows.get_by_role("link", name="c59").click()
        await expect(page.locator(".facts")).to_contain_text('Progress"<img src=x> half"')
        await expect(page.locator("#page img")).to_have_count(0)
        await page.locator(".facts").get_by_role("link", name="top").click()
        await page.get_by_role("region", name="Verdict").get_by_role("link", name="c58").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("c58 failed")


async def test_what_a_completed_task_has_outstanding_is_funded_paused_and_cancelled(page, dsn, sql):
    async def lead(ctx):
        ctx.spend(tokens=100)
        start_parts(ctx, 2)
        ctx.complete()

    async with running(Bus(dsn, agents=[job(lead), child(forever)])) as bus:
        await bus.start(Go(), task_id="top", budget=Budget(tokens=50))
        await sql.until_count("tasks WHERE status = 'paused'", 2)
        await page.goto("/")
        stuck = page.get_by_role("table", name="Stuck tasks").locator("tbody tr")
        await expect(stuck).to_have_text([re.compile("^top.*Its outstanding work is paused. Its budget is spent.")])
        await stuck.get_by_role("link").click()
        await button(page, "Raise the budget…").click()
        await page.get_by_label("Tokens").fill("500")
        await button(page, "Set the budget").click()
        await sql.until_count("tasks WHERE status = 'waiting'", 2)
        for verb, status in (("Pause", "paused"), ("Resume", "waiting"), ("Cancel", "cancelled")):
            await button(page, f"{verb}…").click()
            await expect(page.get_by_role("dialog")).to_contain_text("The task stays completed.")
            await button(page, f"{verb} the work").click()
            await sql.until_count(f"tasks WHERE status = '{status}'", 2)
        await expect(button(page, "Cancel…")).to_have_count(0)


async def test_a_dead_undo_needs_attention_and_its_replay_leaves_the_task_ended(page, dsn, sql):
    seen, closed = [], [True]

    async def order(ctx):
        for what in ("reserve", "charge"):
            await ctx.step(what, lambda: None, undo=Undo(what=what))
        await forever(ctx)

    async def on_undo(ctx, what):
        if closed:
            raise Reject("The bank is closed.")

    async with running(Bus(dsn, agents=[job(order), witness(seen, on_undo)])) as bus:
        task = await bus.start(Go(), task_id="order", deadline=600)
        await sql.until_status(task, "waiting")
        await sql.skip(600)
        await sql.until_count("undos WHERE status = 'dead'", 1)
        await page.goto("/")
        await page.get_by_role("row").filter(has_text="An undo failed for good.").get_by_role("link").click()
        await expect(page.locator("button.delivery").filter(has_text="undoes charge")).to_contain_text("dead")
        closed.clear()
        await button(page, "Replay…").click()
        await expect(page.locator(".foreseen")).to_contain_text("Witness")
        await button(page, "Replay").click()
        await sql.until_count("undos WHERE status = 'done'", 2)
        await expect(button(page, "Replay…")).to_have_count(0)
        assert await task.status() == "timed_out"
