"""What is timed. The runner publishes, and one separate process works."""

import asyncio
import itertools
import json
import math
import os
from asyncio.subprocess import PIPE
from contextlib import AsyncExitStack
from time import monotonic
from typing import Any

import asyncpg
from report import check
from scratch import python

from peers.base import BasePeer, Body
from peers.worker import SPEC, Worker

Figures = dict[str, float | None]

PUBLISH_SECONDS = 2
RECOVERY_CAP = 45
WORKLOADS = (
    *("drain", "drain_5x", "drain_5x_held", "publish_one", "publish_32", "publish_batch"),
    *("latency", "chain", "chains", "steps", "recovery"),
)


def message(number: int, **fields: Any) -> Body:
    return {"id": number, "body": "x" * 176, **fields}


class Run:
    """One workload against one peer in one scratch database. `scale` shrinks it, for a quick check."""

    def __init__(
        self, name: str, peer: BasePeer, db: "asyncpg.Connection[Any]", processes: AsyncExitStack, scale: float
    ) -> None:
        self.name, self.peer, self.db, self.processes, self.scale = name, peer, db, processes, scale

    def sized(self, count: int) -> int:
        return math.ceil(count * self.scale)

    async def worker(self, expected: int, settle: bool = True) -> Worker:
        spec = {"peer": self.name, "dsn": self.peer.dsn, "config": self.peer.config, "expected": expected}
        process = python("-m", "peers.worker", stdin=PIPE, stdout=PIPE, env=os.environ | {SPEC: json.dumps(spec)})
        worker = Worker(await self.processes.enter_async_context(process))
        await worker.expect("ready")
        if settle:
            await asyncio.sleep(self.peer.settle_seconds)
        return worker

    async def finish(self, worker: Worker, sent: int) -> dict[str, Any]:
        """Waits until the database shows no unfinished message, then checks the counts."""
        await worker.expect("full")
        while await self.db.fetchval(self.peer.pending_sql):
            await asyncio.sleep(0.01)
        done = monotonic()
        report = await worker.report()
        check("Handled, and distinct among them", (report["handled"], report["unique"]), (sent, sent))
        return {**report, "done": done}

    async def drain(self, times: int = 1) -> Figures:
        count = times * self.sized(self.peer.config.get("drain_size", self.peer.drain_size))
        for first in range(0, count, 1000):
            await self.peer.publish_batch([message(n) for n in range(first, min(first + 1000, count))])
        await self.db.execute("ANALYZE")
        report = await self.finish(await self.worker(count, settle=False), count)
        seconds = report["done"] - report["first"]
        return {"n": count, "seconds": seconds, "msgs_per_s": count / seconds}

    async def drain_5x(self) -> Figures:
        return await self.drain(times=5)

    async def drain_5x_held(self) -> Figures:
        """An old snapshot, as a report or pg_dump holds one, keeps every dead row from being cleaned."""
        reader = await asyncpg.connect(self.peer.dsn)
        try:
            await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            return await self.drain(times=5)
        finally:
            await reader.close()

    async def publish_rate(self, tasks: int, batch: int = 0) -> Figures:
        numbers = itertools.count()

        async def publisher(until: float) -> int:
            sent = 0
            while monotonic() < until:
                if batch:
                    await self.peer.publish_batch([message(next(numbers)) for _ in range(batch)])
                else:
                    await self.peer.publish(message(next(numbers)))
                sent += batch or 1
            return sent

        async def burst(seconds: float) -> int:
            until = monotonic() + seconds
            return sum(await asyncio.gather(*(publisher(until) for _ in range(tasks))))

        warm_up = await burst(0.2)
        start = monotonic()
        count = await burst(max(PUBLISH_SECONDS * self.scale, 0.2))
        seconds = monotonic() - start
        check("Stored messages", await self.db.fetchval(self.peer.pending_sql), warm_up + count)
        return {"n": count, "msgs_per_s": count / seconds}

    async def publish_one(self) -> Figures:
        return await self.publish_rate(1)

    async def publish_32(self) -> Figures:
        return await self.publish_rate(32)

    async def publish_batch(self) -> Figures:
        return await self.publish_rate(1, batch=1000)

    async def latency(self) -> Figures:
        warm_up, count = 20, self.sized(200)
        worker = await self.worker(warm_up + count)

        async def send(number: int) -> None:
            await self.peer.publish(message(number, sent=monotonic() if number >= warm_up else None))

        start = monotonic()
        async with asyncio.TaskGroup() as group:
            for number in range(warm_up + count):
                await asyncio.sleep(start + number * 0.01 - monotonic())
                group.create_task(send(number))
        delays = sorted((await self.finish(worker, warm_up + count))["delays"])
        return {"n": count, **{f"p{p}_ms": 1000 * delays[math.ceil(count * p / 100) - 1] for p in (50, 99)}}

    async def chain(self) -> Figures:
        hops = self.sized(300)
        worker = await self.worker(hops + 1)
        await self.peer.publish(message(0, hops=hops))
        report = await self.finish(worker, hops + 1)
        return {"n": hops, "ms_per_hop": 1000 * (report["last"] - report["first"]) / hops}

    async def chains(self) -> Figures:
        width, hops = self.sized(200), 20
        count = width * hops
        worker = await self.worker(count)
        await self.peer.publish_batch([message(n, hops=hops - 1) for n in range(width)])
        report = await self.finish(worker, count)
        return {"n": count, "hops_per_s": count / (report["done"] - report["first"])}

    async def steps(self) -> Figures:
        width, steps = self.sized(200), 20
        worker = await self.worker(width)
        await self.peer.publish_batch([message(n, steps=steps) for n in range(width)])
        report = await self.finish(worker, width)
        return {"n": width * steps, "steps_per_s": width * steps / (report["done"] - report["first"])}

    async def recovery(self) -> Figures:
        workers = await asyncio.gather(self.worker(1), self.worker(1))
        waits = {asyncio.create_task(worker.expect("full")): worker for worker in workers}
        await self.peer.publish(message(0, sleep=60))
        (holder,), (survivor,) = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        holder.result()
        await asyncio.sleep(1)
        if survivor.done():
            raise RuntimeError("Both workers ran the message.")
        killed = monotonic()
        await waits[holder].kill()
        try:
            await asyncio.wait_for(survivor, RECOVERY_CAP)
        except TimeoutError:
            return {"recovery_s": None, "cap_s": RECOVERY_CAP}
        return {"recovery_s": monotonic() - killed}
