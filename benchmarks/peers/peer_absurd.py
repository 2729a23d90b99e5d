"""Absurd. A client owns one connection, so the process runs several clients."""

import asyncio
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

from absurd_sdk import AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL
from psycopg import AsyncConnection

from peers.base import BasePeer, Body, Config


async def no_op() -> int:
    return 1


class Peer(BasePeer):
    packages = ("absurd-sdk", "absurdctl", "psycopg")
    settings: ClassVar[Config] = {"clients": 4, "concurrency": 50, "poll_interval": 0.005}
    overrides: ClassVar[Mapping[str, Config]] = {
        workload: {"clients": 1, "poll_interval": 0.001} for workload in ("latency", "chain")
    }
    pending_sql = "SELECT count(*) FROM absurd.t_bench WHERE state <> 'completed'"
    drain_size = 4_000

    async def install(self) -> None:
        async with await AsyncConnection.connect(self.dsn, autocommit=True) as conn:
            await conn.execute(BUNDLED_SCHEMA_SQL)
            await AsyncAbsurd(conn, queue_name="bench").create_queue()

    async def open(self) -> None:
        self.conns = [await AsyncConnection.connect(self.dsn, autocommit=True) for _ in range(self.config["clients"])]
        self.clients = [AsyncAbsurd(conn, queue_name="bench") for conn in self.conns]
        self.rotation = itertools.cycle(self.clients)
        for client in self.clients:
            client.register_task("bench")(self.task)

    async def task(self, message: Body, context: Any) -> None:
        await self.handle(message)
        for number in range(message.get("steps", 0)):
            await context.step(f"step{number}", no_op)

    async def close(self) -> None:
        for conn in self.conns:
            await conn.close()

    async def publish(self, message: Body) -> None:
        await next(self.rotation).spawn("bench", message)

    async def publish_batch(self, messages: list[Body]) -> None:
        async with self.conns[0].transaction():  # there is no batch API
            for message in messages:
                await self.clients[0].spawn("bench", message)

    async def work(self) -> None:
        options = self.worker_options("concurrency", "poll_interval")
        await asyncio.gather(*(client.start_worker(**options) for client in self.clients))
