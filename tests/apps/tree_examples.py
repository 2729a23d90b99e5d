"""The agents of examples/order.py and research.py, with calls that are noted, take no time, and may end their task.

A call ends a task if the file `ending` has "cancel TASK CALL" or "deadline TASK CALL". It then waits to be stopped.
"""

import asyncio
import os
import sys
from pathlib import Path

from postbus import Bus
from postbus._engine import cancelling
from tests.support import ROOT, connected
from tests.support.kills import note

sys.path.append(str(ROOT / "examples"))
import order
import research

ENDINGS = {
    "cancel": "SELECT postbus._cancel($1)",
    "deadline": "UPDATE postbus._tasks SET deadline = postbus._clock() WHERE task_id = $1",
}


async def call(what):
    note(what)
    file = Path(os.environ["TEST_FOLDER"]) / "ending"
    how, task_id, at = file.read_text().split(" ", 2) if file.exists() else (None, None, None)
    if at and what.startswith(at):
        async with connected(os.environ["POSTBUS_DSN"]) as sql:
            await sql.execute(ENDINGS[how], task_id)
        await asyncio.Future()


async def shop(action, key):
    await call(f"{action} {key}")
    return action != "ship the moon"


async def model(ctx, prompt):
    await call(prompt)
    if prompt.endswith("7"):
        await ctx.wait_for("never")
    ctx.spend(tokens=100)
    return f"<{prompt}>"


cancelling.LEEWAY = 0.2  # the call that ends a task never returns
order.shop, research.model = shop, model
bus = Bus(agents=[order.Orders, research.Lead, research.Digger])
