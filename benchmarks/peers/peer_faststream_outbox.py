"""faststream-outbox on SQLAlchemy Core and asyncpg, with per-message logging off."""

import asyncio
from typing import ClassVar

from faststream_outbox import OutboxBroker, make_outbox_table, outbox_autovacuum_ddl
from sqlalchemy import MetaData, make_url, text
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from peers.base import BasePeer, Body, Config

TABLE = make_outbox_table(MetaData(), table_name="outbox")


class Peer(BasePeer):
    packages = ("faststream-outbox", "faststream", "sqlalchemy", "asyncpg")
    settings: ClassVar[Config] = {
        "max_workers": 2,
        "fetch_batch_size": 500,
        "terminal_flush_batch_size": 100,
        "pool": 8,
    }
    pending_sql = "SELECT count(*) FROM outbox"
    drain_size = 15_000

    def new_engine(self) -> AsyncEngine:
        size = self.config["pool"] + (self.config["max_workers"] + 1 if self.is_worker else 0)
        url = make_url(self.dsn).set(drivername="postgresql+asyncpg")
        return create_async_engine(url, pool_size=size, max_overflow=0)

    async def install(self) -> None:
        engine = self.new_engine()
        async with engine.begin() as conn:
            await conn.run_sync(TABLE.metadata.create_all)
            await conn.execute(text(outbox_autovacuum_ddl("outbox")))
        await engine.dispose()

    async def open(self) -> None:
        self.engine = self.new_engine()
        self.broker = OutboxBroker(self.engine, outbox_table=TABLE, logger=None)

    async def close(self) -> None:
        await self.engine.dispose()

    async def publish(self, message: Body) -> None:
        async with self.engine.begin() as conn:
            await self.broker.publish(message, queue="bench", session=conn)

    async def publish_batch(self, messages: list[Body]) -> None:
        async with self.engine.begin() as conn:
            await self.broker.publish_batch(*messages, queue="bench", session=conn)

    async def work(self) -> None:
        options = self.worker_options("max_workers", "fetch_batch_size", "terminal_flush_batch_size")

        @self.broker.subscriber("bench", **options)
        async def bench(body: dict) -> None:  # type: ignore[type-arg]  # typed values would be validated
            await self.handle(body)

        await self.broker.start()
        await asyncio.Event().wait()
