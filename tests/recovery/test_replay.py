"""Replay runs only what failed, and repairs the job around it."""

import asyncio
import signal
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, DeliveryFailed, InvalidInput, Reject, TaskTimedOut, handler
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus.recovery.replay.deliveries import replay
from tests.apps.repair_shop import AGENTS, Approval, Essay, Job, Maker, Part, Question, bench
from tests.support import running, until
from tests.support.cli import bus_fixture, cli_fixture, finished  # noqa: F401


class Seen(BaseModel):
    names: list[str] = []


async def failed_job(bus, *broken, **options):
    bench.set(*(f"break-{name}" for name in broken))
    task = await bus.start(Job(parts=["fine", *broken]), **options)
    await bus.run_until_idle()
    bench.clear(*(f"break-{name}" for name in broken))
    assert await task.status() == "failed"
    return task


async def test_only_the_dead_letter_runs_again_and_the_coordinator_completes(bus, cli, sql):
    task = await failed_job(bus, "bad")

    assert "Replayed 1 delivery" in await cli.ok("replay", task.id)
    assert "Nothing to replay" in await cli.ok("replay", task.id)

    assert await finished(bus, task) == "assembled"
    assert sorted(bench.calls()) == ["bad", "bad", "fine"]
    assert await sql.column("SELECT error FROM postbus.failures") == ["Reject: bad is 100% broken"]
    assert "stays completed" in await cli.ok("replay", task.id)


async def test_concurrent_replays_share_the_dead_letters_out_once(bus, sql):
    task = await failed_job(bus, "a", "b", "c")

    replays = await asyncio.gather(*(task.replay() for _ in range(4)))

    assert sorted(len(each.deliveries) for each in replays) == [0, 0, 0, 3]
    assert await finished(bus, task) == "assembled"
    assert await sql.count("audit") == 1


async def test_filters_pick_by_agent_error_and_time(bus, cli, sql):
    await failed_job(bus, "early")
    await sql.skip(3 * 3600)
    await failed_job(bus, "late", "later")
    soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat()

    async def picked(*filters):
        return len((await cli.json("replay", "--failed", "--dry-run", *filters))["deliveries"])

    assert await picked() == 3
    assert await picked("--agent", "Maker") == 3
    assert await picked("--agent", "Writer") == 0
    assert await picked("--error", "late is 100%") == 1
    assert await picked("--error", "l%") == 0
    assert await picked("--since", "2h") == 2
    assert await picked("--until", "1h30m") == 1
    assert await picked("--since", soon, "--error", "later") == 1
    assert await sql.count("dead_letters") == 3


async def test_a_bad_stored_step_is_kept_by_default_and_dropped_from_a_named_one(bus, cli, sql):
    bench.set("strict")
    task = await bus.start(Essay())
    await bus.run_until_idle()

    (kept,) = (await task.replay()).deliveries
    await bus.run_until_idle()
    assert (kept.reused_steps, kept.dropped_steps) == (("outline", "draft", "polish"), ())
    assert await task.status() == "failed"

    assert "'outline', 'draft', 'polish'" in await cli.fails("replay", task.id, "--from-step", "drift")
    preview = await cli.ok("replay", task.id, "--from-step", "draft", "--dry-run")
    assert "Would replay 1 delivery" in preview
    assert "reuses outline\n    drops draft, polish" in preview
    assert (await sql.count("steps"), await sql.count("dead_letters"), await sql.count("audit")) == (3, 1, 1)

    await task.replay(from_step="draft")
    assert await finished(bus, task) == [1, 2, 2]
    assert await sql.count("failures") == 2


async def test_a_worker_killed_in_mid_replay_repeats_no_finished_step(bus, cli, sql, workers):
    bench.set("break-draft", "hang-polish")
    first = await workers.start("tests.apps.repair_shop:bus")
    task = await bus.start(Essay())
    await sql.until_status(task, "failed")
    bench.clear("break-draft")

    await cli.ok("replay", task.id)
    await until(lambda: "polish" in bench.calls())
    first.send_signal(signal.SIGKILL)
    await first.wait()
    bench.clear("hang-polish")
    assert "Nothing to replay" in await cli.ok("replay", task.id)

    assert await finished(bus, task) == [1, 2, 2]
    assert await sql.column("SELECT crashed FROM postbus.failures ORDER BY failed_at") == [False, True]


async def test_a_corrected_payload_is_a_new_message_for_that_agent_alone(bus, cli, sql, dsn):
    heard = []

    class Audit(Agent):
        @handler
        async def on_part(self, message: Part, ctx):
            heard.append(message)

    both = Bus(dsn, agents=[Maker, Audit])
    async with both:
        bench.set("break-typo")
        old = await both.publish(Part(name="typo"))
        await both.run_until_idle()

        assert "column 2" in await cli.fails("replay", "--message", old, "--payload", "{name}")
        (rerun,) = (await cli.json("replay", "--message", old, "--payload", '{"name":  "fixed"}'))["deliveries"]
        assert "Nothing to replay" in await cli.ok("replay", "--message", old, "--payload", '{"name": "again"}')
        await both.run_until_idle()

    new = rerun["message_id"]
    assert bench.calls() == ["typo", "fixed"]
    assert [message.name for message in heard if isinstance(message, Part)] == ["typo"]
    assert await sql.rows("SELECT payload, caused_by FROM postbus.outbox WHERE type = 'Part' ORDER BY position") == [
        ('{"name":"typo"}', None),
        ('{"name":  "fixed"}', old),
    ]
    assert await sql.rows("SELECT message_id, agent, reason FROM postbus.withdrawn") == [
        (old, "Maker", f"replaced by {new}")
    ]


async def failed_question(bus, sql, number):
    task = await bus.start(Question(number=number))
    await bus.run_until_idle()
    assert await sql.count("dead_letters") == 2
    return task, await sql.value("SELECT message_id FROM postbus.dead_letters WHERE agent = 'Squarer'")


async def test_caller_and_callee_go_on_together_with_a_fresh_timeout(bus, sql):
    bench.set("break-square")
    task, _ = await failed_question(bus, sql, 3)
    bench.clear("break-square")
    await sql.skip(3600)

    await task.replay()

    assert await finished(bus, task) == 9
    assert await sql.count("messages WHERE type = 'Square'") == 1


async def test_a_caller_replayed_without_its_callee_is_told_so(bus, cli, sql):
    bench.set("break-square")
    task, request = await failed_question(bus, sql, 3)
    bench.clear("break-square")

    said = await cli.ok("replay", task.id, "--agent", "Asker")
    assert f"whose dead letter {request!r} is left out" in said
    await bus.run_until_idle()

    await cli.follow(said.split("To replay both: ")[1].splitlines()[0])
    assert await finished(bus, task) == 9


async def test_a_corrected_request_answers_the_ask_that_sent_it(bus, cli, sql):
    task, request = await failed_question(bus, sql, "3")

    said = await cli.ok("replay", "--message", request, "--payload", '{"number": 4}')
    await bus.run_until_idle()
    await cli.follow(said.split("For it to get the reply: ")[1].splitlines()[0])

    assert await finished(bus, task) == 16
    assert bench.calls() == ["square", "square"]


async def test_a_mended_caller_may_ask_something_else(bus, dsn, sql):
    task, _ = await failed_question(bus, sql, "3")
    bench.set("convert", "hang-square")

    await task.replay()
    async with running(Bus(dsn, agents=bus._factories, version="mended")):
        await sql.until_count("_deliveries WHERE agent = 'Asker' AND state IN ('waiting', 'dead')", 1)
        bench.clear("hang-square")
        assert await task.result(timeout=10) == 9


async def test_an_ask_whose_request_was_discarded_is_sent_afresh(bus, cli, sql):
    bench.set("break-square")
    task, request = await failed_question(bus, sql, 3)
    bench.clear("break-square")
    await cli.ok("discard", "--message", request)

    (rerun,) = (await task.replay()).deliveries

    assert len(rerun.dropped_steps) == 1
    assert await finished(bus, task) == 9
    assert await sql.count("messages WHERE type = 'Square'") == 2


async def test_dropping_an_ask_withdraws_its_dead_request(bus, sql):
    bench.set("break-square")
    task, _ = await failed_question(bus, sql, 3)
    bench.clear("break-square")

    await task.replay(from_step=await sql.value("SELECT name FROM postbus.steps"))

    assert await finished(bus, task) == 9
    assert bench.calls() == ["square", "square"]


async def test_a_timed_out_task_needs_a_deadline_and_goes_on_from_its_steps(bus, cli, sql):
    task = await bus.start(Approval(), deadline=60)
    await bus.publish(Part(name="later"), task_id=task.id, delay=7200)
    await bus.run_until_idle()
    await sql.skip(120)
    await bus.run_until_idle()
    assert await sql.count("withdrawn") == 2

    refusal = await cli.fails("replay", task.id)
    with pytest.raises(InvalidInput, match="already passed"):
        await task.replay(deadline=datetime.now(UTC))
    assert "Reopened" in await cli.follow(refusal.split("as in: ")[1])

    assert await sql.column("SELECT status FROM postbus.pending ORDER BY 1") == ["delayed", "ready"]
    await task.signal("verdict", "yes")
    assert await finished(bus, task) == "yes"
    assert bench.calls() == ["prepare"]
    assert await sql.count("withdrawn") == 0
    undone = await sql.value("SELECT details FROM postbus.audit")
    assert undone["was"] == "timed_out" and "The deadline passed" in undone["error"]


async def test_a_reopened_task_gets_its_dead_letters_and_no_stale_news_of_the_time_out(bus, cli, sql, dsn):
    class Quitter(Agent):
        @handler
        async def on_time_out(self, message: TaskTimedOut, ctx):
            ctx.fail("too late")

    async with Bus(dsn, agents=[Quitter]) as quitter:
        task = await failed_job(bus, "bad", deadline=60)
        await sql.skip(120)
        await cli.ok("sweep")
        assert "Nothing to replay" in await cli.ok("replay", "--failed", "--deadline", "1h")

        assert (await task.replay(deadline=3600)).reopened == (task.id,)
        await quitter.run_until_idle()
    assert await finished(bus, task) == "assembled"


async def test_ctx_fail_is_undone_only_when_there_is_something_to_run(bus, cli, sql, dsn):
    class Quitter(Agent):
        @handler
        async def on_failure(self, message: DeliveryFailed, ctx):
            ctx.fail("a part failed")

    bench.set("break-a", "break-b")
    async with Bus(dsn, agents=[*AGENTS, Quitter]) as quitter:
        mended, hopeless = await bus.start(Job(parts=["a"]), deadline=60), await bus.start(Job(parts=["b"]))
        await quitter.run_until_idle()
    bench.clear("break-a")
    await cli.ok("discard", hopeless.id)
    await sql.skip(120)

    assert "stays failed" in await cli.ok("replay", hopeless.id)
    assert "needs a new deadline" in await cli.ok("replay", "--failed")
    assert "needs a new deadline" in await cli.fails("replay", mended.id)
    assert (await cli.json("replay", "--failed", "--deadline", "1h"))["reopened"] == [mended.id]

    assert await finished(bus, mended) == "assembled"
    assert await sql.value("SELECT error FROM postbus.tasks WHERE task_id = $1", hopeless.id) == "a part failed"


async def test_a_completed_task_stays_completed_and_a_cancelled_one_cancelled(bus, cli, sql):
    bench.set("break-extra")
    completed, cancelled = await bus.start(Essay()), await failed_job(bus, "bad")
    await bus.publish(Part(name="extra"), task_id=completed.id)
    await bus.run_until_idle()
    await cancelled.cancel()

    result = await cli.json("replay", completed.id, cancelled.id)

    assert [each["task_id"] for each in result["deliveries"]] == [completed.id]
    assert "was cancelled" in result["notes"][0]
    assert (await completed.status(), await cancelled.status()) == ("completed", "cancelled")


async def test_an_agent_that_gained_state_gets_its_dead_letter_in_the_right_mailbox(bus, sql, dsn):
    class Mended(Agent[Seen], name="Maker", per="task"):
        @handler
        async def on_part(self, message: Part, ctx):
            self.state.names.append(message.name)

    task = await failed_job(bus, "bad", key="other")
    async with Bus(dsn, agents=[Mended]) as mended:
        await task.replay()
        await mended.run_until_idle()

    assert await sql.rows("SELECT key, state FROM postbus.agent_states WHERE agent = 'Maker'") == [
        (task.id, {"names": ["bad"]})
    ]


async def test_a_held_mailbox_goes_on_in_order_under_the_key_its_subscription_chose(sql, dsn):
    broken = {"first"}

    class Ledger(Agent[Seen], on_dead_letter="hold"):
        @handler
        async def on_part(self, message: Part, ctx):
            if message.name in broken:
                raise Reject("no")
            self.state.names.append(message.name)

    async with Bus(dsn, agents=[Ledger]) as bus, Database(Dsn.resolve(dsn)) as db:
        await bus.subscribe("entries", to=Ledger, key="main")
        await bus.publish_many([Part(name="first"), Part(name="second")], topic="entries")
        await bus.run_until_idle()
        broken.clear()
        await replay(db, failed=True)
        await bus.run_until_idle()

    assert await sql.rows("SELECT key, state FROM postbus.agent_states") == [("main", {"names": ["first", "second"]})]


async def test_what_the_inbox_has_is_not_delivered_again(bus, sql):
    task = await failed_job(bus, "bad")
    await sql.execute(
        "INSERT INTO postbus.inbox (delivery_id, started_at, handled_at, attempts, message_id, agent, key, worker) "
        "SELECT 0, now(), now(), 1, message_id, agent, key, 'restored' FROM postbus.dead_letters"
    )

    result = await task.replay()

    assert result.deliveries == ()
    assert "already has message" in result.notes[0]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 2, "Give one of"),
        (["t", "--failed"], 2, "Give one of"),
        (["t", "--payload", "{}"], 2, "--message"),
        (["--failed", "--since", "yesterday"], 2, "neither a duration"),
        (["nobody"], 1, "no task 'nobody'"),
        (["--message", "nothing"], 1, "no message 'nothing'"),
        (["--failed", "--agent", ""], 1, "agent is empty"),
    ],
)
async def test_bad_input_is_named(cli, arguments, status, said):
    assert said in await cli.fails("replay", *arguments, status=status)


async def test_from_step_repeats_an_unsafe_step_only_with_consent(dsn):
    calls = []

    class Payer(Agent):
        @handler
        async def on_job(self, message: Job, ctx):
            await ctx.step("quote", calls.append, "quote")
            await ctx.step("pay", calls.append, "pay", once=True)
            raise Reject("afterwards")

    async with Bus(dsn, agents=[Payer]) as bus:
        task = await bus.start(Job(parts=[]))
        await bus.run_until_idle()
        await task.replay(from_step="quote")
        await bus.run_until_idle()
        with pytest.raises(InvalidInput, match="add --repeat pay"):
            await task.replay(from_step="pay")
        with pytest.raises(InvalidInput, match="pass a list"):
            await task.replay(repeat="pay")
        assert calls == ["quote", "pay", "quote"]
        await task.replay(from_step="quote", repeat=["pay"])
        await bus.run_until_idle()
    assert calls[3:] == ["quote", "pay"]


async def test_a_dead_letter_stays_if_its_new_instance_has_the_message_already(dsn, sql):
    class Before(Agent, name="Changed"):
        @handler
        async def on_job(self, message: Job, ctx):
            raise Reject("broken")

    class After(Agent[Seen], name="Changed", per="task"):
        @handler
        async def on_job(self, message: Job, ctx): ...

    async with Bus(dsn, agents=[Before]) as bus:
        await bus.start(Job(parts=[]), task_id="t", key="k")
        await bus.run_until_idle()
    async with Bus(dsn, agents=[After]) as bus:
        assert await bus.backfill(After) == 1
        assert (await bus.task("t").replay()).deliveries == ()
        assert await bus.task("t").cancel()
    assert await sql.column("SELECT key FROM postbus.withdrawn ORDER BY 1") == ["k", "t"]


async def test_cancelling_a_reopened_task_stops_what_its_time_out_began(dsn, sql):
    class Follower(Agent):
        @handler
        async def on_time_out(self, message: TaskTimedOut, ctx):
            ctx.publish(Job(parts=[]), delay=1000)

        @handler
        async def on_job(self, message: Job, ctx):
            await ctx.wait_for("never")

    async with Bus(dsn, agents=[Follower]) as bus:
        task = await bus.start(Job(parts=[]), deadline=60)
        await sql.skip(61)
        await bus.run_until_idle()
        await task.replay(deadline=3600)
        assert await sql.count("pending") == 2
        await task.cancel()
        await bus.run_until_idle()
    assert await sql.count("pending") == 0
