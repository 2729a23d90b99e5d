"""The dashboard in headless Chromium, for a tenant and for an operator who filters by one."""

from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.async_api import expect

from tests.apps.lodgers import house_fixture  # noqa: F401
from tests.support.browser import launched, page_fixture, tab  # noqa: F401
from tests.support.serving import api_fixture  # noqa: F401
from tests.support.tokens import tokens_fixture  # noqa: F401

pytestmark = pytest.mark.slow

A = "Ann's <b>&shop #1"
LISTS = ("Overview", "Tasks", "Dead letters", "Approvals", "History", "Map")


def complaints_of(page):
    complaints = []
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("response", lambda response: response.status >= 400 and complaints.append(response.url))
    return complaints


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def visit(page, name):
    await page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()


async def shows_ann_alone(page, but=""):
    await expect(page.locator("main")).to_contain_text("annmark")
    assert "bobmark" not in (await page.content()).replace(but, "")
    await expect(page.locator("#trouble")).to_be_empty()


async def confirm(page, opener, verb, shown):
    await button(page, opener).first.click()
    dialog = page.get_by_role("dialog")
    await expect(dialog).to_contain_text(shown)
    assert "bobmark" not in await dialog.inner_text()
    await button(dialog, verb).click()
    await expect(dialog).to_have_count(0)


async def replays_and_cancels_ann_alone(page, sql):
    await visit(page, "Dead letters")
    await confirm(page, "Replay all…", "Replay", "annmark-loose")
    spoiled = await sql.column("SELECT tenant FROM postbus.dead_letters WHERE type = 'Spoiled'")
    assert spoiled == ["bobmark"] * 2

    await visit(page, "Tasks")
    await button(page, "paused").click()
    await confirm(page, "Cancel paused tasks…", "Cancel these tasks", "annmark-paused")
    assert await sql.column("SELECT task_id FROM postbus.tasks WHERE status = 'paused'") == ["bobmark-paused"]


async def test_a_tenant_signs_in_and_uses_every_page(api, house, sql, tokens):
    await house.lodge(A, "annmark")
    await house.lodge("bobmark", "bobmark")
    token = await tokens.create("ann", "--tenant", A)
    async with launched() as browser, tab(browser, api.base_url, token=token) as page:
        complaints = complaints_of(page)
        await page.goto("/")
        await expect(page.locator("#bar")).to_contain_text(A)
        await expect(page.locator(".chart h2")).to_have_text(["Tasks started"])
        await expect(page.get_by_role("link", name="workers")).to_have_count(0)
        await expect(page.get_by_role("textbox", name="Tenant")).to_have_count(0)
        for name in LISTS:
            await visit(page, name)
            await shows_ann_alone(page)

        await page.goto("/task?id=annmark-done")
        await button(page, "State").click()
        await expect(page.locator("article pre")).to_contain_text("annmark")
        for name in ("Transcript", "Cost", "What people did", "Timeline"):
            await button(page, name).click()
            await expect(page.locator(".loading")).to_have_count(0)
            await shows_ann_alone(page)

        await page.goto("/task?id=annmark-asks")
        await confirm(page, "Approve…", "Approve", "Delete these files?")
        assert await sql.column("SELECT task_id FROM postbus.waits WHERE agent = 'Janitor'") == ["bobmark-asks"]
        await replays_and_cancels_ann_alone(page, sql)
        assert complaints == []

        await page.goto("/task?id=bobmark-done")
        await expect(page.locator("h1")).to_have_text("No such task")


async def test_an_operators_filter_holds_across_pages_and_actions(page, house, sql):
    complaints = complaints_of(page)
    field = page.get_by_role("textbox", name="Tenant")
    await page.goto("/tasks")
    await expect(page.get_by_role("link", name="Workers")).to_be_visible()
    await expect(field).to_have_count(0)

    await house.lodge(A, "annmark")
    await house.lodge("bobmark", "bobmark")
    for path in ("/", "/tasks", "/dead-letters", "/approvals", "/task?id=annmark-done"):
        await page.goto(path)
        await page.get_by_role("link", name=A, exact=True).first.click()
        await expect(field).to_have_value(A)
        await shows_ann_alone(page)

    for name in LISTS:
        await visit(page, name)
        await shows_ann_alone(page, but="'bobmark.notes'")  # an operator is told which topics would take a message
        for link in await page.locator("a[href]:not(.skip, [download], .tenant-filter a)").evaluate_all(
            "links => links.map((link) => link.href)"
        ):
            assert parse_qs(urlsplit(link).query)["tenant"] == [A], link
    await replays_and_cancels_ann_alone(page, sql)

    await field.fill("bobmark")
    await field.press("Enter")
    await expect(page.locator("tbody tr")).to_contain_text(["bobmark-paused"])
    await page.get_by_role("link", name="bobmark-paused").click()
    await page.go_back()
    await page.get_by_role("link", name="Show all tenants").click()
    await expect(field).to_have_value("")
    assert urlsplit(page.url).query == "status=paused"

    await page.goto("/task?id=annmark-done&tab=states")
    await expect(page.locator("article pre")).to_contain_text("annmark")
    assert complaints == []
