"""Steps that do the same work have one label, whatever their names hold."""

from functools import partial

import pytest

from postbus import Bus
from tests.support.jobs import Go, job


async def download(url: str) -> None:
    pass


async def test_a_step_goes_by_its_function_or_else_by_its_names_first_word(dsn, sql):
    async def work(ctx):
        async def parse() -> None:
            pass

        for n, url in enumerate(("https://example.com/7", "Oslo")):
            await ctx.step(f"fetch-{url}", download, url)
            await ctx.step(url, partial(download, url))
            await ctx.step(f"parse {url}", parse)
            await ctx.step(f"check-{url}", lambda: None)
            await ctx.step(f"send_mail_{n}", lambda: None)
            await ctx.sleep(0)
            await ctx.cancel(ctx.start(Go(), to="Nobody"))

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    counts = dict(await sql.rows("SELECT label, count(*) FROM postbus.steps WHERE kind <> 'flush' GROUP BY label"))
    assert counts == {"download": 4, "parse": 2, "check": 2, "send_mail": 2, "sleep": 2, "cancel": 2}


@pytest.mark.parametrize(
    ("name", "subject", "label"),
    [
        ("writer#2/3/model", "writer#2 model", "writer model"),
        ("writer@part 2/1/model", "writer@part 2 model", "writer model"),
        ("writer/1/ask:call_7/critic#2/1/model", "writer/1/ask:call_7/critic#2 model", "critic model"),
        ("handler/tool:search#4", "tool:search", "tool:search"),
        ("order:1f0c9a2e-77b1", "ship", "ship"),
        ("postbus.history", "Participant.f.<locals>.history_ends", "postbus.history"),
        ("model#2", None, "model"),
        ("17", None, "step"),
    ],
)
async def test_the_names_of_adapters_and_of_the_last_release(sql, name, subject, label):
    assert await sql.value("SELECT postbus._step_label($1, $2)", name, subject) == label
