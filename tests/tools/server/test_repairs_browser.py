"""Repairs in headless Chromium do what the operator saw and chose."""

import json

import pytest
from playwright.async_api import expect

from postbus import Bus, Reject
from tests.apps.till import Bill, Lookup, Order, till_fixture  # noqa: F401
from tests.support.browser import page_fixture  # noqa: F401
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture  # noqa: F401

pytestmark = pytest.mark.slow


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def opened(page, opener):
    await button(page, opener).first.click()
    return page.get_by_role("dialog")


async def go(dialog, verb):
    await button(dialog, verb).click()
    await expect(dialog).to_have_count(0)


async def dead(sql):
    return await sql.column("SELECT task_id FROM postbus.dead_letters ORDER BY 1")


async def test_a_corrected_quantity_gives_the_corrected_total(page, till):
    remark = "long " * 8000
    task = await till.failed(Order(quantity=-3, remark=remark))
    await page.goto("/task?id=t")
    await button(page, "Show the failure").click()
    dialog = await opened(page, "Correct the payload…")
    editor = dialog.get_by_label("The corrected payload")
    text = await editor.input_value()
    assert json.loads(text) == {"quantity": -3, "remark": remark}

    await editor.fill(text.replace("-3", "3"))
    for _ in range(3):
        await page.keyboard.press("Escape")
    await expect(dialog).to_contain_text("These steps would happen again: total.")
    await go(dialog, "Replay")

    assert await till.result(task) == 30


async def test_a_charge_is_settled_in_its_type_and_corrected_without_charging_again(page, till, sql):
    task = await till.failed(Bill(), "charge")
    await page.goto("/dead-letters")
    dialog = await opened(page, "“charge” took effect…")
    await expect(dialog.get_by_label("Number")).to_have_value("")
    await button(dialog, "Give it as JSON").click()
    await expect(dialog.get_by_label("as JSON")).to_have_value("")
    await dialog.get_by_label("as JSON").fill("null")
    await button(dialog, "Store the result").click()
    await expect(dialog.get_by_role("alert")).to_contain_text('returns Receipt {"number": string}')
    assert await sql.column("SELECT status FROM postbus.steps") == ["outcome unknown"]
    await go(dialog, "Close")

    dialog = await opened(page, "“charge” took effect…")
    await dialog.get_by_label("Number").fill("7")
    await go(dialog, "Store the result")
    assert await till.result(task) == "failed"

    await page.goto("/task?id=t")
    await expect(page.get_by_label("Verdict")).to_contain_text("begins with R-")
    await expect(page.get_by_label("Verdict")).not_to_contain_text("--from-step")
    dialog = await opened(page, "Correct the result of “charge”…")
    await dialog.get_by_label("Number").fill("R-7")
    await go(dialog, "Store the result")
    assert (await till.result(task), till.charges) == ("paid with R-7", [5])


async def test_a_group_shows_each_error_and_discards_only_those(page, till, sql):
    for name in ("price", "name", "total"):
        await till.failed(Lookup(field=name), name, task_id=name)
    await page.goto("/dead-letters")
    errors = page.get_by_label("The errors in this group").get_by_role("listitem")
    await expect(errors).to_contain_text(["KeyError: 'total'", "KeyError: 'name'", "KeyError: 'price'"])

    await button(errors.filter(has_text="'name'"), "Discard only these…").click()
    await go(page.get_by_role("dialog"), "Discard")
    assert await dead(sql) == ["price", "total"]

    await expect(errors).to_have_count(2)
    dialog = await opened(page, "Discard…")
    await expect(dialog.locator(".error")).to_have_text(["1 \u00d7 KeyError: 'price'", "1 \u00d7 KeyError: 'total'"])
    await till.failed(Lookup(field="unseen"), "unseen", task_id="unseen")
    await go(dialog, "Discard")
    assert await dead(sql) == ["unseen"]


async def test_discard_one_discards_one_though_another_has_failed(page, till, sql):
    await till.failed(Lookup(field="a"), "a")
    await page.goto("/task?id=t")
    dialog = await opened(page, "Discard dead letters…")
    await expect(dialog).to_contain_text("1 delivery would be given up")
    till.broken["b"] = "b"
    await till.bus.publish(Lookup(field="b"), task_id="t")
    await till.bus.run_until_idle()

    await go(dialog, "Discard")

    assert await sql.column("SELECT error FROM postbus.dead_letters") == ["KeyError: 'b'"]
    assert await sql.count("withdrawn") == 1


async def test_the_newer_state_stays_unless_the_box_is_ticked(page, till, sql):
    await till.overtaken()
    await page.goto("/dead-letters")
    dialog = await opened(page, "Replay…")
    await expect(dialog).to_contain_text("newer messages have gone ahead")
    await button(dialog, "Replay").click()
    await expect(dialog.get_by_role("alert")).to_have_text("Nothing would run again.")
    assert (await till.address(), await dead(sql)) == ("New Street", ["t"])

    await dialog.get_by_label("Replay out of order").check()
    await go(dialog, "Replay")
    assert await till.address() == "Old Street"


async def test_a_finished_charge_is_repeated_only_if_its_box_is_ticked(page, till):
    task = await till.failed(Bill(), "filing")
    await page.goto("/task?id=t")
    await button(page, "Show the failure").click()
    await page.locator(".inspector").get_by_role("button", name="charge").click()
    dialog = await opened(page, "Replay from this step…")
    await expect(dialog).to_contain_text("Nothing would run again")

    await dialog.get_by_label("Run charge a second time").check()
    await go(dialog, "Replay")
    assert (await till.result(task), till.charges) == ("paid with R-2", [5, 5])


async def test_groups_of_timed_out_tasks_are_replayed_and_discarded(page, till, cli, sql):
    task = await till.failed(Lookup(field="a"), "a", deadline=60)
    await till.failed(Order(quantity=-1), task_id="order", deadline=60)
    await sql.skip(120)
    await cli.ok("sweep")
    await page.goto("/dead-letters")

    await button(page.locator("article", has_text="KeyError"), "Replay…").click()
    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text("timed out, so it needs a new deadline")
    await dialog.get_by_role("combobox").select_option(label="In a day")
    await go(dialog, "Replay")
    assert await till.result(task) == "a"

    await expect(page.locator("article")).to_have_count(1)
    await go(await opened(page, "Discard…"), "Discard")
    assert await dead(sql) == []


@pytest.mark.parametrize("step", ["ship", "charge"])
async def test_a_clean_up_is_passed_over_only_if_its_box_is_ticked(page, dsn, sql, step):
    did, is_down = [], True

    def do(what, key=None):
        if what == "ship" and is_down:
            raise Reject("The carrier is down.")
        did.append(what)

    async def work(ctx):
        await ctx.step("charge", do, "charge", ctx.idempotency_key("charge") if step == "charge" else None)
        try:
            await ctx.step("ship", do, "ship")
        except Reject:
            await ctx.step("tell", do, "tell")
            raise
        ctx.complete()

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go(), task_id="t")
        await bus.run_until_idle()
        is_down = False
        await page.goto("/task?id=t")
        await button(page, "Show the failure").click()
        await page.locator(".inspector").get_by_role("button", name=step).first.click()
        dialog = await opened(page, "Replay from this step…")
        await expect(dialog).to_contain_text("has cleaned up with 'tell', which may have taken back 'charge'")
        await button(dialog, "Replay").click()
        await expect(dialog.get_by_role("alert")).to_have_text("Nothing would run again.")
        assert await dead(sql) == ["t"]
        if step == "charge":  # which would get its old key
            await expect(dialog.get_by_role("checkbox")).to_have_count(0)
            return
        await dialog.get_by_label("The clean-up tell took back none of the steps before it").check()
        await expect(dialog).to_contain_text("These steps would happen again: ship, tell.")
        await go(dialog, "Replay")
        await bus.run_until_idle()
    assert (did, await dead(sql)) == (["charge", "tell", "ship"], [])
