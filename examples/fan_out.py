"""Fan-out and fan-in: counts the primes below a million, in 1,000 parts.

python examples/fan_out.py
"""

import asyncio
from math import isqrt

from database import database_url
from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler


class CountPrimes(Message):
    below: int
    parts: int


class CountRange(Message):
    start: int
    stop: int


class RangeCounted(Message):
    primes: int


class Tally(BaseModel):
    expected: int = 0
    parts: int = 0
    primes: int = 0


class PrimeTally(Agent[Tally], per="task"):
    """It has state, so each task's messages reach it one at a time. It needs no lock."""

    @handler
    async def split(self, message: CountPrimes, ctx: Context) -> None:
        # The parts and the state commit together: after a crash there are all of them, or none.
        self.state.expected = message.parts
        for n in range(message.parts):
            start, stop = (message.below * edge // message.parts for edge in (n, n + 1))
            ctx.publish(CountRange(start=start, stop=stop))

    @handler
    async def join(self, message: RangeCounted, ctx: Context) -> None:
        # Each message commits once here, so plain addition is safe.
        self.state.parts += 1
        self.state.primes += message.primes
        if self.state.parts == self.state.expected:
            ctx.complete(self.state)


class PrimeCounter(Agent):
    """It has no state, so its deliveries run side by side on every worker. A plain `def` runs in a thread."""

    @handler
    def count(self, message: CountRange, ctx: Context) -> None:
        candidates = set(range(max(message.start, 2), message.stop))
        for factor in range(2, isqrt(message.stop) + 1):
            first = max(factor * factor, message.start + -message.start % factor)
            candidates.difference_update(range(first, message.stop, factor))
        ctx.publish(RangeCounted(primes=len(candidates)))


async def main() -> None:
    job = CountPrimes(below=1_000_000, parts=1_000)
    async with Bus(database_url(), agents=[PrimeTally, PrimeCounter]) as bus:
        await bus.migrate()
        task = await bus.start(job)
        await bus.run(until=task)
        tally = await task.result(returns=Tally)
    print(f"Task {task.id} found {tally.primes:,} primes below {job.below:,}, in {tally.parts:,} parts.")


if __name__ == "__main__":
    asyncio.run(main())
