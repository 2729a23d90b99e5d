"""How trees and orders are stopped from outside, who hears of it, and what they clean up.

TaskCancelled, TaskTimedOut ─► Watcher
"""

import asyncio
from random import Random

from postbus import Agent, Context, Message, Task, TaskCancelled, TaskTimedOut, handler
from postbus._db.statements import Statements
from postbus._tools.chaos.workload.scripted import Journaling, work
from postbus._tools.chaos.workload.subject import Client, Drill

sql = Statements(__file__)


class Watcher(Journaling):
    @handler
    async def on_halt(self, message: TaskCancelled | TaskTimedOut, ctx: Context) -> None:
        self.journal.write("noticed", task_id=message.task_id)


class Renter(Journaling):
    """Its handlers rent a machine, and give it back in `finally`."""

    async def rent(self, ctx: Context, pause: float) -> str:
        return await self.step(ctx, "rent", work, pause)

    async def give_back(self, ctx: Context, machine: str, pause: float) -> None:
        async def give_back() -> str:
            receipt = await work(pause)
            self.journal.write("gave back", task_id=ctx.task_id, machine=machine)
            return receipt

        await self.step(ctx, "give back", give_back)


async def cancel_tree(client: Client, task: Task) -> None:
    """The task may have ended, and then keeps its outcome."""
    client.journal.write("cancelling", task_id=task.id)
    if await task.cancel():
        client.journal.write("cancelled tree", task_id=task.id)


async def start_and_maybe_halt(client: Client, chance: Random, name: str, message: Message, to: type[Agent]) -> None:
    """A cancel or a deadline may come at any point of the work, or after it."""
    fate, moment = chance.choice(("cancel", "deadline", None)), chance.uniform(0.05, 1)
    task = await client.start(name, message, to=to, deadline=2 * moment if fate == "deadline" else None)
    if fate == "cancel":
        await asyncio.sleep(moment)
        await cancel_tree(client, task)


async def until_ended(drill: Drill, task: Task) -> None:
    """Waits until the task has its outcome, and any clean-up and undo are over."""
    await drill.until_true(sql.has_ended, task.id)
