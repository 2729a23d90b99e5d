"""How long a takeover takes, and how soon a cancel, pause or deadline reaches a running handler."""

import asyncio
import os
import random
import signal
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic

from report import Options, Table
from scratch import scratch_database, until_started, value, worker_process

from postbus import Agent, Bus, Context, Message, Task, handler

DEADLINE = 3.0


class Hang(Message):
    pass


class Event(Message):
    what: str
    pid: int
    at: float  # monotonic time is the same for all processes on a host


class Hanger(Agent):
    @handler
    async def on_hang(self, message: Hang, ctx: Context) -> None:
        await bus.publish(Event(what="began", pid=os.getpid(), at=monotonic()))
        try:
            await asyncio.Future()
        finally:
            await bus.publish(Event(what="stopped", pid=os.getpid(), at=monotonic()))


bus = Bus(agents=[Hanger])  # the worker processes import this


async def event(dsn: str, what: str, number: int) -> Event:
    query = f"SELECT payload FROM postbus.messages WHERE payload ->> 'what' = '{what}' ORDER BY published_at"
    async with asyncio.timeout(60):
        while (payload := await value(dsn, f"{query} OFFSET {number - 1}")) is None:
            await asyncio.sleep(0.1)
    return Event.model_validate_json(payload)


async def reaction(server: str, act: Callable[[str, Task, int], Awaitable[float]], deadline: float | None) -> float:
    async with (
        scratch_database(server) as dsn,
        worker_process(dsn, "reaction_times") as one,
        worker_process(dsn, "reaction_times") as other,
        Bus(dsn) as client,
    ):
        await until_started(dsn, one, other)
        await asyncio.sleep(random.random())  # at no fixed point of the heartbeat
        started = monotonic()
        task = await client.start(Hang(), deadline=deadline)
        holder = (await event(dsn, "began", 1)).pid
        acted = started + deadline if deadline else monotonic()
        return await act(dsn, task, holder) - acted


async def take_over(number: signal.Signals, dsn: str, task: Task, holder: int) -> float:
    os.kill(holder, number)
    return (await event(dsn, "began", 2)).at


async def interrupt(how: Callable[[Task], Awaitable[object]], dsn: str, task: Task, holder: int) -> float:
    await how(task)
    return (await event(dsn, "stopped", 1)).at


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    cases = [
        ("SIGKILL to the handler's start elsewhere", partial(take_over, signal.SIGKILL), None),
        ("cancel() to the handler's cancellation", partial(interrupt, Task.cancel), None),
        ("pause() to the handler's cancellation", partial(interrupt, Task.pause), None),
        ("deadline to the handler's cancellation", partial(interrupt, Task.status), DEADLINE),
        ("SIGSTOP to the handler's start elsewhere", partial(take_over, signal.SIGSTOP), None),
    ]
    table = Table("Takeover and control", ["From, to", "Runs", "Median s", "Slowest s"])
    for name, act, deadline in options.size(cases, cases[:2]):
        seconds = [await reaction(server, act, deadline) for _ in range(options.repeats(5))]
        table.add(name, len(seconds), statistics.median(seconds), max(seconds))
    yield table
