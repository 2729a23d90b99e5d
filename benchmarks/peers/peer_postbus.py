"""Postbus through its public API, with an agent that has no state."""

import asyncio
from typing import Any, ClassVar

from peers.base import BasePeer, Body, Config
from postbus import Agent, Bus, Context, Message, handler


class Work(Message):
    id: int
    body: str
    hops: int = 0
    steps: int = 0
    sleep: float = 0
    sent: float | None = None


async def no_op() -> int:
    return 1


class Peer(BasePeer):
    packages = ("postbus", "sqlalchemy", "asyncpg")
    settings: ClassVar[Config] = {"concurrency": 500}
    pending_sql = "SELECT count(*) FROM postbus.pending"
    drain_size = 30_000

    def agent(self) -> type[Agent[Any]]:
        peer = self

        class Bench(Agent):
            @handler
            async def on_work(self, message: Work, ctx: Context) -> None:
                await peer.handle_work(message, ctx)

        return Bench

    async def handle_work(self, message: Work, ctx: Context) -> None:
        reply = self.record(vars(message))
        if message.sleep:
            await asyncio.sleep(message.sleep)
        for number in range(message.steps):
            await ctx.step(f"step{number}", no_op)
        if reply:
            ctx.send(Work(**reply), to="Bench")

    async def install(self) -> None:
        await Bus(self.dsn).migrate()

    async def open(self) -> None:
        self.bus = Bus(self.dsn, agents=[self.agent()], **self.worker_options("concurrency"))
        await self.bus.__aenter__()

    async def close(self) -> None:
        await self.bus.__aexit__(None, None, None)

    async def publish(self, message: Body) -> None:
        await self.bus.publish(Work(**message), key=str(message["id"]))

    async def publish_batch(self, messages: list[Body]) -> None:
        await self.bus.publish_many([Work(**m) for m in messages], key=lambda work: str(work.id))

    async def work(self) -> None:
        await self.bus.run()
