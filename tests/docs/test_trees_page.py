"""The programs of docs/job-trees.md, read from the page, do what it says."""

import re
import runpy

from postbus import Bus
from tests.support import ROOT
from tests.support.jobs import Go, job


async def test_the_study_and_the_loop_get_their_results(dsn, sql, tmp_path, capsys):
    program, text = tmp_path / "trees_page.py", (ROOT / "docs/job-trees.md").read_text()
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    page = runpy.run_path(program)

    async def loop(ctx):
        await page["as_they_come"](ctx, [ctx.start(page["Dig"](subject=subject), to="Digger") for subject in "abc"])

    async with Bus(dsn, agents=[page["Lead"], page["Digger"], job(loop)], version="1") as bus:
        await page["study"](bus)
        await bus.start(Go(), to="Job", task_id="loop")
        await bus.run_until_idle()
    assert capsys.readouterr().out == "['SKY', 'SEA']\n"
    row = await sql.rows("SELECT status, progress FROM postbus.tasks WHERE task_id = 'loop'")
    assert row == [("completed", {"pending": 0})]
