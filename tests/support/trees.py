"""Agents for tests of job trees, each of which runs a function that the test gives."""

from postbus import Agent, Context, Message, TaskCancelled, TaskTimedOut, handler
from tests.support.jobs import QUICK_RETRY


class Part(Message):
    n: int = 0


class Undo(Message):
    what: str


def child(function, **keywords):
    """An agent named Child, whose handler of Part returns `await function(ctx, n)`."""

    class Child(Agent, **keywords):
        @handler(retry=QUICK_RETRY)
        async def on_part(self, message: Part, ctx: Context):
            return await function(ctx, message.n)

    return Child


def witness(seen, on_undo=None):
    """An agent that appends each undo's `what` to `seen`, and each event as (type, task id)."""

    class Witness(Agent):
        @handler(retry=QUICK_RETRY)
        async def on_undo(self, message: Undo, ctx: Context) -> None:
            if on_undo:
                await on_undo(ctx, message.what)
            seen.append(message.what)

        @handler
        async def on_event(self, message: TaskCancelled | TaskTimedOut, ctx: Context) -> None:
            seen.append((type(message).__name__, message.task_id))

    return Witness


def start_parts(ctx, count, **options):
    """Starts the children c0, c1 and so on."""
    return [ctx.start(Part(n=n), to="Child", task_id=f"c{n}", **options) for n in range(count)]


async def forever(ctx, n=0):
    await ctx.wait_for("never")


async def statuses(sql):
    return dict(await sql.rows("SELECT task_id, status FROM postbus.tasks"))
