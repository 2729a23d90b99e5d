"""The cost of a message does not grow with the backlog or the history, whatever the statistics say.

Cost is counted in rows read, which does not depend on the machine.
"""

import asyncio
from collections import defaultdict

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Message, Reject, Retry, handler
from tests.support import running, until

ROWS = 10_000
TASKS = 20
# Every ten seconds the sweeper counts the backlog for the dashboard, unless another holds this lock.
_NO_SAMPLES = "SELECT pg_advisory_lock(hashtext('postbus.sample'), 0)"
_READ = """
SELECT relname, coalesce(seq_tup_read, 0) + coalesce((
    SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid), 0)
FROM pg_stat_user_tables t
"""
# Other tasks' rows, in each state and each table that the engine searches.
_CROWD = f"""
SELECT postbus._relay_batch(array(
    SELECT json_populate_record(NULL::postbus._outgoing, json_build_object('message_id', 'm' || n, 'task_id', 't' || n,
        'topic', 'Work', 'type', 'Work', 'payload', '{{}}', 'key', CASE n % 2 WHEN 0 THEN 'hot' ELSE 'k' || n END,
        'recipient', 'Crowd', 'wants_reply', n % 3 = 0, 'delay', CASE n % 5 WHEN 0 THEN 3600 END,
        'settings', '{{"deadline": 3600}}'))
    FROM generate_series(1, {ROWS}) n), false);
UPDATE postbus._deliveries SET state = 'waiting', run_at = 'infinity', agent = 'Busy', held = true WHERE id % 10 = 1;
UPDATE postbus._deliveries SET state = 'dead' WHERE id % 10 = 3;
UPDATE postbus._deliveries SET agent = 'Busy', run_at = now() + '1h' WHERE id % 10 = 5;
INSERT INTO postbus.inbox (
    delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker)
SELECT -id, now(), now(), id, 1, message_id, 'Past', key, task_id, 'gone' FROM postbus._deliveries;
INSERT INTO postbus._steps (delivery_id, started_at, name, kind, status, message_id, task_id, agent, key, awaits)
SELECT id, now(), 'signal:go#1', 'signal', 'waiting', message_id, task_id, agent, key, 'go' FROM postbus._deliveries;
INSERT INTO postbus._states SELECT now(), 1, 'Busy', 'past' || id, '{{}}' FROM postbus._deliveries;
INSERT INTO postbus._signals (sent_at, task_id, name, signal_id, value)
SELECT now(), task_id, 'other', 'x', 'null' FROM postbus._deliveries;
"""
_FLOOD = """
SELECT postbus._relay_batch(array(
    SELECT json_populate_record(NULL::postbus._outgoing, json_build_object('message_id', 'm' || n,
        'topic', 'Work', 'type', 'Work', 'payload', json_build_object()::text, 'key', 'k' || n))
    FROM generate_series(1, {rows}) n), false)
"""
# Tasks that completed long ago.
_HISTORY = f"""
SELECT postbus._relay_batch(array(
    SELECT json_populate_record(NULL::postbus._outgoing, json_build_object('message_id', 'm' || n, 'task_id', 't' || n,
        'topic', 'Work', 'type', 'Work', 'payload', '{{}}', 'key', 'k' || n, 'settings', '{{}}'))
    FROM generate_series(1, {ROWS}) n), false);
WITH done AS (DELETE FROM postbus._deliveries WHERE task_id LIKE 't%' RETURNING *)
INSERT INTO postbus.inbox (
    delivery_id, started_at, handled_at, ordinal, attempts, message_id, agent, key, task_id, worker)
SELECT id, now(), now(), 1, 1, message_id, agent, key, task_id, 'gone' FROM done;
UPDATE postbus._tasks SET outcome = 'completed', finished_at = now() WHERE task_id LIKE 't%';
"""


reached = defaultdict(set)  # the tasks that have come to each point, known without a look at the tables


class Work(Message):
    pass


class Question(Message):
    fails: bool = False


class Count(BaseModel):
    seen: int = 0


class Crowd(Agent[Count]):
    @handler(topic="unused")
    async def on_work(self, message: Work, ctx): ...


class Busy(Agent[Count]):
    @handler(retry=Retry(delay=0))
    async def on_work(self, message: Work, ctx):
        self.state.seen += await ctx.step("one", lambda: 1)
        assert ctx.attempt > 1
        await ctx.ask(Question(), to=Busy, key=f"callee of {ctx.key}")
        reached["wait"].add(ctx.task_id)
        await ctx.wait_for("go")
        ctx.publish(Question(fails=True), key="hot")
        ctx.complete()

    @handler
    async def on_question(self, message: Question, ctx):
        if message.fails:
            reached["rejection"].add(ctx.task_id)
            raise Reject("on purpose")


async def rows_read(sql):
    others = "SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND usename = current_user"
    await until(lambda: sql.value(others))  # a backend reports as it exits
    await sql.execute("SELECT pg_stat_force_next_flush()")
    return dict(await sql.rows(_READ))


@pytest.mark.parametrize(
    "statistics", ["of empty tables", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("none", "current"))]
)
async def test_a_job_reads_none_of_the_crowd(statistics, dsn, sql):
    await sql.execute(_NO_SAMPLES)
    bus = Bus(dsn, agents=[Busy, Crowd], concurrency=4)
    await bus.run_until_idle()
    for table in await rows_read(sql):
        await sql.execute(f"ALTER TABLE postbus.{table} SET (autovacuum_enabled = false)")
    if statistics == "of empty tables":
        await sql.execute("VACUUM ANALYZE")
    await sql.execute(_CROWD)
    # While an older transaction is open, even in another database, each scan reads the updates' dead entries anew.
    written = await sql.value("SELECT pg_current_xact_id()::text::bigint")
    await until(
        lambda: sql.value("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint > $1", written), timeout=120
    )
    if statistics == "current":
        await sql.execute("VACUUM ANALYZE")
    await Bus(dsn, agents=[Busy]).run_until_idle()  # passes the index entries that the updates above left
    before = await rows_read(sql)

    # Not run_until_idle, which looks through the agent's timers for a retry each time that it finds a lull.
    reached.clear()
    async with running(Bus(dsn, agents=[Busy], concurrency=4)) as bus:
        tasks = [await bus.start(Work()) for _ in range(TASKS)]
        await until(lambda: len(reached["wait"]) == TASKS)
        await tasks.pop().cancel()
        await tasks[0].pause()
        await tasks[0].resume()
        for task in tasks:
            await task.signal("go")
        await until(lambda: len(reached["rejection"]) == len(tasks))
        for task in tasks:
            await task.result()
    read = {table: count - before[table] for table, count in (await rows_read(sql)).items()}
    assert read["_deliveries"] > TASKS
    assert {table: count for table, count in read.items() if count >= ROWS} == {}


@pytest.mark.parametrize("rows", [ROWS, pytest.param(300_000, marks=pytest.mark.slow)])
async def test_a_worker_that_polled_empty_tables_reads_little_of_a_flood(rows, dsn, sql):
    """The worker's connection, and so its plans, date from when the tables were empty."""

    class Sink(Agent):
        @handler
        async def on_work(self, message: Work, ctx):
            if ctx.key == "gate":
                await flooded.wait()
            elif ctx.key != "warm-up":
                seen.append(ctx.key)
            if len(seen) == 40:
                bus.stop()

    seen, flooded = [], asyncio.Event()
    await sql.execute(_NO_SAMPLES)
    for table in await rows_read(sql):
        await sql.execute(f"ALTER TABLE postbus.{table} SET (autovacuum_enabled = false)")
    await sql.execute("VACUUM ANALYZE")
    async with Bus(dsn, agents=[Sink], concurrency=4) as bus:
        worker = asyncio.create_task(bus.run())
        for n in range(1, 11):  # Postgres settles on a plan after five calls
            await bus.publish(Work(), key="warm-up")
            await sql.until_count("handled", n)
        # It is kept full meanwhile, because any poll must step over rows that are not yet committed.
        await bus.publish_many([Work()] * 4, key="gate")
        await sql.until_count("pending WHERE worker IS NOT NULL", 4)
        await sql.execute(_FLOOD.format(rows=rows))
        await sql.execute("SELECT pg_stat_force_next_flush()")
        before = dict(await sql.rows(_READ))
        flooded.set()
        await worker
    read = {table: count - before[table] for table, count in (await rows_read(sql)).items()}
    assert read["_deliveries"] > 40
    assert {table: count for table, count in read.items() if count >= ROWS} == {}


async def test_the_views_of_live_work_read_none_of_the_history(dsn, sql):
    async with Bus(dsn, agents=[Busy]) as bus:
        await bus.start(Work(), task_id="live")
        await bus.publish(Question(fails=True))
        await bus.publish(Question(), topic="nowhere")
        await bus.run_until_idle()
    await sql.execute(_HISTORY)
    await sql.execute("VACUUM ANALYZE")
    before = await rows_read(sql)

    for view in ("pending", "dead_letters", "unrouted", "tasks WHERE task_id = 'live'"):
        assert await sql.rows(f"SELECT * FROM postbus.{view}")
    read = {table: count - before[table] for table, count in (await rows_read(sql)).items()}
    assert {table: count for table, count in read.items() if count >= ROWS / 10} == {}
