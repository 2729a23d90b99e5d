"""PgQueuer on asyncpg, with its default (fully logged) tables."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from peers.base import BasePeer, Body, Config


class Peer(BasePeer):
    packages = ("pgqueuer", "asyncpg")
    settings: ClassVar[Config] = {"batch_size": 100, "pool": 8}  # pool=0: one plain connection
    overrides: ClassVar[Mapping[str, Config]] = {
        **{workload: {"pool": 0} for workload in ("publish_one", "latency", "chain")},
        **{workload: {"batch_size": 300} for workload in ("drain", "drain_5x", "drain_5x_held")},
    }
    pending_sql = "SELECT count(*) FROM pgqueuer"
    drain_size = 30_000

    async def install(self) -> None:
        conn = await asyncpg.connect(self.dsn)
        queries = Queries(AsyncpgDriver(conn))
        await queries.install()
        await queries.optimize_autovacuum()
        await conn.close()

    async def open(self) -> None:
        if size := self.config["pool"]:
            self.db: Any = await asyncpg.create_pool(self.dsn, min_size=size, max_size=size)
            self.queries = Queries(AsyncpgPoolDriver(self.db))
        else:
            self.db = await asyncpg.connect(self.dsn)
            self.queries = Queries(AsyncpgDriver(self.db))

    async def close(self) -> None:
        await self.db.close()

    async def publish(self, message: Body) -> None:
        await self.queries.enqueue("bench", json.dumps(message).encode())

    async def publish_batch(self, messages: list[Body]) -> None:
        payloads = [json.dumps(m).encode() for m in messages]
        await self.queries.enqueue(["bench"] * len(payloads), payloads, [0] * len(payloads))

    async def work(self) -> None:
        manager = QueueManager(self.queries)

        @manager.entrypoint("bench")
        async def bench(job: Any) -> None:
            await self.handle(json.loads(job.payload))

        await manager.run(**self.worker_options("batch_size"))
