"""task.events(): typed, complete for a late reader, and over when nothing more comes by itself."""

import asyncio
from datetime import datetime

import pytest

from postbus import Bus, Chunk, InvalidInput, NotFound, Reject
from postbus.events import ChildEvent, FailureEvent, MessageEvent, ProgressEvent, StatusEvent
from postbus.testing._bus import ScratchBus
from postbus.testing._dead_letters import DeadLetters
from tests.support import running
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture  # noqa: F401
from tests.support.trees import Undo, child, forever, start_parts, witness


async def read(task, **options):
    return [event async for event in task.events(**options)]


def published(events):
    return [event.payload.get("what", event.type) for event in events if isinstance(event, MessageEvent)]


async def report(ctx):
    ctx.progress({"done": 1})
    await ctx.step("one", lambda: 1)
    if ctx.attempt == 1:
        raise ValueError("once")
    ctx.stream("text")
    return "x" * 70_000


async def test_a_late_reader_gets_what_the_http_stream_has(dsn, api):
    async with Bus(dsn, agents=[job(report)]) as bus, running(bus):
        task = await bus.start(Go(n=4), to="Job", task_id="job")
        await task.result(30)
        events = await read(task)
        assert [e for e in await read(task, after=events[1].id) if not isinstance(e, Chunk)] == [
            e for e in events[2:] if not isinstance(e, Chunk)
        ]
    by_class = {type(event): event for event in events}
    assert by_class[MessageEvent].payload == {"n": 4} and isinstance(by_class[MessageEvent].published_at, datetime)
    assert (by_class[ProgressEvent].value, by_class[Chunk].text) == ({"done": 1}, "text")
    assert "once" in by_class[FailureEvent].error
    assert (events[-1].status, events[-1].result) == ("completed", "x" * 70_000)

    text = (await api.get("/api/tasks/job/events")).text
    kinds = [line.removeprefix("event: ") for line in text.splitlines() if line.startswith("event: ")]
    assert kinds == [type(event).__name__.removesuffix("Event").lower() for event in events]
    assert set(kinds) == {"message", "progress", "step", "failure", "chunk", "handled", "status"}
    assert '"value":{"done":1}' in text


async def test_a_live_reader_gets_each_progress_and_only_the_latest_is_kept(dsn, sql):
    async def work(ctx):
        for value in ("a", "b\0", "a"):
            ctx.progress(value)
            await ctx.wait_for("next")

    values = []
    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        task = await bus.start(Go(), to="Job")
        async for event in task.events():
            if isinstance(event, ProgressEvent):
                values.append(event.value)
                await task.signal("next")
    assert values == ["a", "b\0", "a"]
    assert await sql.count("_task_events WHERE kind = 'progress'") == 1


async def order(ctx):
    for what in ("reserve", "charge"):
        await ctx.step(what, lambda: None, undo=Undo(what=what))
    await forever(ctx)


@pytest.mark.parametrize("undo", ["works", "dies", "is unrouted"])
async def test_the_feed_of_a_cancelled_task_has_its_ending_unless_that_is_held(dsn, sql, undo):
    async def on_undo(ctx, what):
        if undo == "dies":
            raise Reject("The bank is closed.")

    async with Bus(dsn, agents=[job(order), *([] if undo == "is unrouted" else [witness([], on_undo)])]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        await task.cancel()
        feed, events = task.events(), []
        while not (events and isinstance(events[-1], StatusEvent)):
            events.append(await anext(feed))
        async with running(bus):
            events += [event async for event in feed]
    ending = [each for each in published(events) if each not in ("Go", "DeliveryFailed")]
    assert ending == ["TaskCancelled", "charge", *(["reserve"] if undo == "works" else [])]
    assert isinstance(events[-1], StatusEvent) and events[-1].status == "cancelled"


async def test_a_parent_tells_of_its_children_and_does_not_hang_on_their_held_undo(dsn, sql):
    async def parent(ctx):
        start_parts(ctx, 3)

    async def part(ctx, n):
        if n == 1:
            raise Reject("broken")
        if n == 2:
            await order(ctx)

    async with Bus(dsn, agents=[job(parent), child(part)]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        feed, events = task.events(), []
        while not (events and isinstance(events[-1], StatusEvent)):
            events.append(await anext(feed))
        told = sorted((event.task_id, event.status) for event in events if isinstance(event, ChildEvent))
        assert told == [("c0", "completed"), ("c0", "started"), ("c1", "failed"), ("c1", "started"), ("c2", "started")]
        await task.cancel()
        async with running(bus):
            rest = [event async for event in feed]
    assert sorted((e.task_id, e.status) for e in rest if isinstance(e, ChildEvent)) == [
        ("c1", "cancelled"),
        ("c2", "cancelled"),
    ]


async def test_blocking_code_starts_a_task_for_one_agent_and_follows_it(dsn):
    async with Bus(dsn, agents=[job(report)]) as bus, running(bus):

        def follow():
            task = bus.blocking.start(Go(), to="Job")
            return list(task.events())[-1].status, [chunk.text for chunk in task.stream()]

        try:
            assert await asyncio.to_thread(follow) == ("completed", ["text"])
        finally:
            await asyncio.to_thread(bus.blocking.close)


async def test_the_fixtures_bus_has_the_feed_of_a_task_that_it_ran(dsn):
    async with ScratchBus(dsn, None, DeadLetters(dsn), {"agents": [job(report)]}, interrupt=True) as bus:
        task = await bus.start(Go(), to="Job")
        await bus.run_until_idle()
        events = await read(task)
    assert [event.value for event in events if isinstance(event, ProgressEvent)] == [{"done": 1}]
    assert events[-1].status == "completed"


async def test_an_unknown_task_and_a_bad_id_are_refused(dsn):
    async with Bus(dsn) as bus:
        with pytest.raises(NotFound):
            await read(bus.task("none"))
        with pytest.raises(InvalidInput, match="after"):
            await read(bus.task("none"), after="3")
