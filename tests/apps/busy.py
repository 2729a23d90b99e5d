"""A worker that is never idle, and a program that makes every kind of write. Both use the documented API alone.

Run as a module, it makes each write once, waits at the gate, and makes each again. It notes how the second ones end.
"""

import asyncio
import json
import os

import asyncpg
from pydantic import BaseModel
from sqlalchemy import text

from postbus import Agent, Budget, Bus, Context, Message, Retry, Schedule, handler
from tests.apps.outside import gate, is_gate_open, note, paid

_IS_LATER = is_gate_open()


class Lap(Message):
    n: int


class Job(Message):
    is_in_session: bool


class Charge(Message):
    pass


class Memo(Message):
    pass


class Laps(BaseModel):
    count: int = 0


class Runner(Agent[Laps], max_depth=None):
    """Sends itself the next lap, until a worker that was started after the gate opened ends the race."""

    @handler
    async def on_lap(self, message: Lap, ctx: Context) -> None:
        assert message.n == self.state.count
        self.state.count += await ctx.step("run", lambda: 1) if message.n % 2 else 1
        if not _IS_LATER:
            ctx.send(Lap(n=self.state.count), to=Runner)


class Holder(Agent):
    @handler
    async def on_job(self, message: Job, ctx: Context) -> None:
        await ctx.step("first", paid, ctx.task_id)
        if message.is_in_session:
            session = await ctx.session()
            await session.execute(text("INSERT INTO public.ledger VALUES (:pid)"), {"pid": os.getpid()})
            await gate(ctx.task_id)
        else:
            await ctx.step("second", gate, ctx.task_id)
        ctx.complete(os.getpid())

    @handler(retry=Retry(attempts=1))
    async def on_charge(self, message: Charge, ctx: Context) -> None:
        await ctx.step("charge", lambda: 1 / 0, once=True)


class Reader(Agent):
    @handler
    async def on_memo(self, message: Memo, ctx: Context) -> None:
        pass


AGENTS = [Runner, Holder, Reader]
bus = Bus(agents=AGENTS, schedules=[Schedule("often", "* * * * * *", Memo())], retention=3600)


async def write_in_every_way():
    connection = await asyncpg.connect(os.environ["POSTBUS_DSN"])

    async def in_transaction(write, *arguments):
        async with connection.transaction():
            await write(*arguments, session=connection)

    async with Bus(agents=AGENTS) as bus:
        task = await bus.start(Job(is_in_session=False))
        doomed = iter([await bus.start(Job(is_in_session=False)) for _ in range(2)])
        writes = {
            "publish": lambda: bus.publish(Memo()),
            "publish with options": lambda: bus.publish(Memo(), delay=1),
            "publish_many": lambda: bus.publish_many([Memo(), Memo()]),
            "publish in a session": lambda: in_transaction(bus.publish, Memo()),
            "publish, blocking": lambda: asyncio.to_thread(bus.blocking.publish, Memo()),
            "send": lambda: bus.send(Memo(), to=Reader),
            "start": lambda: bus.start(Memo()),
            "signal": lambda: task.signal("go"),
            "signal in a session": lambda: in_transaction(task.signal, "go"),
            "set_budget": lambda: task.set_budget(Budget(tokens=10)),
            "pause": task.pause,
            "resume": task.resume,
            "cancel": lambda: next(doomed).cancel(),
            "subscribe": lambda: bus.subscribe("news", to=Reader),
            "unsubscribe": lambda: bus.unsubscribe("news", to=Reader),
            "backfill": lambda: bus.backfill(Reader),
            "import_state": lambda: bus.import_state(Runner, {"spare": {"count": 1}}),
        }
        for write in writes.values():
            await write()
        await bus.subscribe("news", to=Reader)
        await gate("writer")
        for name, write in writes.items():
            try:
                await write()
            except Exception as error:
                note("writes", json.dumps([name, f"{type(error).__name__}: {error}"]))
            else:
                note("writes", json.dumps([name, "no error"]))
    await connection.close()


if __name__ == "__main__":
    asyncio.run(write_in_every_way())
