"""The dashboard under a prefix, behind the host's cookie."""

import pytest
from fastapi.responses import HTMLResponse, RedirectResponse
from playwright.async_api import expect

from postbus import Agent, Bus, Context, Message, handler
from postbus.server import Access
from tests.support.browser import launched, tab
from tests.support.hosting import host_of, hosted
from tests.support.serving import ok

pytestmark = pytest.mark.slow

PREFIX = "/admin/jobs"


class Ledger(Message):
    pass


class Writer(Agent):
    @handler
    async def on_ledger(self, message: Ledger, ctx: Context) -> None:
        """No worker runs it, so its task stays open."""


async def test_the_dashboard_works_under_a_prefix_behind_the_hosts_sign_in(dsn, sql):
    sessions, answers = {"s1": "ada"}, []

    async def authorize(request):
        name = sessions.get(request.cookies.get("session"))
        return Access(actor=name, tenant="acme", write=True) if name else RedirectResponse("/login", 303)

    host = host_of(Bus(dsn, agents=[Writer]), authorize, PREFIX)
    host.get("/login")(lambda: HTMLResponse("<link rel=icon href=data:,><h1>Our own sign-in</h1>"))

    async with hosted(host) as http, launched() as browser, tab(browser, http.base_url, token=None) as page:
        job = {"type": "Ledger", "payload": {}, "task_id": "q3/100%"}
        ok(await http.post(f"{PREFIX}/api/tasks", json=job, headers={"Cookie": "session=s1"}), 201)
        await page.goto(PREFIX)
        await expect(page.locator("h1")).to_have_text("Our own sign-in")

        await page.context.add_cookies([{"name": "session", "value": "s1", "url": str(http.base_url)}])
        await page.goto(PREFIX)
        page.on("response", lambda response: answers.append((response.url, response.status)))
        await page.reload()
        await expect(page.locator("#bar .tools")).to_contain_text("ada")
        await expect(page.get_by_role("button", name="Sign out")).to_have_count(0)
        await page.locator("#bar").get_by_role("link", name="Tasks").click()
        async with page.expect_response(lambda response: "/events" in response.url):
            await page.get_by_role("link", name="q3/100%").click()
        await page.get_by_role("button", name="Pause").click()
        await page.get_by_role("dialog").get_by_role("button", name="Pause").click()
        await sql.until_count("audit WHERE actor = 'ada' AND task_id = 'q3/100%'", 1)
        await expect(page.get_by_role("button", name="Resume")).to_be_visible()
        assert [each for each in answers if f"{PREFIX}/" not in each[0] or each[1] not in (200, 304)] == []

        sessions.clear()
        await page.locator("#trouble").get_by_role("button", name="Sign in").click()
        await expect(page.locator("h1")).to_have_text("Our own sign-in")
