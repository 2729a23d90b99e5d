"""Oban (open-source edition). Metrics broadcasting stays off."""

import asyncio
from typing import Any, ClassVar

from oban import Oban, schema, worker

from peers.base import BasePeer, Body, Config


class Peer(BasePeer):
    packages = ("oban", "psycopg")
    settings: ClassVar[Config] = {"limit": 200, "debounce_interval": 0.005, "pool": 8}
    pending_sql = "SELECT count(*) FROM oban_jobs WHERE state <> 'completed'"
    drain_size = 7_000

    async def install(self) -> None:
        pool = await Oban.create_pool(self.dsn)
        await schema.install(pool)
        await pool.close()

    async def open(self) -> None:
        size = self.config["pool"]
        self.pool = await Oban.create_pool(self.dsn, min_size=size, max_size=size)
        queues = {"default": self.worker_options("limit", "debounce_interval")} if self.is_worker else None
        self.oban = Oban(pool=self.pool, queues=queues, metrics=False)
        handle = self.handle

        @worker(queue="default")
        class Bench:
            async def process(self, job: Any) -> None:
                await handle(job.args)

        self.new_job = Bench.new  # type: ignore[attr-defined]  # the decorator adds it

    async def close(self) -> None:
        await self.pool.close()

    async def publish(self, message: Body) -> None:
        await self.oban.enqueue(self.new_job(message))

    async def publish_batch(self, messages: list[Body]) -> None:
        await self.oban.enqueue_many([self.new_job(m) for m in messages])

    async def work(self) -> None:
        async with self.oban:
            await asyncio.Event().wait()
