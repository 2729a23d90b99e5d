"""The faults. Each picks a victim, harms it, undoes what can be undone, and counts itself if it landed."""

import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from random import Random
from time import monotonic

from postbus._db.database import Database
from postbus._tools.chaos.crew import Crew, KeeperLine, Member
from postbus._tools.chaos.proxy import Route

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

# The eldest is spared while it is young. Were all killed within seconds, none would live to take over.
_AT_WORK = """
SELECT pid, EXISTS (SELECT FROM postbus._deliveries d WHERE d.state = 'running' AND d.worker = w.worker)
FROM postbus.workers w
WHERE started_at > (SELECT min(started_at) FROM postbus.workers) OR started_at < now() - interval '10s'
"""
_IS_LISTED = "SELECT EXISTS (SELECT FROM postbus._workers WHERE pid = $1)"
# The name of the database is what keeps this away from everyone else on the server.
_TERMINATE = """
WITH victims AS MATERIALIZED (
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = $1 AND usename = session_user
    ORDER BY md5(pid::text) LIMIT $2
)
SELECT count(*) FILTER (WHERE pg_terminate_backend(pid)) FROM victims
"""
_TAKEOVER_PATIENCE = 30.0


class Faults:
    def __init__(self, crew: Crew, routes: dict[str, Route], keeper: KeeperLine, db: Database) -> None:
        self.counts = Counter(dict.fromkeys(KINDS, 0))
        self._crew = crew
        self._routes = routes
        self._keeper = keeper
        self._db = db
        self._taken_routes: set[str] = set()
        self._long_absence = asyncio.Lock()

    @property
    def deck(self) -> list[Fault]:
        """All but those that keep a pace of their own."""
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
            await self._crew.kill(worker)
            self.counts["worker_kills"] += 1

    async def sigterm(self, chance: Random) -> None:
        async with self._worker(chance) as worker:
            await self._crew.terminate(worker)
            self.counts["worker_sigterms"] += 1

    async def freeze(self, chance: Random) -> None:
        async with self._worker(chance) as worker, self._frozen(worker):
            await asyncio.sleep(chance.uniform(0.1, 1.5))
            self.counts["worker_freezes"] += 1

    async def freeze_past_takeover(self, chance: Random) -> None:
        """The worker wakes with finished work that is no longer its own. With no connections, it is evicted soon."""
        if self._long_absence.locked():
            return
        async with self._long_absence, self._worker(chance) as worker, self._witness(chance), self._frozen(worker):
            await self._db.value(_TERMINATE, worker.name, None)
            await self._count_takeover(worker, chance)

    async def go_missing(self, chance: Random) -> None:
        """Frozen or cut off with every connection open, which takes the others some twenty seconds to act on."""
        async with self._long_absence, self._worker(chance) as worker, self._witness(chance):
            if chance.random() < 0.5:
                async with self._frozen(worker):
                    await self._count_takeover(worker, chance)
            else:
                async with self._route(chance, [worker]) as route:
                    route.is_silent = True
                    await self._is_taken_over(worker, chance)
                    self.counts["silences"] += 1

    async def kill_publisher(self, chance: Random) -> None:
        async with self._connected(chance, self._crew.publishers) as publisher:
            await self._crew.kill(publisher)
            self.counts["publisher_kills"] += 1

    async def terminate_connections(self, chance: Random) -> None:
        async with self._connected(chance) as member:
            terminated = await self._db.value(_TERMINATE, member.name, chance.randint(1, 8))
            self.counts["terminated_connections"] += terminated

    async def drop_connections(self, chance: Random) -> None:
        async with self._route(chance) as route:
            route.is_refusing = True
            self.counts["dropped_connections"] += route.cut()
            await asyncio.sleep(chance.choice((0, chance.uniform(0, 1))))

    async def delay(self, chance: Random) -> None:
        async with self._route(chance) as route:
            route.delay = chance.uniform(0.02, 0.3)
            await asyncio.sleep(chance.uniform(0.5, 1.5))
            self.counts["delays"] += 1

    async def silence(self, chance: Random) -> None:
        async with self._route(chance) as route:
            route.is_silent = True
            await asyncio.sleep(chance.uniform(0.2, 2))
            self.counts["silences"] += 1

    async def swallow_answers(self, chance: Random) -> None:
        async with self._route(chance) as route:
            links = list(route.links)
            for link in links:
                link.requests_until_loss = chance.randint(1, 6)
            await asyncio.sleep(1)
            for link in links:
                link.requests_until_loss = None
            self.counts["swallowed_answers"] += sum(link.has_lost_answer for link in links)

    async def crash_postgres(self, chance: Random) -> None:
        if await self._keeper.call("crash_server"):
            self.counts["postgres_crashes"] += 1
        await asyncio.sleep(chance.uniform(0, 0.5))
        await self._keeper.call("start_server")

    @asynccontextmanager
    async def _worker(self, chance: Random) -> AsyncIterator[Member]:
        """Takes a worker that has joined the bus and that no other fault has. One in mid-handler, if one shows."""
        draw, choosy_until = chance.random(), monotonic() + 0.3
        while True:
            is_busy = {pid: busy for pid, busy in await self._db.fetch(_AT_WORK)}  # noqa: C416
            free = [worker for worker in self._crew.workers if worker.pid in is_busy and not worker.is_taken]
            busy = [worker for worker in free if is_busy[worker.pid]]
            if candidates := busy or (free if monotonic() > choosy_until else []):
                break
            await asyncio.sleep(0.05)
        worker = candidates[int(draw * len(candidates))]
        worker.is_taken = True
        try:
            yield worker
        finally:
            worker.is_taken = False

    @asynccontextmanager
    async def _witness(self, chance: Random) -> AsyncIterator[None]:
        """Spares one worker. A takeover needs one that watches, undisturbed, for long enough."""
        async with self._worker(chance) as worker, self._connected(chance, [worker]):
            yield

    @asynccontextmanager
    async def _frozen(self, worker: Member) -> AsyncIterator[None]:
        await self._crew.send(worker, signal.SIGSTOP)
        try:
            yield
        finally:
            await self._crew.send(worker, signal.SIGCONT)

    @asynccontextmanager
    async def _connected(self, chance: Random, among: list[Member] | None = None) -> AsyncIterator[Member]:
        """Takes the connections of a member that has some, and whose route no other fault has."""
        draw, members = chance.random(), among or self._crew.everyone
        while True:
            free = [member for member in members if member.name not in self._taken_routes]
            if candidates := [m for m in free if m.pid and self._routes[m.name].links]:
                break
            await asyncio.sleep(0.05)
        member = candidates[int(draw * len(candidates))]
        self._taken_routes.add(member.name)
        try:
            yield member
        finally:
            self._taken_routes.remove(member.name)

    @asynccontextmanager
    async def _route(self, chance: Random, among: list[Member] | None = None) -> AsyncIterator[Route]:
        """The same, and mends the route afterwards."""
        async with self._connected(chance, among) as member:
            route = self._routes[member.name]
            try:
                yield route
            finally:
                route.delay, route.is_refusing, route.is_silent = 0, False, False

    async def _count_takeover(self, worker: Member, chance: Random) -> None:
        kind = "freezes_past_takeover" if await self._is_taken_over(worker, chance) else "worker_freezes"
        self.counts[kind] += 1

    async def _is_taken_over(self, worker: Member, chance: Random) -> bool:
        """Waits for that, and then a moment, so that the worker comes back at any point of its successor's run."""
        moment, give_up_at = chance.uniform(0, 0.3), monotonic() + _TAKEOVER_PATIENCE
        while await self._db.value(_IS_LISTED, worker.pid):
            if monotonic() > give_up_at:
                return False
            await asyncio.sleep(0.1)
        await asyncio.sleep(moment)
        return True
