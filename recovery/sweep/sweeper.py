"""Evicts workers that stopped, so that their deliveries run elsewhere, and does the bus's timed chores."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from time import monotonic

import asyncpg

from postbus._db.database import Database, StatementCancelled, is_transient
from postbus._db.statements import Statements
from postbus._engine.unknown_agents import withdraw_requests
from postbus._model.errors import DatabaseUnavailable
from postbus.recovery.prune.passes import Pruned
from postbus.recovery.sweep.loops import LoopGuard
from postbus.recovery.sweep.retention import Retention

sql = Statements(__file__)
log = logging.getLogger("postbus")

_INTERVAL = 0.25
_GONE_AFTER = 2.0  # with its lock free: the process died
_FROZEN_AFTER = 20.0  # with its lock held: frozen, cut off, or behind a pooler
_GRACE_AFTER_OUTAGE = 3.0  # the workers need a moment to reconnect too
_CHORE_DEADLINE = 60.0
_REST_AFTER_FAILED_CHORE = 5.0
_SAMPLE_PERIOD = 10.0  # _record_sample ignores a call that comes much sooner after anyone's last


@dataclass
class _Timing:
    beats: int
    still_for: float = 0.0  # seconds since the worker's counter of beats last moved
    has_moved: bool = False


@dataclass
class Swept:
    evicted: dict[str, int] = field(default_factory=dict)  # how many deliveries each worker held
    chores: Counter[str] = field(default_factory=Counter)  # how many rows each chore took
    pruned: Pruned | None = None


class Sweeper:
    """A sweeper keeps nothing but its timings, so any number may run, and any may die in mid-pass.

    It times how long each worker's counter stands still, on its own clock and only while it reaches the
    database itself. So neither skewed clocks nor a database restart evict anyone.
    """

    def __init__(self, db: Database, retention: Retention | None = None) -> None:
        self._db = db
        self._retention = retention
        self._loop_guard = LoopGuard(db)
        self._timings: dict[str, _Timing] = {}
        self._failed_at: dict[str, float] = {}  # by chore
        self._looked_at = monotonic()
        self._chores_due = asyncio.Event()
        self._evictions: dict[str, int] | None = None  # collected only by `once`

    def nudge(self) -> None:
        self._chores_due.set()

    async def run(self) -> None:
        # The loops run apart, so that a long chore delays no takeover.
        loops = [self._watch_workers(), self._do_chores(), self._record_samples()]
        if self._retention is not None:
            loops.append(self._retention.run())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def once(self) -> Swept:
        """Watches until each worker present has shown life or is evicted, then does all due chores and prunes."""
        swept = Swept()
        self._evictions = swept.evicted
        await self._db.retrying(self._look)
        doubted = set(self._timings)
        while doubted := {n for n in doubted if n in self._timings and not self._timings[n].has_moved}:
            await asyncio.sleep(_INTERVAL)
            await self._db.retrying(self._look)
        await self.finish_chores(swept.chores)
        if self._retention is not None:
            swept.pruned = await self._retention.apply()
        return swept

    async def finish_chores(self, counts: Counter[str] | None = None, *, rest: float = 0) -> bool:
        """Returns whether any chore was due. Leaves out those that have failed within `rest` seconds."""

        def has_rested(chore: str) -> bool:
            return monotonic() - self._failed_at.get(chore, -inf) >= rest

        had_any = False
        while chores := list(filter(has_rested, await self._db.value(sql.due_chores))):
            had_any = True
            taken = {chore: await self._chore(chore) for chore in chores}
            if counts is not None:
                counts.update(taken)
            if not any(taken.values()):  # another sweeper has the rows
                await asyncio.sleep(0.02)
        return had_any

    async def _chore(self, name: str) -> int:
        try:
            if name == "fail_unknown_asks":  # Postgres cannot look for the near names
                return await withdraw_requests(self._db)
            if name == "look_for_loops":
                return await self._loop_guard.look()
            rows = await self._db.fetch_once(sql.do_chore, name, deadline=_CHORE_DEADLINE)
        except Exception as error:
            if isinstance(error, StatementCancelled) or not is_transient(error):
                self._failed_at[name] = monotonic()
                raise
            return 0
        return int(rows[0][0])

    async def _do_chores(self) -> None:
        while True:
            await self._chores_due.wait()
            self._chores_due.clear()
            try:
                await self.finish_chores(rest=_REST_AFTER_FAILED_CHORE)
            except DatabaseUnavailable:
                pass
            except asyncpg.PostgresError:
                log.exception("A chore of the sweeper failed. It will be tried again.")

    async def _record_samples(self) -> None:
        """Feeds the dashboard's charts. A missed sample is only a gap in a chart, so no failure ends the loop."""
        while True:
            try:
                await self._db.fetch_once(sql.record_sample)
            except (DatabaseUnavailable, asyncpg.PostgresError) as error:
                log.debug("No sample was taken: %s", error)
            await asyncio.sleep(_SAMPLE_PERIOD)

    async def _watch_workers(self) -> None:
        while True:
            with suppress(DatabaseUnavailable):
                await self._look()
            await asyncio.sleep(_INTERVAL)

    async def _look(self) -> None:
        try:
            ((chores, workers),) = await self._db.fetch_once(sql.due_chores_and_workers)
            if chores:
                self.nudge()
            for name, timing in self._time_workers(workers).items():
                if timing.still_for >= _GONE_AFTER:
                    await self._evict(name, timing)
        except DatabaseUnavailable:
            for timing in self._timings.values():
                timing.still_for = -_GRACE_AFTER_OUTAGE
            raise
        except StatementCancelled as error:
            log.warning("%s Trying again.", error)
        except asyncpg.PostgresError as error:
            if not is_transient(error):
                raise

    def _time_workers(self, workers: list[tuple[str, int]]) -> dict[str, _Timing]:
        # A long gap means that this process was held up, and perhaps the workers were too.
        now = monotonic()
        watched, self._looked_at = min(now - self._looked_at, 1.0), now
        before, self._timings = self._timings, {}
        for name, beats in workers:
            timing = self._timings[name] = before.get(name) or _Timing(beats, -watched)
            timing.still_for += watched
            if timing.beats != beats:
                self._timings[name] = _Timing(beats, has_moved=True)
        return self._timings

    async def _evict(self, name: str, timing: _Timing) -> None:
        rows = await self._db.fetch_once(
            sql.evict_worker, name, timing.beats, timing.still_for >= _FROZEN_AFTER, deadline=_CHORE_DEADLINE
        )
        if rows and (freed := rows[0][0]) is not None:
            log.warning("Evicted worker %s, which stopped. Deliveries that run again: %d.", name, freed)
            if self._evictions is not None:
                self._evictions[name] = freed
