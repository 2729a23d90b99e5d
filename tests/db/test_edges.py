"""Wrong clocks, callers who leave transactions open, and a commit whose transaction id is given out again."""

import asyncio
import time
from itertools import count
from urllib.parse import urlsplit

import asyncpg
import psycopg
import pytest

from postbus import Agent, Bus, Message, Retry, TaskFailed, handler
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from tests.apps.scripted import Errand
from tests.support import running, until
from tests.support.proxy import Proxy
from tests.support.server import private_server


class Nap(Message):
    seconds: float


class Sleeper(Agent):
    @handler(retry=Retry(delay=0.05))
    async def on_nap(self, message: Nap, ctx):
        assert ctx.attempt > 1
        await ctx.sleep(message.seconds)
        with pytest.raises(TimeoutError):
            await ctx.wait_for("nothing", timeout=0.05)
        ctx.complete()


@pytest.mark.parametrize("offset", [-3600, 3600])
async def test_timers_go_by_the_databases_clock_whatever_the_workers_says(offset, dsn, sql):
    await sql.skip(offset)
    async with running(Bus(dsn, agents=[Sleeper])) as bus:
        await bus.publish(Nap(seconds=0), delay=1800, id="delayed", task_id="own")
        long = await bus.start(Nap(seconds=1800), deadline=2700)
        late = await bus.start(Nap(seconds=1800), deadline=0.2)
        short = await bus.start(Nap(seconds=0.05), deadline=1800)

        await short.result(timeout=30)
        with pytest.raises(TaskFailed, match="deadline"):
            await late.result(timeout=30)
        await sql.until_status(long, "waiting")
        assert await sql.count("pending WHERE message_id = 'delayed' AND attempts = 0") == 1

        await sql.skip(offset + 1801)
        await long.result(timeout=30)
        await sql.until_count("handled WHERE message_id = 'delayed'", 1)


async def test_a_publishers_clock_does_not_decide_the_order(scene, monkeypatch):
    backwards = count(time.time_ns(), -60 * 10**9)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: next(backwards))
        ids = [await scene.bus.publish(Errand(name=name), key="k") for name in "abc"]
    assert ids == sorted(ids, reverse=True)

    await scene.worker()
    await scene.at_rest()
    assert await scene.book("k") == list("abc")


async def test_an_open_transaction_holds_up_no_deploy_takeover_or_cancel(scene):
    class Newcomer(Agent):
        @handler
        async def on_errand(self, message: Errand, ctx): ...

    first = await scene.worker()
    await scene.errand("held", "pause", key="k", task_id="job")
    await scene.errand("doomed", "pause", task_id="other")
    await scene.until_noted("paused", times=2)

    async with scene.transaction() as open_one, asyncio.timeout(60):
        await scene.errand("late", key="k", task_id="job", session=open_one)
        await scene.errand("moot", task_id="other", session=open_one)
        await scene.bus.task("job").signal("note", session=open_one)

        await scene.bus.task("other").cancel()
        first.kill()
        await scene.worker()
        async with running(Bus(scene.dsn, agents=[Newcomer])):
            await scene.errand("news")
            scene.release("held")
            await scene.at_rest()
        assert await scene.sql.count("handled WHERE message_id = 'news'") == 2
    await scene.at_rest()

    assert await scene.book("k") == ["held", "late"]
    assert scene.noted("ended", "doomed") == scene.noted("began", "moot") == []


@pytest.mark.slow
async def test_ten_processes_migrate_at_once(empty_dsn, workers):
    processes = [await workers.python("-m", "postbus", "migrate", dsn=empty_dsn) for _ in range(10)]
    assert [await process.wait() for process in processes] == [0] * 10


@pytest.mark.slow
async def test_a_commit_that_a_failover_lost_is_not_mistaken_for_the_next_with_its_id():
    class FailsOverAtCommit(Proxy):
        def _request(self, link, data):
            if b"COMMIT" in data and self._dsn == urlsplit(old.url):
                self._dsn = urlsplit(new.url)
                link.cut()
            else:
                super()._request(link, data)

    async def work(connection):
        ids.append(await connection.fetchval("INSERT INTO ledger VALUES (1) RETURNING pg_current_xact_id()"))
        await until(lambda: len(ids) > 1 or admin.fetchval("SELECT pg_current_xact_id() >= $1", ids[0]))

    ids = []
    with private_server() as old, private_server() as new:
        for server in (old, new):
            await Bus(server.url).migrate()
            with psycopg.connect(server.url) as connection:
                connection.execute("CREATE TABLE ledger (n int)")
        admin = await asyncpg.connect(new.url)
        async with FailsOverAtCommit(old.url) as proxy, Database(Dsn.resolve(proxy.url)) as db:
            await db.transact(work)

        assert await admin.fetchval("SELECT pg_xact_status($1)", ids[0]) == "committed"
        assert await admin.fetchval("SELECT count(*) FROM ledger") == 1
        admin.terminate()


async def test_the_marks_of_old_commits_are_cleared(sql):
    await sql.execute(
        "INSERT INTO postbus._commits VALUES (now() - interval '2h', '1'), (now() - interval '30min', '2')"
    )
    await sql.execute("SELECT pg_current_xact_id(); SELECT postbus._record_commit() FROM generate_series(1, 2000)")
    assert await sql.column("SELECT xid FROM postbus._commits WHERE xid <= '2'") == [2]
