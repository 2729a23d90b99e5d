"""The worker's loop. Each exchange with Postgres commits all that its runs did since the last, and claims new work."""

import asyncio
import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import asyncpg

from postbus._db.database import Database, Evicted, NoAnswer, StatementCancelled, is_transient, retrying_transient
from postbus._db.statements import Statements
from postbus._engine.background import Background
from postbus._engine.claims import POLL, Claims
from postbus._engine.commits import MAX_BATCH, Commits, Identity
from postbus._engine.connections import Connections
from postbus._engine.heartbeat import Heartbeat
from postbus._engine.resources import Replayer, Resources
from postbus._engine.run import Run
from postbus._engine.slots import Slots
from postbus._engine.tuning.sharing import Sharing
from postbus._engine.tuning.side_commits import SideCommits
from postbus._engine.tuning.split_batches import BatchSplitter
from postbus._model.declaration import Declaration
from postbus._model.errors import Conflict, DatabaseUnavailable, PostbusError
from postbus._model.rows import Claimed, CommitNotes

log = logging.getLogger("postbus")
sql = Statements(__file__)

_AT_ONCE = -1.0  # as a pause: the next exchange comes before the new handlers start


class Worker:
    """Hosts the agents named in `hosted`. `declared` has them, and any others that their handlers may ask."""

    def __init__(
        self,
        connections: Connections,
        declared: dict[str, Declaration],
        hosted: list[str],
        *,
        concurrency: int,
        max_sessions: int,
        replay: Replayer,
        version: str,
        retention: float | None = None,
        cuts_short: bool = False,
    ) -> None:
        self.connections = connections
        self.handles = {name: list(declared[name].routing.types) for name in hosted}
        self._declares = {name: declared[name].routing.subscriptions() for name in hosted}
        self.quiet = asyncio.Event()  # set while the worker holds nothing
        self.joined = asyncio.Event()
        self._db = Database(connections.dsn, 1, reports_loss=True)  # for the loop alone
        self._wake = asyncio.Event()
        self._slots = Slots(concurrency)
        self._commits = Commits(self._slots, self._wake)
        self._claims = Claims([declared[name] for name in hosted])
        # Half at a time, so that under a backlog one half runs while the database works on the other.
        self._claim_size = min(max(concurrency // 2, 16), MAX_BATCH)
        self._resources = Resources(
            connections=connections,
            declared=declared,
            retention=math.inf if retention is None else retention,
            background=Background(),
            max_sessions=max_sessions,
            replay=replay,
            store=self._commits.store,
            is_full=self._slots.is_full,
            lending_slot=self.lending_slot,
            version=version,
            cuts_short=cuts_short,
        )
        self._sharing = Sharing(self._claims.agents, self.look)
        self._splitter = BatchSplitter()
        self._side_commits = SideCommits(self._resources, self._commits, self._claims, self._wake)
        self._heartbeat = self._new_heartbeat()
        self._identity = Identity(self._heartbeat.name)
        self._must_recheck = False
        self._must_reconnect = False

    @property
    def runs(self) -> list[Run]:
        return list(self._slots.runs.values())

    def look(self, share: int | None = None) -> None:
        """Has the worker claim soon: its share of new mail, or all that it finds."""
        if not self._slots.is_full():
            self._claims.hear(share)
            self._wake.set()

    async def offer(self, handles: dict[str, list[str]]) -> None:
        """Claims these types, by agent, and no others from now on. Running handlers go on."""
        self.handles = handles
        self._claims.host([self._resources.declared[name] for name in handles])
        while not await self.connections.db.fetch(sql.set_handles, self._identity.name, json.dumps(handles)):
            if self._resources.draining:  # it has left, for good
                return
            await asyncio.sleep(0.01)  # the worker has yet to join
        self.look()

    @contextmanager
    def lending_slot(self) -> Iterator[None]:
        """Makes room for one more run, while a handler that cannot be suspended waits for another."""
        self._slots.size += 1
        self.look()
        try:
            yield
        finally:
            self._slots.size -= 1

    def drain(self) -> None:
        self._resources.draining = True
        self._wake.set()

    def hand_back(self) -> None:
        self.drain()
        self._slots.release_all()

    async def work(self) -> None:
        """Returns once the worker is draining and holds nothing."""
        await self._heartbeat.start(self.handles, self._declares)
        self.joined.set()
        log.info("Worker %s hosts %s.", self._identity.name, ", ".join(self.handles) or "no agents")
        self.connections.listener.add(self._sharing.hear)
        loop = asyncio.get_running_loop()
        while not (self._resources.draining and self._holds_nothing()):
            self._wake.clear()
            pause = await self._pass()
            if self._holds_nothing():
                self.quiet.set()
                if self._resources.draining:
                    break
            else:
                self.quiet.clear()
            if pause == _AT_ONCE:
                continue
            if self._commits.queue or pause <= 0:
                await asyncio.sleep(0)  # lets the new handlers start, and the quick ones join this commit
            else:
                timer = loop.call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    async def close(self) -> None:
        self.hand_back()
        self.connections.listener.remove(self._sharing.hear)
        self._sharing.close()
        self._resources.background.cancel()
        self._db.close()
        try:
            await self.connections.db.fetch_once(sql.sign_off, self._identity.name, deadline=3)
        except (PostbusError, asyncpg.PostgresError) as error:
            log.warning("Worker %s could not sign off, so a sweeper will evict it. %s", self._identity.name, error)
        finally:
            self._heartbeat.stop()
        await self._resources.close_sessions()
        await self._resources.close_kept()

    def _holds_nothing(self) -> bool:
        return not (self._slots.runs or self._slots.starting or self._commits.uncommitted)

    async def _pass(self) -> float:
        """One pass of the loop. Returns how long the loop may pause."""
        try:
            if self._must_reconnect:
                await retrying_transient(None)(self._reconnect)
            if self._must_recheck:
                await self._recheck()
            return await self._exchange()
        except (DatabaseUnavailable, Evicted) as error:
            log.warning("%s Reconnecting.", error)
            self._must_reconnect = True
            self._resources.outages += 1
            if isinstance(error, NoAnswer):  # the sessions' connections are likely as silent, and have no deadline
                for run in self.runs:
                    run.cut_session()
            return 0.05
        except asyncpg.PostgresError as error:
            if not is_transient(error):
                raise
            self._must_recheck = True
            if isinstance(error, StatementCancelled):
                log.warning("%s Trying again.", error)
            return 0.05

    async def _exchange(self) -> float:
        slots, commits, claims, who = self._slots, self._commits, self._claims, self._identity
        want = 0 if self._resources.draining else max(min(slots.room, self._claim_size), 0)
        is_left = want and self._side_commits.takes_the_queue(who, slots.size)
        batch = commits.take(self._splitter.sending(0 if is_left else len(commits.queue)))
        share = claims.take_share()
        if batch.items:  # a worker that has just finished something takes what it can
            share = None
        want = min(want, share or want)
        if not batch.items and not want:
            return POLL
        try:
            rows = await batch.exchange(self._db, who, claims.request(want, bool(slots.suspects)))
        except (DatabaseUnavailable, Evicted):
            commits.put_back(batch)
            raise
        except (asyncpg.PostgresError, asyncpg.InterfaceError, Conflict) as error:
            if not batch.items and (isinstance(error, StatementCancelled) or not is_transient(error)):
                raise
            for item in batch.items:
                self._resources.background.spawn(commits.commit_alone(self.connections.db, who.name, item))
            return 0.01

        notes = CommitNotes.of(rows.pop())
        commits.acknowledge(batch, notes)
        claimed = [Claimed._make(row[:]) for row in rows]  # a slice is a tuple, which is copied faster
        slots.reserve(claimed)
        pause = claims.note(claimed, want, share, notes) if want else POLL
        has_room = not slots.is_full()
        has_more = self._splitter.answered(len(commits.queue)) or (has_room and want and claims.has_backlog)
        # Only an exchange may come before the new runs exist: the loop's other parts must know all that it holds.
        if has_more and not (self._must_recheck or self._must_reconnect or self._resources.draining):
            asyncio.get_running_loop().call_soon(slots.start, claimed, self._resources, commits.end)
            return _AT_ONCE
        slots.start(claimed, self._resources, commits.end)
        return pause if has_room else POLL

    def _new_heartbeat(self) -> Heartbeat:
        return Heartbeat(self._resources, self._slots, self._ask_to_recheck, self._sharing.place)

    def _ask_to_recheck(self, is_evicted: bool) -> None:
        self._must_recheck = True
        self._must_reconnect |= is_evicted
        self._wake.set()

    async def _reconnect(self) -> None:
        who, known = self._identity, [*self._slots.runs, *self._commits.uncommitted]
        who.epoch = (who.epoch or 0) + 1
        ((is_alive,),) = await self._db.fetch_once(sql.reconnect, who.name, who.epoch, known)
        if not is_alive:
            log.warning("Worker %s was evicted, and others have its deliveries. It joins again.", who.name)
            self._slots.release_all()
            self._heartbeat.stop()
            self._heartbeat = self._new_heartbeat()
            who.name = self._heartbeat.name
            await self._heartbeat.start(self.handles, self._declares)
            who.epoch = 0
        self._must_reconnect, self._must_recheck = False, True

    async def _recheck(self) -> None:
        """Stops the runs that were withdrawn, halted or paused. Between exchanges, so that no claim is in flight."""
        self._must_recheck = False
        if not self._slots.runs:
            return
        claims = {row["token"]: row for row in await self._db.fetch_once(sql.claims_of, self._identity.name)}
        for run in self.runs:
            if not (claim := claims.get(run.claim.token)):
                run.interrupt("release")
            elif claim["stopping"]:
                run.halt()
            elif claim["is_paused"]:
                run.yield_at_rest()
