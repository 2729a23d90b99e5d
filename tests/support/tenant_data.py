"""Work that uses every feature, with its owner's marker in every text, and a dump to look for markers in."""

from contextlib import suppress

from pydantic import BaseModel

from postbus import Agent, Context, Message, Rate, Reject, Retry, handler
from postbus._operations import tokens
from postbus.agents.assistant import Assistant
from postbus.agents.chat import ChatMessage
from postbus.agents.hub import Hub
from postbus.recovery.replay.deliveries import replay
from postbus.recovery.replay.discard import discard
from postbus.recovery.replay.settle import settle
from tests.support import running
from tests.support.models import call, model, results


class Order(Message):
    mark: str


class Said(Message):
    mark: str


class Pay(Message):
    mark: str


class Hold(Message):
    mark: str


class Stray(Message):
    mark: str


class Notes(BaseModel):
    last: str = ""


class Clerk(Agent[Notes], tenant_rate=Rate(1000, per=3600)):
    @handler
    async def on_said(self, message: Said, ctx: Context) -> str:
        self.state.last = await ctx.step("note", str, message.mark)
        ctx.spend(tokens=3, cost=0.5)
        return message.mark


class Manager(Agent):
    @handler
    async def on_order(self, message: Order, ctx: Context) -> None:
        mark = message.mark
        await ctx.step("book", str, mark, undo=Stray(mark=mark))
        ctx.stream(mark)
        ctx.progress(mark)
        await ctx.ask(Said(mark=mark), to=Clerk)
        for _ in range(110):  # a pile, for the guard against loops to sample
            ctx.publish(Hold(mark=mark), delay=86400)
        await ctx.result(ctx.start(Hold(mark=mark), task_id=f"{mark}-child"))

    @handler
    async def on_hold(self, message: Hold, ctx: Context) -> None:
        await ctx.wait_for(message.mark)

    @handler(retry=Retry(attempts=1))
    async def on_pay(self, message: Pay, ctx: Context) -> None:
        async def pay():
            raise TimeoutError(message.mark)

        if "refused" in ctx.message_id:
            raise Reject(message.mark)
        await ctx.step("pay", pay, once=True)


def _remember(messages, info):
    said = messages[0].parts[-1].content
    return said if results(messages) else call("remember", text=said)


class Helper(Assistant):
    model, memory = model(_remember), True


AGENTS = [Clerk, Manager, Helper]


class _Crash(BaseException):
    pass


async def seed(bus, sql, marks):
    """`marks` has each tenant's marker, with None for no tenant. No worker runs afterwards."""
    db = (await bus._ready()).db
    async with running(bus):
        for tenant, mark in marks.items():
            await _work(bus, sql, tenant, mark)
        await sql.execute("DELETE FROM postbus._loop_cursor")  # it may have passed messages before their commit
        await sql.until_count("_loop_samples WHERE root_id LIKE '%-task'", len(marks))
    await bus.run_until_idle()
    # One call for the messages of all, as an operator would make it.
    await replay(db, failed=True, error="Reject")
    await bus.run_until_idle()
    await discard(db, failed=True, error="Reject")
    for tenant, mark in marks.items():
        await settle(db, f"{mark}-pay", "pay", result=None)
        await settle(db, f"{mark}-paid", "pay", result=f'"{mark}"', unchecked=True)
        await tokens.create(db, f"{mark}-token", "write", tenant)
        await tokens.create(db, f"{mark}-old", "read", tenant)
        await tokens.revoke(db, f"{mark}-old")
        await bus.task(f"{mark}-task").pause()
        await bus.task(f"{mark}-task").signal(mark, mark)
        await (await bus.start(Hold(mark=mark), task_id=f"{mark}-cancelled", tenant=tenant)).cancel()


async def _work(bus, sql, tenant, mark):
    address = {"key": f"{mark}-key", "tenant": tenant}
    task = await bus.start(Order(mark=mark), task_id=f"{mark}-task", **address)
    await sql.until_count(f"_awaited WHERE task_id = '{mark}-child'", 1)
    await sql.until_count(f"_chunks WHERE task_id = '{task.id}'", 1)
    await sql.until_count(f"_progress WHERE task_id = '{task.id}'", 1)
    await anext(task.events())
    await bus.ask(Said(mark=mark), to=Clerk, id=f"{mark}-said", **address)
    await bus.publish(Stray(mark=mark), id=f"{mark}-stray", **address)
    for id in ("pay", "paid", "refused"):
        await bus.publish(Pay(mark=mark), id=f"{mark}-{id}", **address)
    await sql.until_count(f"dead_letters WHERE message_id ^@ '{mark}'", 3)
    await bus.start(Stray(mark=mark), task_id=f"{mark}-talk", **address)
    with suppress(_Crash):
        async with Hub(bus, f"{mark}-hub", [Helper], task_id=f"{mark}-talk", **address) as hub:
            await hub.ask(Helper, ChatMessage(text=mark))
            raise _Crash


async def dump(sql):
    """The rows of every table in the schema, as text."""
    tables = await sql.column(
        "SELECT relname FROM pg_class WHERE relnamespace = 'postbus'::regnamespace AND relkind IN ('r', 'p', 'm')"
    )
    return {table: sorted(await sql.column(f"SELECT t::text FROM postbus.{table} t")) for table in tables}


async def tables_with(sql, mark):
    """Leaves out the record of an erase, which names the tenant."""
    rows = await dump(sql)
    rows["_task_log"] = [row for row in rows["_task_log"] if ",erased," not in row]
    return {table for table in rows if any(mark in row for row in rows[table])}
