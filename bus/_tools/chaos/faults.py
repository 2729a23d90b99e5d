"""The faults. Each picks a victim, harms it, undoes what can be undone, and is counted if it took effect."""

import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from random import Random
from time import monotonic

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._tools.chaos.network import Proxy
from postbus._tools.chaos.processes import Processes, Slot
from postbus._tools.chaos.scratch import Scratch
from postbus._tools.chaos.supervisor import Supervisor

sql = Statements(__file__)

Fault = Callable[[Random], Awaitable[None]]

KINDS = (
    "worker_kills",
    "worker_sigterms",
    "worker_freezes",
    "freezes_past_takeover",
    "publisher_kills",
    "terminated_connections",
    "dropped_connections",
    "delays",
    "silences",
    "swallowed_answers",
    "postgres_crashes",
)

_TAKEOVER_TIMEOUT = 30.0


class Faults:
    def __init__(self, processes: Processes, supervisor: Supervisor, db: Database) -> None:
        self.counts = Counter(dict.fromkeys(KINDS, 0))
        self._processes = processes
        self._supervisor = supervisor
        self._db = db
        self._takeover = asyncio.Lock()  # one worker at a time is away until it is taken over

    @property
    def unscheduled(self) -> list[Fault]:
        """All faults but those that the trial spreads over its duration."""
        return [
            self.sigterm,
            self.freeze,
            self.freeze_past_takeover,
            self.kill_publisher,
            self.terminate_connections,
            self.drop_connections,
            self.delay,
            self.silence,
            self.swallow_answers,
        ]

    async def kill_worker(self, chance: Random) -> None:
        async with self._worker(chance) as worker:
            await worker.end(signal.SIGKILL)
            self.counts["worker_kills"] += 1

    async def sigterm(self, chance: Random) -> None:
        async with self._worker(chance) as worker:
            await self._processes.terminate(worker)
            self.counts["worker_sigterms"] += 1

    async def freeze(self, chance: Random) -> None:
        async with self._worker(chance) as worker, self._frozen(worker):
            await asyncio.sleep(chance.uniform(0.1, 1.5))
            self.counts["worker_freezes"] += 1

    async def freeze_past_takeover(self, chance: Random) -> None:
        """The worker wakes with finished work that is no longer its own. With no connections, it is evicted soon."""
        if self._takeover.locked():
            return
        async with self._takeover, self._worker(chance) as worker, self._spare_one(chance), self._frozen(worker):
            await self._db.value(sql.terminate_connections, worker.name, None)
            await self._count_takeover(worker, chance)

    async def isolate_past_takeover(self, chance: Random) -> None:
        """The worker is frozen or cut off with every connection open, so the others act only after some 20 s."""
        async with self._takeover, self._worker(chance) as worker, self._spare_one(chance):
            if chance.random() < 0.5:
                async with self._frozen(worker):
                    await self._count_takeover(worker, chance)
            else:
                async with self._proxy(chance, [worker]) as proxy:
                    proxy.freeze()
                    await self._is_taken_over(worker, chance)
                    self.counts["silences"] += 1

    async def kill_publisher(self, chance: Random) -> None:
        async with self._connected(chance, self._processes.publishers) as publisher:
            await publisher.end(signal.SIGKILL)
            self.counts["publisher_kills"] += 1

    async def terminate_connections(self, chance: Random) -> None:
        async with self._connected(chance) as slot:
            terminated = await self._db.value(sql.terminate_connections, slot.name, chance.randint(1, 8))
            self.counts["terminated_connections"] += terminated

    async def drop_connections(self, chance: Random) -> None:
        async with self._proxy(chance) as proxy:
            self.counts["dropped_connections"] += len(proxy.links)
            proxy.refuse()
            await asyncio.sleep(chance.choice((0, chance.uniform(0, 1))))

    async def delay(self, chance: Random) -> None:
        async with self._proxy(chance) as proxy:
            proxy.delay = chance.uniform(0.02, 0.3)
            await asyncio.sleep(chance.uniform(0.5, 1.5))
            self.counts["delays"] += 1

    async def silence(self, chance: Random) -> None:
        async with self._proxy(chance) as proxy:
            proxy.freeze()
            await asyncio.sleep(chance.uniform(0.2, 2))
            self.counts["silences"] += 1

    async def swallow_answers(self, chance: Random) -> None:
        async with self._proxy(chance) as proxy:
            proxy.lost_answers = 0
            proxy.requests_until_loss = {link: chance.randint(1, 6) for link in proxy.links}
            await asyncio.sleep(1)
            self.counts["swallowed_answers"] += proxy.lost_answers

    async def crash_postgres(self, chance: Random) -> None:
        if await self._supervisor.call(Scratch.crash_postgres):
            self.counts["postgres_crashes"] += 1
        await asyncio.sleep(chance.uniform(0, 0.5))
        await self._supervisor.call(Scratch.start_postgres)

    @asynccontextmanager
    async def _worker(self, chance: Random) -> AsyncIterator[Slot]:
        """Takes a worker that has joined the bus and that no other fault has, if possible one in mid-handler."""
        draw, wants_busy_until = chance.random(), monotonic() + 0.3
        while True:
            is_busy = {row["pid"]: row["is_busy"] for row in await self._db.fetch(sql.workers_to_harm)}
            free = [slot for slot in self._processes.workers if slot.pid in is_busy and not slot.process_has_fault]
            busy = [worker for worker in free if is_busy[worker.pid]]
            if candidates := busy or (free if monotonic() > wants_busy_until else []):
                break
            await asyncio.sleep(0.05)
        worker = candidates[int(draw * len(candidates))]
        worker.process_has_fault = True
        try:
            yield worker
        finally:
            worker.process_has_fault = False

    @asynccontextmanager
    async def _spare_one(self, chance: Random) -> AsyncIterator[None]:
        """Keeps faults from one worker. A takeover needs a worker that watches, undisturbed, for long enough."""
        async with self._worker(chance) as worker, self._connected(chance, [worker]):
            yield

    @asynccontextmanager
    async def _frozen(self, worker: Slot) -> AsyncIterator[None]:
        worker.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            worker.send_signal(signal.SIGCONT)

    @asynccontextmanager
    async def _connected(self, chance: Random, among: list[Slot] | None = None) -> AsyncIterator[Slot]:
        """Takes a worker or publisher that has connections, and whose network no other fault has."""
        draw, slots = chance.random(), among or self._processes.slots
        while not (free := [slot for slot in slots if slot.pid and slot.proxy.links and not slot.network_has_fault]):
            await asyncio.sleep(0.05)
        slot = free[int(draw * len(free))]
        slot.network_has_fault = True
        try:
            yield slot
        finally:
            slot.network_has_fault = False

    @asynccontextmanager
    async def _proxy(self, chance: Random, among: list[Slot] | None = None) -> AsyncIterator[Proxy]:
        """Yields the proxy of a slot that `_connected` took, and ends the proxy's faults afterwards."""
        async with self._connected(chance, among) as slot:
            try:
                yield slot.proxy
            finally:
                slot.proxy.delay, slot.proxy.requests_until_loss = 0, {}
                slot.proxy.accept()
                slot.proxy.thaw()

    async def _count_takeover(self, worker: Slot, chance: Random) -> None:
        kind = "freezes_past_takeover" if await self._is_taken_over(worker, chance) else "worker_freezes"
        self.counts[kind] += 1

    async def _is_taken_over(self, worker: Slot, chance: Random) -> bool:
        """Waits for the takeover and a moment more, so that the worker returns at any point of its successor's run."""
        moment, give_up_at = chance.uniform(0, 0.3), monotonic() + _TAKEOVER_TIMEOUT
        while await self._db.value(sql.is_worker_listed, worker.pid):
            if monotonic() > give_up_at:
                return False
            await asyncio.sleep(0.1)
        await asyncio.sleep(moment)
        return True
