"""DBOS queues: one workflow per message. OTLP is off and no Conductor key is given."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from dbos import DBOS, DBOSClient, run_dbos_database_migrations
from sqlalchemy import create_engine, make_url

from peers.base import BasePeer, Body, Config

TARGET = {"queue_name": "bench", "workflow_name": "bench"}


class Peer(BasePeer):
    packages = ("dbos", "sqlalchemy", "psycopg")
    settings: ClassVar[Config] = {"worker_concurrency": None, "polling_interval_sec": 0.01, "pool": 8}
    overrides: ClassVar[Mapping[str, Config]] = {
        workload: {"polling_interval_sec": 0.001} for workload in ("latency", "chain")
    }
    pending_sql = "SELECT count(*) FROM dbos.workflow_status WHERE status <> 'SUCCESS'"
    drain_size = 2_500
    settle_seconds = 2.0

    async def install(self) -> None:
        await asyncio.to_thread(run_dbos_database_migrations, self.dsn)

    async def open(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
        url = make_url(self.dsn).set(drivername="postgresql+psycopg")
        self.engine = create_engine(url, pool_size=self.config["pool"], max_overflow=0)
        self.client = DBOSClient(system_database_engine=self.engine)

    async def close(self) -> None:
        self.client.destroy()
        self.engine.dispose()

    async def publish(self, message: Body) -> None:
        await self.client.enqueue_async(TARGET, message)

    async def publish_batch(self, messages: list[Body]) -> None:
        def enqueue_all() -> None:  # queues have no batch API
            with self.engine.begin() as conn:
                for message in messages:
                    self.client.enqueue_in_transaction(conn, TARGET, message)

        await asyncio.to_thread(enqueue_all)

    def define(self) -> None:
        """The workflow is a plain function, which DBOS runs in a thread."""

        @DBOS.step()
        def no_op() -> int:
            return 1

        @DBOS.workflow(name="bench")
        def bench(message: Body) -> None:
            reply = self.record(message)
            if "sleep" in message:
                time.sleep(message["sleep"])
            for _ in range(message.get("steps", 0)):
                no_op()
            if reply:
                DBOS.enqueue_workflow("bench", bench, reply)
                DBOS.wake_queue("bench")

    async def work(self) -> None:
        DBOS(
            config={
                "name": "bench",
                "system_database_url": self.dsn,
                "sys_db_pool_size": self.config["pool"],
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        self.define()
        DBOS.launch()
        options = self.worker_options("worker_concurrency", "polling_interval_sec")
        await DBOS.register_queue_async("bench", **options)
        await asyncio.Event().wait()
