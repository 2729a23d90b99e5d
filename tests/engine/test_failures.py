"""Retries, timeouts and dead letters."""

import asyncio
import itertools
import threading
from contextlib import suppress

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, DeliveryFailed, InvalidInput, Message, Reject, Retry, handler
from postbus._model.policies import rest_after
from tests.support import running


class Job(Message):
    name: str = ""


class Echo(Message):
    pass


class Log(BaseModel):
    names: list[str] = []


async def test_retries_back_off_keep_their_order_and_commit_once(dsn, sql):
    class Flaky(Agent[Log]):
        @handler(retry=Retry(attempts=3, delay=0.05))
        async def on_job(self, message: Job, ctx):
            self.state.names.append(message.name)
            ctx.publish(Echo())
            if message.name == "flaky" and ctx.attempt < 3:
                raise ConnectionError(f"attempt {ctx.attempt}")

    async with Bus(dsn, agents=[Flaky]) as bus:
        await bus.publish_many([Job(name="flaky"), Job(name="next")])
        await bus.run_until_idle()
    assert await sql.value("SELECT state FROM postbus.agent_states") == {"names": ["flaky", "next"]}
    assert await sql.count("messages WHERE type = 'Echo'") == 2
    assert await sql.column("SELECT attempts FROM postbus.handled ORDER BY handled_at") == [3, 1]
    first, second = await sql.rows("SELECT error, started_at, failed_at FROM postbus.failures ORDER BY attempt")
    third_start = await sql.value("SELECT min(started_at) FROM postbus.handled")
    assert (first[0], second[0]) == ("ConnectionError: attempt 1", "ConnectionError: attempt 2")
    assert (second[1] - first[2]).total_seconds() >= 0.05
    assert (third_start - second[2]).total_seconds() >= 0.1


async def test_a_retry_is_scheduled_in_the_database_and_outlives_its_worker(dsn, sql):
    class Patient(Agent):
        @handler(retry=Retry(delay=600))
        async def on_job(self, message: Job, ctx):
            assert ctx.attempt == 2

    async with running(Bus(dsn, agents=[Patient])) as bus:
        task = await bus.start(Job())
        await sql.until_count("pending WHERE status = 'retrying' AND attempts = 1 AND run_at > now() + '590s'", 1)
        assert await task.status() == "running"
    await sql.skip(751)
    await Bus(dsn, agents=[Patient]).run_until_idle()
    assert await sql.value("SELECT attempts FROM postbus.handled") == 2


def test_rests_grow_to_their_limit_with_jitter():
    for attempt, least in ((1, 1), (2, 2), (5, 16), (10, 300), (10_000, 300)):
        rests = {rest_after(Retry(), attempt) for _ in range(20)}
        assert len(rests) > 1
        assert least <= min(rests) <= max(rests) <= least * 1.25
    with pytest.raises(InvalidInput, match="attempts is 0"):
        Retry(attempts=0)


async def test_a_dead_letter_is_announced_in_its_commit_and_its_mailbox_goes_on(dsn, sql):
    events = []

    class Broken(Agent[Log]):
        @handler(retry=Retry(delay=0))
        async def on_job(self, message: Job, ctx):
            self.state.names.append(message.name)
            if message.name == "bad":
                raise ValueError("no good")

    class Watcher(Agent):
        @handler
        async def on_failure(self, message: DeliveryFailed, ctx):
            events.append((message, ctx.task_id, ctx.key, ctx.sender))
            raise Reject("a failure to handle a failure is reported no further")

    async with Bus(dsn, agents=[Broken, Watcher]) as bus:
        id, _ = await bus.publish_many([Job(name="bad"), Job(name="good")], key="k", task_id="t")
        await bus.run_until_idle()
    error = "ValueError: no good"
    event = DeliveryFailed(message_id=id, type="Job", topic="Job", agent="Broken", key="k", attempts=5, error=error)
    assert events == [(event, "t", "k", "postbus")]
    dead = await sql.row("SELECT * FROM postbus.dead_letters WHERE agent = 'Broken'")
    assert (dead["message_id"], dead["attempts"], dead["error"]) == (id, 5, error)
    assert 'raise ValueError("no good")' in dead["traceback"]
    assert await sql.value("SELECT state FROM postbus.agent_states") == {"names": ["good"]}
    assert await sql.value(
        "SELECT d.xmin = m.xmin FROM postbus._deliveries d, postbus.outbox m "
        "WHERE d.agent = 'Broken' AND m.type = 'DeliveryFailed'"
    )


async def test_an_agent_may_hold_its_mailbox_at_a_dead_letter(dsn, sql):
    broken = True

    class Ledger(Agent[Log], on_dead_letter="hold"):
        @handler
        async def on_job(self, message: Job, ctx):
            if broken and message.name == "first":
                raise Reject("not yet")
            self.state.names.append(message.name)

    async with Bus(dsn, agents=[Ledger]) as bus:
        task = await bus.start(Job(name="first"))
        await bus.publish(Job(name="second"), task_id=task.id)
        await bus.run_until_idle()
        assert await sql.column("SELECT status FROM postbus.pending") == ["blocked"]
        assert (await task.status(), await sql.count("unrouted")) == ("failed", 0)
        broken = False
        await task.replay()
        await bus.run_until_idle()
    assert await sql.value("SELECT state FROM postbus.agent_states") == {"names": ["first", "second"]}


class Awkward(Exception):
    def __init__(self, needs, arguments):
        pass

    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [True, False])
async def test_any_exception_is_stored_as_text_and_spares_the_worker(is_async, dsn, sql):
    errors = {
        "Reject: at once": Reject("at once"),
        "Awkward": Awkward(1, 2),
        "ValueError: \\x00 \\ud800": ValueError("\0 \ud800"),
        "SystemExit: 3": SystemExit(3),
        "CancelledError": asyncio.CancelledError(),
    }

    def on_job(self, message: Job, ctx):
        raise errors[message.name]

    async def on_job_async(self, message: Job, ctx):
        on_job(self, message, ctx)

    class Raiser(Agent):
        handle = handler(retry=Retry(attempts=2, delay=0))(on_job_async if is_async else on_job)

    async with Bus(dsn, agents=[Raiser]) as bus:
        await bus.publish_many([Job(name=name) for name in errors])
        await bus.run_until_idle()
    stored = dict(await sql.rows("SELECT error, attempts FROM postbus.dead_letters"))
    assert stored == dict.fromkeys(errors, 2) | {"Reject: at once": 1}


async def test_a_handler_that_outlasts_its_timeout_commits_nothing(dsn, sql):
    release = threading.Event()

    class Hangs(Agent):
        @handler(timeout=0.05, retry=Retry(attempts=2, delay=0))
        async def on_job(self, message: Job, ctx):
            ctx.publish(Echo())
            await asyncio.Event().wait()

    class SwallowsIt(Agent):
        @handler(timeout=0.05, retry=Retry(attempts=2, delay=0))
        async def on_job(self, message: Job, ctx):
            ctx.publish(Echo())
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    class HangsInThread(Agent):
        @handler(timeout=0.05, retry=Retry(attempts=2, delay=0))
        def on_job(self, message: Job, ctx):
            ctx.publish(Echo())
            release.wait()

    async with Bus(dsn, agents=[Hangs, SwallowsIt, HangsInThread]) as bus:
        await bus.publish(Job())
        await bus.run_until_idle()
    release.set()
    assert await sql.count("dead_letters WHERE attempts = 2 AND error LIKE '%timed out after 0.05 s%'") == 3
    assert "Event().wait()" in await sql.value("SELECT traceback FROM postbus.dead_letters WHERE agent = 'Hangs'")
    assert await sql.count("messages WHERE type = 'Echo'") == 0


async def test_agents_that_answer_each_other_for_ever_are_stopped(dsn, sql):
    class Ping(Agent):
        @handler
        async def on_job(self, message: Job, ctx):
            ctx.publish(Echo())

    class Pong(Agent):
        @handler
        async def on_echo(self, message: Echo, ctx):
            ctx.publish(Job())

    async with Bus(dsn, agents=[Ping, Pong]) as bus:
        await bus.start(Job())
        await bus.run_until_idle()
    status, error = await sql.row("SELECT status, error FROM postbus.tasks")
    assert (status, await sql.count("handled")) == ("failed", 1000)
    assert "causal depth of 1,000" in error
    assert "max_depth=None" in error


async def test_an_agent_that_loops_on_purpose_lifts_the_bound(dsn, sql):
    turns = itertools.count(1)

    class Loop(Agent, max_depth=None):
        @handler
        async def on_job(self, message: Job, ctx):
            if next(turns) < 10:
                ctx.publish(Echo())

    class Helper(Agent, max_depth=2):
        @handler
        async def on_echo(self, message: Echo, ctx):
            ctx.publish(Job())

    async with Bus(dsn, agents=[Loop, Helper]) as bus:
        await bus.publish(Job())
        await bus.run_until_idle()
    assert (await sql.count("handled"), await sql.count("dead_letters")) == (19, 0)
