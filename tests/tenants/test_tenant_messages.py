"""Whose a message is, and that the same key under two tenants is two mailboxes."""

import asyncio
import threading

import asyncpg
import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Conflict, Context, DeliveryFailed, InvalidInput, Reject, Retry, TaskCancelled, handler
from tests.support import connected, running, until
from tests.support.jobs import Go, Note, dead_letter, job
from tests.support.trees import Part, Undo, child, forever


class Count(BaseModel):
    n: int = 0
    padding: str = ""


class Counter(Agent[Count]):
    @handler
    async def on_part(self, message: Part, ctx: Context) -> list[int]:
        self.state.n += message.n
        self.state.padding = "x" * 5000  # too large to come with the claim
        return [self.state.n, len(await ctx.history(Part))]


async def test_the_same_key_under_two_tenants_is_two_states_and_two_histories(dsn, sql):
    async with running(Bus(dsn, agents=[Counter])) as bus:
        for tenant, n in (("a", 1), ("b", 10), (None, 100)):
            await bus.publish_many([Part(n=n)] * 3, key="k", tenant=tenant)
        replies = [await bus.ask(Part(), to=Counter, key="k", tenant=tenant) for tenant in ("a", "b", None)]
    assert replies == [[3, 3], [30, 3], [300, 3]]
    assert dict(await sql.rows("SELECT tenant, state ->> 'n' FROM postbus.agent_states")) == {
        "a": "3",
        "b": "30",
        None: "300",
    }


async def test_a_held_mailbox_holds_up_no_other_tenants(dsn, sql):
    class Desk(Agent[Count]):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            if ctx.tenant == "a":
                await ctx.sleep(3600)

    async with running(Bus(dsn, agents=[Desk])) as bus:
        for tenant in ("a", "a", "b", "b", None):
            await bus.publish(Go(), key="k", tenant=tenant)
        await sql.until_count("handled", 3)
        await sql.until_count("pending WHERE tenant = 'a' AND status IN ('waiting', 'blocked')", 2)


async def test_all_that_descends_from_a_tenants_task_is_that_tenants(dsn, sql):
    seen = []

    async def work(ctx):
        ctx.publish(Note(text="n"))
        ctx.start(Part(), to="Child")
        ctx.start(Part(), to="Child", detached=True)
        await ctx.flush()
        await ctx.ask(Part(), to="Child")
        await ctx.step("charge", int, undo=Undo(what="charge"))
        await forever(ctx)

    async def part(ctx, n):
        seen.append(("Part", ctx.tenant))

    class Witness(Agent):
        @handler
        async def on_any(self, message: Note | Undo | TaskCancelled | DeliveryFailed, ctx: Context) -> None:
            seen.append((type(message).__name__, ctx.tenant))
            if isinstance(message, Note):
                raise Reject("no")

    async with running(Bus(dsn, agents=[job(work), child(part), Witness])) as bus:
        task = await bus.start(Go(), tenant="a")
        await bus.send(Part(), to="Child", task_id=task.id)
        await until(lambda: len(seen) == 6)
        await sql.until_count("steps WHERE name = 'charge'", 1)
        await task.cancel()
        await until(lambda: len(seen) == 8)
    assert set(seen) == {(name, "a") for name in ("Part", "Note", "DeliveryFailed", "TaskCancelled", "Undo")}
    for view in ("messages", "tasks", "handled", "failures", "withdrawn"):
        assert await sql.column(f"SELECT DISTINCT tenant FROM postbus.{view}") == ["a"], view


@pytest.mark.parametrize(
    ("tenant", "error"), [("", "empty"), (" ", "blank"), ("é" * 101, "202 bytes"), (7, "pass a string")]
)
async def test_a_bad_tenant_is_refused_at_the_call(tenant, error, dsn, sql):
    async with Bus(dsn) as bus:
        for call in (bus.publish, bus.start, lambda message, **rest: bus.publish_many([message], **rest)):
            with pytest.raises(InvalidInput, match=error):
                await call(Go(), tenant=tenant)
    for function in ("publish", "start") * isinstance(tenant, str):
        with pytest.raises(asyncpg.PostgresError, match=error):
            await sql.execute(f"SELECT postbus.{function}('Go', '{{}}', tenant => $1)", tenant)
    assert await sql.count("messages") == 0


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (None, "b"), ("a", None)])
async def test_an_id_of_another_tenant_is_refused_and_gives_nothing(first, second, dsn, sql):
    async with running(Bus(dsn, agents=[Counter])) as bus:
        await bus.ask(Part(n=7), to=Counter, id="m", tenant=first)
        await bus.start(Part(), task_id="t", tenant=first)
        await bus.publish(Part(), task_id="opened", tenant=first)
        calls = [
            lambda: bus.ask(Part(n=7), to=Counter, id="m", tenant=second),
            lambda: bus.ask(Part(n=8), to=Counter, id="m", tenant=second),
            lambda: bus.start(Part(), task_id="t", tenant=second),
            lambda: bus.start(Part(), task_id="opened", tenant=second),
            lambda: bus.publish(Part(), task_id="t", tenant=second or "c"),
            lambda: bus.publish_many([Part()] * 2, task_id="t", tenant=second or "c"),
        ]
        for call in calls:
            with pytest.raises(Conflict, match="another tenant"):
                await call()
        assert (await bus.start(Part(), task_id="t", tenant=first)).id == "t"
    assert await sql.count("messages WHERE type = 'Part'") == 3


async def test_a_conflict_of_tenants_leaves_the_callers_transaction_usable(dsn, sql):
    async with Bus(dsn) as bus, connected(dsn) as caller:
        await bus.start(Go(), task_id="t", tenant="a")
        async with caller.connection.transaction():
            with pytest.raises(Conflict, match="another tenant"):
                await bus.publish(Go(), task_id="t", tenant="b", session=caller.connection)
            await bus.publish(Go(), task_id="t", session=caller.connection)
    assert await sql.column("SELECT tenant FROM postbus.messages") == ["a", "a"]


@pytest.mark.parametrize("tenant", ["b", None])
async def test_a_message_that_races_with_another_tenants_start_never_joins_its_task(tenant, dsn, sql):
    async with Bus(dsn) as bus, connected(dsn) as caller:
        async with caller.connection.transaction():
            await bus.start(Go(), task_id="t", tenant="a", session=caller.connection)
            late = asyncio.create_task(bus.publish(Go(), task_id="t", tenant=tenant))
            await until(lambda: sql.value("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted"))
        await asyncio.gather(late, return_exceptions=True)
    assert await sql.column("SELECT DISTINCT tenant FROM postbus.messages") == ["a"]


async def test_sql_publishes_and_starts_for_a_tenant(dsn, sql):
    await sql.execute("SELECT postbus.start('Go', '{}'::jsonb, task_id => 't', tenant => 'a')")
    await sql.execute(
        "SELECT postbus.publish('Go', '{}', task_id => 't'), postbus.publish('Go', '{}'::json, tenant => 'b')"
    )
    with pytest.raises(asyncpg.PostgresError, match="another tenant"):
        await sql.execute("SELECT postbus.publish('Go', '{}', task_id => 't', tenant => 'b')")
    async with Bus(dsn, agents=[job(lambda ctx: None)]):  # the mail was unrouted until now
        assert await sql.column("SELECT tenant FROM postbus.pending ORDER BY 1") == ["a", "a", "b"]


async def test_a_handler_with_no_tenant_starts_the_same_job_for_each(dsn, sql):
    async def work(ctx):
        ids = [ctx.start(Part(), to="Child", tenant=tenant, detached=True) for tenant in "ab"]
        results = (await ctx.join(ids)).results
        ctx.complete([results[id] for id in ids])

    async def part(ctx, n):
        return ctx.tenant

    async with running(Bus(dsn, agents=[job(work), child(part)])) as bus:
        assert await (await bus.start(Go())).result() == ["a", "b"]


@pytest.mark.parametrize(
    ("tenant", "call", "error"),
    [
        ("a", lambda ctx: ctx.start(Part(), tenant="b", detached=True), "cannot publish for 'b'"),
        ("a", lambda ctx: ctx.send(Part(), to="Child", tenant="b"), "cannot publish for 'b'"),
        (None, lambda ctx: ctx.start(Part(), tenant="b"), "detached=True"),
        (None, lambda ctx: ctx.publish(Part(), tenant="b"), "detached=True"),
        ("a", lambda ctx: ctx.result("other"), "no task 'other'"),
        ("a", lambda ctx: ctx.cancel("other"), "no task 'other'"),
        ("a", lambda ctx: ctx.start(Part(), task_id="other"), "another tenant"),
    ],
)
async def test_a_handler_cannot_reach_into_another_tenant(tenant, call, error, dsn, sql):
    async def work(ctx):
        if asyncio.iscoroutine(called := call(ctx)):
            await called

    async with running(Bus(dsn, agents=[job(work), child(forever)])) as bus:
        other = await bus.start(Part(), task_id="other", tenant="b")
        await bus.start(Go(), tenant=tenant)
        assert error in (await dead_letter(sql))["error"]
        await sql.until_status(other, "waiting")


@pytest.mark.parametrize("way", ["async", "blocking"])
async def test_what_a_handler_publishes_through_a_bus_is_its_tenants(way, dsn, sql):
    async def work(ctx):
        if way == "blocking":
            await ctx.step("tell", lambda: bus.blocking.publish(Part()))
        else:
            await bus.publish(Part())
        await bus.publish(Part(), tenant="b")

    async with running(Bus(dsn, agents=[job(work, retry=Retry(attempts=1))])) as bus:
        await bus.publish(Go(), tenant="a")
        assert "cannot act for 'b'" in (await dead_letter(sql))["error"]
    await asyncio.to_thread(bus.blocking.close)
    told = await sql.column("SELECT tenant FROM postbus.messages WHERE type = 'Part'")
    assert told == ["a"]


async def test_a_thread_that_outlasts_an_erase_publishes_nothing_through_a_bus(dsn, sql):
    began, erased, errors = threading.Event(), threading.Event(), []

    def tell():
        began.set()
        erased.wait()
        try:
            bus.blocking.publish(Note(text="secret"))
        except Reject as error:
            errors.append(str(error))

    async def work(ctx):
        await ctx.step("tell", tell)

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        await bus.publish(Go(), tenant="a")
        await until(began.is_set)
        await bus.erase(tenant="a")
        erased.set()
        await until(lambda: errors)
    await asyncio.to_thread(bus.blocking.close)
    assert "has been erased" in errors[0] and await sql.count("messages") == 0
