"""Steady work for a scene's workers, and the proof that each piece of it took effect once and in order."""

import asyncio
from contextlib import asynccontextmanager

from postbus import Bus
from tests.apps.scripted import Errand
from tests.support import until

KEYS = 5
_BACKLOG = 100


class Traffic:
    def __init__(self, scene, bus):
        self._scene = scene
        self._bus = bus
        self.published = []
        self.is_ending = False
        self.task = asyncio.create_task(self._publish())

    async def _publish(self):
        while not self.is_ending:
            n = len(self.published)
            errand = Errand(name=f"{n:05}", script="insert publish" if n % 2 else "step publish")
            await self._bus.publish(errand, key=f"k{n % KEYS}")
            self.published.append(errand.name)
            if n % 20 == 0:
                await until(lambda n=n: self.is_ending or n - len(self._scene.noted("ended")) < _BACKLOG, 120)

    async def flows(self, count=40):
        """Waits until that many more messages are published, and as many handlers have run."""
        published, ended = len(self.published) + count, len(self._scene.noted("ended")) + count
        await until(lambda: self.task.done() or len(self.published) >= published, 90)
        if self.task.done():
            self.task.result()
        await self._scene.until_noted("ended", times=ended, timeout=90)


@asynccontextmanager
async def traffic(scene, dsn):
    """Publishes through `dsn` during the block. Afterwards all is handled, and no attempt was charged."""
    async with Bus(dsn) as bus:
        flow = Traffic(scene, bus)
        try:
            await flow.flows()
            yield flow
            await flow.flows()
            flow.is_ending = True
            await flow.task
        finally:
            flow.task.cancel()
    await scene.at_rest(90)

    names = flow.published
    assert await scene.sql.rows("SELECT message_id, error FROM postbus.failures WHERE NOT crashed") == []
    assert [await scene.book(f"k{n}") for n in range(KEYS)] == [names[n::KEYS] for n in range(KEYS)]
    assert [name for name, _ in await scene.receipts() if name.isdigit()] == names
    assert [name for name, _ in await scene.ledger() if name.isdigit()] == names[1::2]


async def survives_a_kill(scene, dsn):
    """Two workers and a publisher use `dsn`. One dies in mid-job, with a step stored and its own SQL uncommitted."""
    first = await scene.worker(dsn=dsn)
    await scene.errand("job", "step deposit publish pause")
    await scene.until_noted("paused", "job")
    second = await scene.worker(dsn=dsn)

    async with traffic(scene, dsn):
        first.kill()
        await scene.until_noted("paused", "job", times=2, timeout=90)
        scene.release()

    assert scene.noted("paid", "job") == [first.pid]
    assert [pid for name, pid in await scene.receipts() if name == "job"] == [second.pid]
    assert await scene.sql.value("SELECT balance FROM account") == 1
