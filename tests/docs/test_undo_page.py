"""The programs of docs/undo.md, read from the page, do what it says."""

import re
import runpy

from postbus import Bus
from tests.support import ROOT


async def test_a_cancel_gives_the_machine_back_refunds_and_tells(dsn, sql, tmp_path, capsys):
    program = tmp_path / "undo_page.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/undo.md").read_text(), re.DOTALL)))
    page = runpy.run_path(program)
    async with Bus(dsn, agents=[page["Lab"], page["Shop"], page["Desk"]], version="1") as bus:
        for name, message in {"lab": page["Experiment"](machine="m1"), "shop": page["Order"](customer="Ada")}.items():
            task = await bus.start(message, task_id=name)
            await bus.run_until_idle()
            await task.cancel()
            await bus.run_until_idle()
    key = await sql.value("SELECT idempotency_key FROM postbus.steps WHERE name = 'charge'")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == ["Rented m1", "Gave back m1", "Job lab was stopped"]
    assert sorted(lines[3:]) == ["Job shop was stopped", f"Refunded the charge with the key {key}, if there is one"]
