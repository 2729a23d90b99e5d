"""An erase beside running handlers, waiters and open transactions."""

import asyncio
from contextlib import suppress

import pytest

from postbus import Agent, AskFailed, Bus, Context, NotFound, PostbusError, Schedule, TaskFailed, handler
from postbus.recovery.erase import erasure, stopping
from tests.support import connected, running, until
from tests.support.jobs import Go, Note, job, until_suspended
from tests.support.tenant_data import tables_with
from tests.support.trees import Part, Undo, child, witness

GONE = "zq-acme"
REMEMBER = "INSERT INTO postbus.memories (memory, tenant, text) VALUES ('m', $1, $1)"


@pytest.mark.slow
@pytest.mark.parametrize("is_told", [True, False])
async def test_handlers_in_mid_step_write_nothing_back(dsn, sql, monkeypatch, is_told):
    go_on, begun, ended, seen = asyncio.Event(), [], [], []

    async def hold():
        begun.append(True)
        await go_on.wait()
        return GONE

    async def work(ctx, n):
        async def remember():
            await ctx.fetch(REMEMBER, await hold())

        try:
            if n == 0:
                await ctx.step("remember", remember)
            elif n == 1:
                await ctx.step("book", hold, undo=Undo(what=GONE))
            elif n == 2:
                await (await (await ctx.session()).connection()).exec_driver_sql(REMEMBER, (GONE,))
                await hold()
            else:
                ctx.stream(await hold())
                ctx.progress(GONE)
                ctx.spend(tokens=5)
                ctx.publish(Note(text=GONE))
            ctx.complete(GONE)
        except asyncio.CancelledError:
            with suppress(asyncio.CancelledError):
                await ctx.step("clean up", seen.append, "clean-up")
            raise
        finally:
            ended.append(n)

    if not is_told:  # as if its heartbeat were late
        monkeypatch.setattr("postbus._engine.worker.Worker._ask_to_recheck", lambda *_: None)
    async with running(Bus(dsn, agents=[child(work), witness(seen)])) as bus:
        for n in range(4):
            await bus.start(Part(n=n), task_id=f"{GONE}-{n}", tenant=GONE)
        await until(lambda: len(begun) == 4)
        assert (await bus.erase(tenant=GONE)).tasks == 4
        if not is_told:
            assert ended == []
            go_on.set()
        await until(lambda: len(ended) == 4)
        (service,) = bus._services
        await service.worker.quiet.wait()
    assert (await tables_with(sql, GONE), seen) == (set(), [])


@pytest.mark.slow
async def test_whoever_waits_for_the_tenants_work_gets_an_ending(dsn, sql):
    async def watch(ctx):
        joined = await ctx.join([ctx.start(Part(), tenant=GONE, detached=True)])
        ctx.complete([failure.status for failure in joined.failures.values()])

    async def drain(source):
        async for _ in source:
            pass

    async with running(Bus(dsn, agents=[job(watch), child(lambda ctx, _: ctx.sleep(3600))])) as bus:
        watcher, task = await bus.start(Go()), await bus.start(Part(), tenant=GONE)
        asks = [asyncio.create_task(bus.ask(Part(), to=to, tenant=GONE)) for to in ("Child", "Nobody")]
        waits = [asyncio.create_task(each) for each in (task.result(), drain(task.events()), drain(task.stream()))]
        await until_suspended(sql, 4)
        await sql.until_count("unrouted", 1)

        await bus.erase(tenant=GONE)

        for error in await asyncio.gather(*asks, return_exceptions=True):
            assert isinstance(error, AskFailed) and "erased" in str(error)
        result, *streams = await asyncio.gather(*waits, return_exceptions=True)
        assert isinstance(result, NotFound | TaskFailed)
        assert all(isinstance(ending, NotFound | None) for ending in streams)
        assert await watcher.result(30) in (["failed"], ["cancelled"])
    assert await tables_with(sql, task.id) == set()


@pytest.mark.slow
async def test_an_erase_ends_although_handlers_keep_publishing_and_others_go_on(dsn, sql):
    class Spring(Agent, max_depth=None):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            ctx.publish(Go())
            if ctx.tenant is None:
                ctx.start(Note(text="for them"), tenant=GONE, detached=True)

        @handler
        async def on_note(self, message: Note, ctx: Context) -> None:
            ctx.complete(await ctx.step("read", str, message.text))

    async with running(Bus(dsn, agents=[Spring])) as bus:
        await bus.publish_many([Go()] * 20, tenant=GONE)
        for tenant in ("b", None):
            await bus.publish(Go(), tenant=tenant)
        await until(lambda: sql.count("tasks WHERE status = 'completed'"))
        old = await sql.value("SELECT max(position) FROM postbus.outbox")

        async def others_go_on():
            handled = await sql.count("handled WHERE tenant = 'b'")
            await until(lambda: sql.value("SELECT count(*) > $1 FROM postbus.handled WHERE tenant = 'b'", handled))

        await erasure.erase((await bus._ready()).db, GONE, on_batch=others_go_on)
        await until(lambda: sql.count("tasks WHERE status = 'completed'"))
    assert await sql.count(f"outbox WHERE tenant = '{GONE}' AND (position <= {old} OR type = 'Go')") == 0
    for table in ("inbox", "_deliveries", "_steps"):
        assert await sql.count(f"{table} WHERE message_id NOT IN (SELECT message_id FROM postbus.outbox)") == 0
    assert await sql.count("outbox WHERE task_id NOT IN (SELECT task_id FROM postbus._tasks)") == 0
    assert await sql.count("failures") == 0


async def test_a_start_that_commits_after_the_erase_is_a_new_tenants(dsn, sql):
    async def work(ctx):
        ctx.complete(ctx.tenant)

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go(), tenant=GONE)
        async with sql.connection.transaction():
            late = await bus.start(Go(), tenant=GONE, session=sql.connection)
            assert (await bus.erase(tenant=GONE)).tasks == 1
        await bus.run_until_idle()
        assert await late.result(5) == GONE


@pytest.mark.parametrize("what", ["signal", "message"])
async def test_an_erase_waits_for_a_transaction_that_adds_to_one_of_the_tasks(dsn, sql, monkeypatch, what):
    async with Bus(dsn) as bus:
        task = await bus.start(Go(), tenant=GONE)
        async with sql.connection.transaction():
            if what == "signal":
                await task.signal("s", GONE, session=sql.connection)
            else:
                await bus.publish(Note(text=GONE), task_id=task.id, session=sql.connection)
            with monkeypatch.context() as patch, pytest.raises(PostbusError, match="open transaction"):
                patch.setattr(stopping, "PATIENCE", 0.1)
                await bus.erase(tenant=GONE)
        assert (await bus.erase(tenant=GONE)).tasks == 1
    assert await tables_with(sql, GONE) | await tables_with(sql, task.id) == set()


@pytest.mark.slow
async def test_a_command_that_is_killed_halfway_is_finished_by_the_next(dsn, sql, workers):
    async with Bus(dsn) as bus, connected(dsn) as other:
        await bus.start(Go(), task_id=GONE, tenant=GONE)
        await bus.publish_many([Note(text=GONE)] * 10, tenant=GONE)
        async with other.connection.transaction():
            await other.execute("SELECT FROM postbus._tasks FOR KEY SHARE")
            await workers.python("-m", "postbus", "erase", "--tenant", GONE, "--yes", "--dsn", dsn)
            await sql.until_count("outbox", 0)
            await workers.kill_all()
        erased = await bus.erase(tenant=GONE)
    assert (erased.tasks, erased.messages, await tables_with(sql, GONE)) == (1, 11, set())


@pytest.mark.slow
async def test_an_erase_waits_for_a_write_that_saw_its_claim_hold(dsn, sql):
    async def work(ctx):
        await asyncio.Event().wait()

    async with running(Bus(dsn, agents=[job(work)])) as bus, connected(dsn) as slow:
        await bus.start(Go(), tenant=GONE)
        await sql.until_count("pending WHERE status = 'running'", 1)
        async with slow.connection.transaction():
            await slow.execute(
                "SELECT postbus._write_chunks(ARRAY[id], ARRAY[token], '{n}', '{0}', ARRAY[$1], 1) "
                "FROM postbus._deliveries",
                GONE,
            )
            erasing = asyncio.create_task(bus.erase(tenant=GONE))
            await sql.until_count("_erasures", 1)
            assert not (await asyncio.wait([erasing], timeout=1.5))[0]
        await erasing
    assert await tables_with(sql, GONE) == set()


async def test_a_call_that_another_has_overtaken_leaves_the_new_tenant_alone(dsn, sql):
    async with Bus(dsn) as bus:
        await bus.start(Go(), task_id="t", tenant=GONE)

        async def overtake():
            await bus.erase(tenant=GONE)
            await bus.start(Go(n=2), task_id="t", tenant=GONE)

        await erasure.erase((await bus._ready()).db, GONE, on_batch=overtake)
    assert await sql.column("SELECT payload ->> 'n' FROM postbus.messages") == ["2"]


async def test_a_schedule_of_the_tenant_stops_no_worker(dsn, sql, caplog):
    async def work(ctx):
        pass

    schedule = Schedule("tick", "* * * * *", Go(), tenant=GONE)
    async with Bus(dsn, agents=[job(work)], schedules=[schedule]) as bus:
        await sql.execute("INSERT INTO postbus._erasures (tenant, counts) VALUES ($1, '{}')", GONE)
        await sql.skip(120)
        await bus.run_until_idle()
        assert "is being erased" in caplog.text
        await bus.erase(tenant=GONE)
        await bus.run_until_idle()
    assert await sql.count("handled") >= 1


async def test_a_step_that_has_lost_its_claim_writes_nothing(dsn, sql):
    begun, go_on, runs = asyncio.Event(), asyncio.Event(), []

    async def work(ctx):
        async def insert():
            runs.append(run := len(runs) + 1)
            begun.set()
            await go_on.wait()
            await ctx.fetch("INSERT INTO runs VALUES ($1)", run)

        ctx.complete(await ctx.step("insert", insert))

    await sql.execute("CREATE TABLE runs (n integer)")
    async with running(Bus(dsn, agents=[job(work)])) as bus:
        task = await bus.start(Go())
        await begun.wait()
        await sql.execute("UPDATE postbus._deliveries SET state = 'ready', worker = NULL, token = NULL")
        go_on.set()
        await task.result(30)
    assert await sql.column("SELECT n FROM runs") == [2]
