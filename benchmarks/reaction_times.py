"""How long a takeover takes, and how soon a cancel, pause or deadline reaches a running handler.

python benchmarks/reaction_times.py postgresql://postgres@localhost/postgres [--runs 5]

Workers are separate processes on default settings. Each run has a scratch database on that server.
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from scratch import scratch_database, value, worker_process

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
        worker_process(dsn, "reaction_times"),
        worker_process(dsn, "reaction_times"),
        Bus(dsn) as client,
    ):
        async with asyncio.timeout(60):
            while await value(dsn, "SELECT count(*) FROM postbus.workers") < 2:
                await asyncio.sleep(0.1)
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


async def measure(server: str, runs: int) -> None:
    cases = (
        ("SIGKILL to the handler's start elsewhere", partial(take_over, signal.SIGKILL), None),
        ("SIGSTOP to the handler's start elsewhere", partial(take_over, signal.SIGSTOP), None),
        ("cancel() to the handler's cancellation", partial(interrupt, Task.cancel), None),
        ("pause() to the handler's cancellation", partial(interrupt, Task.pause), None),
        ("deadline to the handler's cancellation", partial(interrupt, Task.status), DEADLINE),
    )
    for name, act, deadline in cases:
        seconds = [await reaction(server, act, deadline) for _ in range(runs)]
        print(f"{name}: median {statistics.median(seconds):.2f} s, slowest of {runs} {max(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dsn", help="a server on which this user may create databases")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    asyncio.run(measure(options.dsn, options.runs))
