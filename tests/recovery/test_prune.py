"""Prune removes all of what is old and finished, and nothing that can still run."""

import asyncio
import json
import re
from datetime import timedelta

import asyncpg
import pytest

from postbus import Bus, Reject
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._engine.heartbeat import Heartbeat
from postbus.agents.chat import ChatMessage, Participant
from postbus.agents.hub import Hub
from postbus.recovery.prune import passes
from postbus.recovery.sweep.sweeper import Sweeper
from tests.apps.archive import AGENTS, JURY, Case, Entry, Line, Stray, deliberate, serve_over_http
from tests.support import running, until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.serving import served

DAY = 86400
EVERYTHING = ("--dead-letters", "--timed-out", "--unrouted")
NOT_WORK = {
    "_retentions",
    "alembic_version",
    "_agents",
    "_subscribers",
    "_versions",
    "_samples",
    "_http_workers",
    "_commits",
}
WITH_TASK_ID = """
SELECT relname FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid
WHERE relnamespace = 'postbus'::regnamespace AND relkind IN ('r', 'p') AND attname = 'task_id'
"""
# Finished tasks and handled messages with no task, $1 of each, from $2 ago.
HISTORY = """
WITH ids AS (
    SELECT $3::text || n AS id, n % 2 = 0 AS is_task, now() - $2::interval AS at FROM generate_series(1, 2 * $1) n
), tasks AS (
    INSERT INTO postbus._tasks (task_id, key, created_at, finished_at, outcome)
    SELECT id, id, at + random() * interval '1 min', at, 'completed' FROM ids WHERE is_task
), messages AS (
    INSERT INTO postbus.outbox (
        published_at, depth, priority, wants_reply, after_end, message_id, task_id, topic, key, type, payload)
    SELECT at, 0, 0, false, false, id, CASE WHEN is_task THEN id END, 'Case', id, 'Case', '{}' FROM ids
)
INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, task_id, worker)
SELECT 0, at, at, 1, id, 'Lawyer', id, CASE WHEN is_task THEN id END, 'w' FROM ids
"""


@pytest.fixture
async def bus(dsn):
    async with Bus(dsn, agents=AGENTS) as bus:
        yield bus


@pytest.fixture
async def db(dsn):
    async with Database(Dsn.resolve(dsn)) as db:
        yield db


async def tasks_left(sql):
    return set(await sql.column("SELECT task_id FROM postbus.tasks"))


async def row_counts(sql):
    tables = await sql.column("SELECT tablename FROM pg_tables WHERE schemaname = 'postbus'")
    return {table: count for table in tables if (count := await sql.count(table))}


async def test_every_table_with_a_task_id_has_its_rule(sql):
    pruned = re.findall(r"DELETE FROM postbus\.(\w+) WHERE task_id = ANY", passes.sql.delete_tasks)
    emptied_by_the_sweeper = ("_wakeups", "_stall_checks")
    cascading = await sql.column(
        "SELECT relname FROM pg_constraint JOIN pg_class c ON c.oid = conrelid WHERE confdeltype = 'c'"
    )
    assert set(await sql.column(WITH_TASK_ID)) - {*cascading} == {*pruned, *emptied_by_the_sweeper} - {*cascading}


async def test_finished_work_goes_without_a_trace_and_its_ids_are_free_again(bus, sql, cli):
    task = await bus.start(Case(script="stumble ask wait"), task_id="won")
    await task.signal("verdict")
    await bus.start(Case(script="lose"), task_id="lost")
    await (await bus.start(Case(), task_id="cancelled")).cancel()
    await bus.publish(Case(script="stumble ask"), id="loose")
    await bus.run_until_idle()
    messages, before = await sql.count("messages"), await row_counts(sql)

    await sql.skip(29 * DAY)
    assert "Removed 0 tasks and 0 messages" in await cli.ok("prune", "--older-than", "30d")
    await sql.skip(31 * DAY)
    preview = await cli.json("prune", "--older-than", "30d", "--dry-run")
    assert await row_counts(sql) == before
    done = await cli.json("prune", "--older-than", "30d")

    assert (preview["tasks"], preview["messages"]) == (done["tasks"], done["messages"]) == (3, messages)
    assert set(await row_counts(sql)) - NOT_WORK == {"_states"}
    # The message with no task made an instance of Folder that belongs to no task either.
    assert await sql.rows("SELECT agent, key FROM postbus.agent_states ORDER BY 1") == [
        ("Folder", "shared"),
        ("Register", "shared"),
    ]
    refusal = await cli.run("rebuild", "tests.apps.archive:bus", "Register")
    assert refusal.status == 1 and "history was pruned" in refusal.out

    await bus.publish(Case(), id="loose")
    await bus.start(Case(), task_id="won")
    await bus.run_until_idle()
    assert await sql.count("handled WHERE agent = 'Lawyer'") == 2
    assert await bus.export_state("Folder") == {"shared": {"texts": ["closed"] * 2}, "won": {"texts": ["closed"]}}
    assert "history was pruned" in (await cli.run("rebuild", "tests.apps.archive:bus", "Register")).out


async def test_conversations_leases_and_events_leave_no_orphans(dsn, sql, cli):
    async with served(dsn) as api, running(Bus(dsn, agents=[*AGENTS, *JURY])) as bus:
        assert "event: handled" in await serve_over_http(api, "parcel")
        trial = await bus.start(Case(script="wait"), task_id="trial")
        assert await deliberate(bus, "trial") == await deliberate(bus, None) == ["I heard 1", "I heard 2"]
        await Hub(bus, "never left", JURY, task_id="trial").__aenter__()
        await trial.signal("verdict")
        await trial.result(timeout=30)
        await sql.until_count("pending", 0)
    assert {"_chat_entries", "_chat_histories", "_chat_hubs", "_leases", "_task_events"} <= set(await row_counts(sql))

    await sql.skip(31 * DAY)
    await cli.ok("sweep", "--retention", "30d")
    assert set(await row_counts(sql)) - NOT_WORK == {"_states"}
    assert await sql.count("agent_states WHERE key IN ('parcel', 'trial')") == 0
    assert await sql.count("subscriptions WHERE key IS NOT NULL") == 0


async def test_a_per_key_state_outlives_the_task_whose_id_is_its_key(bus, sql, cli):
    await bus.start(Case(), task_id="acme")
    await bus.publish(Entry(text="kept"), task_id="acme")
    await bus.run_until_idle()
    assert (await cli.json("prune", "--older-than", "0s"))["tasks"] == 1
    assert (await bus.export_state("Register"))["acme"] == {"texts": ["kept"]}


async def test_a_task_whose_events_are_being_numbered_waits_for_the_next_prune(bus, sql, cli):
    await bus.start(Case(), task_id="watched")
    await bus.run_until_idle()
    async with sql.connection.transaction():
        assert await sql.value("SELECT postbus._number_task_events('watched')")
        assert (await cli.json("prune", "--older-than", "0s"))["kept_tasks"] == {"busy": 1}
    await cli.ok("prune", "--older-than", "0s")
    assert await sql.count("_task_events") == 0


async def test_what_can_still_run_stays_until_it_is_named(bus, sql, cli):
    for script in ("wait", "stall", "die", "stray", "child wait"):
        await bus.start(Case(script=script), task_id=script)
    await bus.start(Case(script="wait"), task_id="late", deadline=3600)
    await (await bus.start(Case(), task_id="paused")).pause()
    await bus.publish(Stray(), id="stray")
    await bus.publish(Case(script="die"), id="dead")
    await bus.publish(Entry(), delay=100 * DAY, id="delayed")
    await bus.run_until_idle()
    await sql.skip(DAY)
    await bus.run_until_idle()
    await sql.skip(40 * DAY)
    unfinished = {"wait", "stall", "paused", "child wait", "child wait.child"}

    kept = await cli.json("prune", "--older-than", "30d")
    assert kept["kept_tasks"] == {"unfinished": 4, "in_use": 1, "dead_letters": 1, "unrouted": 1, "timed_out": 1}
    assert kept["kept_messages"] == {"unfinished": 1, "dead_letters": 1, "unrouted": 1}
    assert "Kept 1 task and 1 message: dead letters" in await cli.ok("prune", "--older-than", "30d")
    left = unfinished | {"die", "stray", "late"}
    for flag, task_id, view in zip(
        EVERYTHING, ("die", "late", "stray"), ("dead_letters", "withdrawn", "unrouted"), strict=True
    ):
        assert await tasks_left(sql) == left and await sql.count(view)
        await cli.ok("prune", "--older-than", "30d", flag)
        left.remove(task_id)
        assert await sql.count(view) == 0
    assert await tasks_left(sql) == unfinished
    assert await sql.count("_unrouted") == await sql.count("failures") == 0
    assert await sql.column("SELECT message_id FROM postbus.messages WHERE task_id IS NULL") == ["delayed"]

    await bus.task("wait").signal("verdict")
    await bus.run_until_idle()
    assert await bus.task("wait").result(timeout=5) == "won"


async def test_age_counts_from_the_last_thing_that_happened(bus, sql, cli):
    slow = await bus.start(Case(script="wait"), task_id="slow")
    await bus.start(Case(), task_id="appended")
    await bus.publish(Entry(), delay=20 * DAY, id="handled late")
    await bus.publish(Entry(text="poison"), key="k", delay=20 * DAY, id="failed late")
    await bus.run_until_idle()
    await sql.skip(20 * DAY + 60)
    await slow.signal("verdict")
    await bus.publish(Entry(), task_id="appended")
    await bus.run_until_idle()
    await sql.skip(40 * DAY)

    kept = await cli.json("prune", "--older-than", "30d", *EVERYTHING)
    assert (kept["messages"], kept["kept_tasks"], kept["kept_messages"]) == (0, {"recent": 2}, {"recent": 2})


async def test_a_reply_stays_while_its_asker_may_read_it(bus, sql, cli):
    await bus.publish(Case(script="ask"), id="asker")
    worker = asyncio.create_task(bus.run(agents=["Lawyer"]))
    await sql.until_count("steps WHERE kind = 'ask'", 1)
    bus.stop()
    await worker
    worker = asyncio.create_task(bus.run(agents=["Witness"]))
    await sql.until_count("handled", 1)
    bus.stop()
    await worker

    kept = await cli.json("prune", "--older-than", "0s", *EVERYTHING)
    assert kept["kept_messages"] == {"unfinished": 1, "in_use": 1}
    await bus.run_until_idle()
    assert await sql.count("handled WHERE message_id = 'asker'") == 1


async def test_a_corrected_delivery_keeps_its_steps_when_its_first_message_goes(bus, sql, cli):
    await bus.publish(Case(script="die"), id="first")
    await bus.run_until_idle()
    await cli.ok("replay", "--message", "first", "--payload", '{"script": "sleep"}', "--keep-steps")

    await cli.ok("prune", "--older-than", "0s")
    assert await sql.count("messages WHERE message_id = 'first'") == 0
    assert await sql.column("SELECT name FROM postbus.steps") == ["read"]


async def test_pruning_a_dead_letter_frees_the_mailbox_that_it_held(bus, sql, cli):
    await bus.publish_many([Entry(text="poison"), Entry(text="next")], key="k")
    await bus.run_until_idle()
    assert await sql.count("pending WHERE status = 'blocked'") == 1

    await cli.ok("prune", "--older-than", "0s", "--dead-letters")
    await bus.run_until_idle()
    assert await bus.export_state("Register") == {"k": {"texts": ["next"]}}
    assert await sql.count("withdrawn") == 0


async def test_history_stays_while_a_conversation_or_the_task_of_its_mailbox_goes_on(bus, sql, cli):
    await bus.start(Case(script="wait"), task_id="open")
    await bus.publish(Entry(), key="open")
    await bus.publish(Line(), key="talks")
    await bus.publish(Line(), key="silent")
    await bus.run_until_idle()
    await sql.skip(20 * DAY)
    await bus.publish(Line(), key="talks")
    await bus.run_until_idle()
    await sql.skip(40 * DAY)

    await cli.ok("prune", "--older-than", "30d")
    await bus.publish(Line(), key="talks")
    await bus.publish(Line(), key="silent")
    await bus.run_until_idle()
    assert await bus.export_state("Diarist") == {"talks": {"texts": ["2 before"]}, "silent": {"texts": ["0 before"]}}
    assert "unchanged" in await cli.ok("rebuild", "tests.apps.archive:bus", "Folder", "open")


@pytest.mark.parametrize("act", ["publish", "signal"])
async def test_a_task_that_an_open_transaction_adds_to_stays_whole(bus, sql, cli, act):
    task = await bus.start(Case(), task_id="busy")
    await bus.start(Case(), task_id="idle")
    await bus.run_until_idle()

    async with sql.connection.transaction():
        if act == "publish":
            await bus.publish(Entry(text="more"), task_id="busy", session=sql.connection)
        else:
            await task.signal("verdict", session=sql.connection)
        kept = await cli.json("prune", "--older-than", "0s")
    assert (kept["tasks"], kept["kept_tasks"]) == (1, {"busy": 1})
    await bus.run_until_idle()
    assert await bus.export_state("Folder") == {"busy": {"texts": ["closed", "more"][: 1 + (act == "publish")]}}


async def test_a_message_that_comes_in_mid_batch_saves_its_task_or_opens_it_anew(bus, sql, db, dsn):
    await bus.start(Case(), task_id="job")
    await bus.run_until_idle()
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"  # noqa: E501
    holder = await asyncpg.connect(dsn)
    try:
        # Between prune's first look and its locks.
        async with holder.transaction():
            await holder.execute("SELECT postbus._lock_routing()")
            pruning = asyncio.create_task(passes.prune(db, timedelta(0)))
            await until(lambda: sql.value(waiting))
            await bus.publish(Entry(text="early"), task_id="job", session=holder)
        assert (await pruning).kept_tasks == {"unfinished": 1}
        await bus.run_until_idle()

        # Between its delete and its commit.
        async with holder.transaction():
            batches = passes._Batches(await sql.value("SELECT now()"), False, False, False, False)
            await batches.take(passes._TASKS, [["job"]], holder)
            publishing = asyncio.create_task(bus.publish(Entry(text="late"), task_id="job"))
            await until(lambda: sql.value(waiting))
        await publishing
    finally:
        holder.terminate()
    await bus.run_until_idle()
    assert await bus.task("job").status() == "stalled"
    assert await bus.export_state("Folder") == {"job": {"texts": ["late"]}}


async def test_several_prunes_share_the_work_and_read_little_of_what_is_young(sql, db, dsn):
    await sql.execute(HISTORY, 1200, timedelta(days=40), "old")
    await sql.execute(HISTORY, 10_000, timedelta(days=1), "new")
    done = await asyncio.gather(*(passes.prune(db, timedelta(days=30)) for _ in range(3)))
    assert (sum(each.tasks for each in done), sum(each.messages for each in done)) == (1200, 2400)
    assert await sql.count("inbox") == await sql.count("outbox WHERE message_id LIKE 'new%'") == 20_000

    await sql.execute(
        "UPDATE postbus._tasks SET created_at = '2000-01-01', finished_at = '2000-01-01' WHERE task_id = 'new2'"
    )
    await sql.execute("UPDATE postbus.outbox SET published_at = '2000-01-01' WHERE message_id IN ('new1', 'new2')")
    await sql.execute("UPDATE postbus.inbox SET handled_at = '2000-01-01' WHERE message_id IN ('new1', 'new2')")
    read = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables WHERE schemaname = 'postbus'"
    db.close()
    await until(lambda: sql.value("SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database()"))
    await sql.execute("SELECT pg_stat_force_next_flush()")
    async with Database(Dsn.resolve(dsn), 1) as alone:
        before = await sql.value(read)
        assert (await passes.prune(alone, timedelta(days=30))).messages == 2
        await alone.fetch("SELECT pg_stat_force_next_flush()")
        assert 0 < await sql.value(read) - before < 3 * passes._MESSAGES_A_BATCH


async def test_workers_apply_their_retention_beside_live_traffic(dsn, sql):
    await sql.execute(HISTORY, 300, timedelta(days=40), "old")
    buses = [Bus(dsn, agents=AGENTS, retention=timedelta(days=30)) for _ in range(2)]
    async with running(buses[0]) as bus, running(buses[1]):
        task = await bus.start(Case(script="ask"))
        assert await task.result(timeout=30) == "won"
        await sql.until_count("outbox WHERE message_id LIKE 'old%'", 0)
        await sql.until_count("pending", 0)
        assert await tasks_left(sql) == {task.id}
        await sql.until_count("_prune_progress WHERE isfinite(finished_at)", 1)  # or this pass would end after the skip
        await sql.skip(31 * DAY)
        await sql.until_count("outbox", 0)


async def test_the_first_pass_of_a_worker_that_is_slow_to_join_removes_its_own_old_work(dsn, sql, monkeypatch):
    start = Heartbeat.start

    async def start_late(*args):
        await asyncio.sleep(0.5)
        await start(*args)

    monkeypatch.setattr(Heartbeat, "start", start_late)
    await sql.execute(HISTORY, 1, timedelta(days=40), "old")
    async with running(Bus(dsn, agents=AGENTS, retention=timedelta(days=30))):
        await sql.until_count("_prune_progress WHERE isfinite(finished_at)", 1)
        assert await sql.value("SELECT count(*) FROM postbus.outbox") == 0


async def test_a_sweeper_without_retention_removes_nothing(sql, db, cli):
    await sql.execute(HISTORY, 2, timedelta(days=400), "old")
    assert (await Sweeper(db).once()).pruned is None
    assert (await cli.json("sweep", "--retention", "30d"))["pruned"]["messages"] == 4
    assert "Pass a duration" in await cli.fails("sweep", "--retention", "2030-01-01", status=2)
    assert "neither a duration" in await cli.fails("prune", "--older-than", "30", status=2)
    assert "--older-than" in await cli.fails("prune", status=2)


async def test_a_terminal_gets_a_progress_bar_apart_from_the_json(sql, cli, monkeypatch):
    await sql.execute(HISTORY, 5, timedelta(days=40), "old")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = await cli.run("prune", "--older-than", "30d", "--json")
    assert re.search(r"Pruning.*10/10", result.err)
    assert json.loads(result.out)["messages"] == 10


@pytest.mark.parametrize("task_id", [None, "earlier"])
@pytest.mark.parametrize("setback", ["dead", "waiting"])
async def test_a_turn_that_has_yet_to_end_keeps_its_history(dsn, sql, cli, task_id, setback):
    stuck = []

    class Slow(Participant):
        async def reply(self, history, ctx):
            if stuck:
                if setback == "dead":
                    raise Reject("not now")
                await ctx.wait_for("go")
            ctx.task_id and ctx.complete(len(history))
            return "yes"

    async with Bus(dsn, agents=[Slow]) as bus:
        await bus.send(ChatMessage(text="first"), to=Slow, key="k", task_id=task_id)
        await bus.run_until_idle()
        stuck.append(True)
        await bus.send(ChatMessage(text="second"), to=Slow, key="k", task_id="later")
        await bus.run_until_idle()
        before = await sql.count("_chat_histories")
        await cli.ok("prune", "--older-than", "0s")
        assert await sql.count("_chat_histories") == before > 0

        await bus.task("later").cancel()
        await bus.run_until_idle()
        await cli.ok("prune", "--older-than", "0s")
        assert await sql.count("_chat_histories") == 0


@pytest.mark.parametrize("setback", ["dead", "paused"])
async def test_history_stays_for_a_dead_letter_or_a_paused_delivery_in_its_mailbox(bus, sql, cli, setback):
    await bus.publish(Line(), key="k", id="first")
    await bus.run_until_idle()
    if setback == "dead":
        await sql.execute("SELECT postbus.publish(type => 'Line', payload => '{\"text\": 1}', key => 'k')")
    else:
        await (await bus.start(Line(), key="k")).pause()
    await bus.run_until_idle()
    assert await sql.column("SELECT state FROM postbus._deliveries") == [setback]

    await cli.ok("prune", "--older-than", "0s")
    assert await sql.count("handled WHERE message_id = 'first'") == 1
