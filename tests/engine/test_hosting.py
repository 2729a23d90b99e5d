"""The adapters' interface, with a framework that is no more than a function."""

import asyncio
from datetime import UTC, datetime

import pytest

from postbus import Agent, Bus, DeliveryFailed, handler
from postbus._engine.claims import ClaimRequest, Claims
from postbus._engine.hosting import Handled, Host, RecordedHandling, RecordedMessage, opening_message
from postbus._model.declaration import Declaration
from postbus._model.rows import Claimed, CommitNotes


@pytest.fixture
async def serve(dsn):
    wanted = {}
    host = Host(Bus(dsn), lambda: wanted)

    async def serve(handle):
        await host.declare("echo", handle, has_state=False)
        wanted["echo"] = ["*"]
        await host.update()
        return host

    yield serve
    wanted.clear()
    await host.close()


def job(task_id, payload="{}", to="echo"):
    return opening_message(task_id, "Job", payload, "jobs", to=to, ends_when_idle=True)


async def test_a_task_takes_its_proposed_outcome_only_once_it_is_idle(serve, sql):
    may_end = asyncio.Event()

    async def handle(run, payload, state):
        if not run.opens_task:
            await may_end.wait()
        elif payload:
            run.propose_outcome(*payload)
            run.send(run.descendant("More", "{}", "jobs", key="k", to="echo"))
        return Handled(None, None)

    host = await serve(handle)
    await host.publish(job("good", '["completed", "7"]'), job("bad", '["failed", "no ink"]'), job("plain"))
    await sql.until_count("pending WHERE type = 'More' AND status = 'running'", 2)
    assert await sql.count("tasks WHERE status = 'running' AND task_id <> 'plain'") == 2
    may_end.set()
    await host.until_idle(["echo"])
    await sql.until_count("tasks WHERE finished_at IS NOT NULL", 3)
    assert await sql.rows("SELECT task_id, status, result::text, error FROM postbus.tasks ORDER BY 1") == [
        ("bad", "failed", None, "no ink"),
        ("good", "completed", "7", None),
        ("plain", "completed", "null", None),
    ]
    assert await sql.count("messages WHERE type = 'TaskStalled'") == 0


async def test_a_task_whose_first_message_nobody_takes_stalls_and_does_not_end(serve, sql):
    host = await serve(None)
    await host.publish(job("lost", to="nobody"))
    await sql.until_count("messages WHERE type = 'TaskStalled'", 1)
    assert await sql.value("SELECT status FROM postbus.tasks") == "stalled"


async def test_a_recorded_step_shows_its_messages_once_and_delivers_none(serve, sql):
    async def handle(run, payload, state):
        for id in ("inner", "repeat"):
            message = RecordedMessage(id, "Hello", "inside", "echo", run.ctx.message_id, "ann", '{"n":1}')
            await run.record("greeting", "talk", "1", 0.5, [message], [RecordedHandling(id, "bob", 0.5)])
        return Handled(None, None)

    await (await serve(handle)).publish(job("job"))
    await sql.until_count("tasks WHERE status = 'completed'", 1)
    assert await sql.rows("SELECT message_id, task_id, sender FROM postbus.messages WHERE type = 'Hello'") == [
        ("inner", "job", "ann")
    ]
    assert await sql.rows("SELECT message_id, agent FROM postbus.handled ORDER BY 1") == [
        ("inner", "bob"),
        ("postbus.start:job", "echo"),
    ]
    assert await sql.rows("SELECT kind, status, awaits FROM postbus.steps") == [("talk", "done", None)]


def test_a_backlog_that_is_claimed_as_its_agent_leaves_does_not_break_the_next_claim():
    class Echo(Agent):
        @handler
        async def on_message(self, message: DeliveryFailed, ctx): ...

    claims = Claims([Declaration(Echo)])
    claims.request(1, False)
    claims.host([])
    claim = Claimed._make([None] * len(Claimed._fields))._replace(id=1, agent="Echo", run_at=datetime.now(UTC))
    claims.note([claim], 1, None, CommitNotes())
    assert claims.request(1, False)._replace(token=0) == ClaimRequest(0, 1, [], suspects=1)
