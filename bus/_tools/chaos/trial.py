"""One run, from the scratch database to the verdict."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import count
from random import Random
from time import monotonic
from typing import Any

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Dsn
from postbus._tools.chaos import checker
from postbus._tools.chaos.crew import Crew, KeeperLine, kept
from postbus._tools.chaos.faults import Fault, Faults
from postbus._tools.chaos.proxy import Route, proxy_at
from postbus._tools.chaos.report import Kept, Report
from postbus._tools.chaos.site import Site

_PUBLISHERS = 2
_CONNECTIONS_PER_WORKER = 10
_OTHER_CONNECTIONS = 10
_MAX_BACKLOG = 250
_PATIENCE = 60.0  # with nothing handled. A frozen worker's deliveries are taken over within half of that.
_ABSENCE_EVERY = 60.0

_PROGRESS = """
SELECT (SELECT count(*) FROM postbus.handled), (SELECT count(*) FROM postbus._deliveries WHERE state <> 'dead')
"""
_HAS_BEGUN = "SELECT EXISTS (SELECT FROM postbus.handled)"
# The connection of a publisher that was killed may yet commit.
_ALL_DONE = """
SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = ANY ($1))
    AND NOT EXISTS (SELECT FROM postbus.pending)
"""


@dataclass(frozen=True)
class Plan:
    seed: int
    duration: float
    workers: int
    kills: int
    crashes: int


@dataclass(frozen=True)
class Status:
    stage: str
    share: float = 0  # of the faults' stage that is done
    faults: int = 0
    handled: int = 0
    pending: int = 0


def run(server: str | None, plan: Plan, show: Callable[[Status], None]) -> Report:
    """With no `server`, it uses a private one."""
    site = Site.on(server)
    show(Status("Setting up"))
    log, quiet = logging.getLogger("postbus"), logging.NullHandler()
    log.addHandler(quiet)  # or this process would warn of each outage that it causes
    try:
        with kept(site) as keeper:
            return asyncio.run(_run(site, keeper, plan, show))
    finally:
        log.removeHandler(quiet)


async def _run(site: Site, keeper: KeeperLine, plan: Plan, show: Callable[[Status], None]) -> Report:
    url = await keeper.call("build", plan.workers * _CONNECTIONS_PER_WORKER + _OTHER_CONNECTIONS)
    async with Database(Dsn.resolve(url), 2) as db:
        async with proxy_at(site.proxy) as routes:
            trial = _Trial(site, keeper, routes, db, plan, show)
            await trial.run()
        trial.enter("Checking")
        async with db.connection(LONG_DEADLINE) as connection:
            verdict = await checker.check(connection, site.journals)
            version = connection.get_settings().server_version
    verdict.findings["unexpected"] += trial.crew.mishaps
    report = Report(plan.seed, round(trial.seconds, 1), version, dict(trial.faults.counts), verdict)
    report.doubt(kills=plan.kills, crashes=plan.crashes)
    if not report.passed:
        await keeper.call("keep")
        report.kept = Kept(site.database, str(site.folder), site.how_to_look())
    return report


class _Trial:
    def __init__(
        self,
        site: Site,
        keeper: KeeperLine,
        routes: dict[str, Route],
        db: Database,
        plan: Plan,
        show: Callable[[Status], None],
    ) -> None:
        self.crew = Crew(keeper, plan.seed, plan.workers, _PUBLISHERS)
        self.faults = Faults(self.crew, routes, keeper, db)
        self.seconds = 0.0  # under faults
        self._site = site
        self._keeper = keeper
        self._db = db
        self._plan = plan
        self._show = show
        self._stage = "Starting"
        self._began = self._moved_at = monotonic()
        self._handled = self._pending = 0
        self._over = asyncio.Event()

    async def run(self) -> None:
        await _first(self._stages(), self.crew.keep_filled(), self._watch())

    def enter(self, stage: str) -> None:
        self._stage, self._moved_at = stage, monotonic()
        self._show_status()

    async def _stages(self) -> None:
        crew = self.crew
        crew.hire(crew.everyone)
        if await self._until(_HAS_BEGUN):
            self._began = monotonic()
            self.enter("Injecting faults")
            await _first(self._inject(), self._standstill())
            self.seconds = monotonic() - self._began
        self.enter("Settling")
        if self._plan.crashes:  # the last may have been cut short
            await self._keeper.call("start_server")
        await crew.dismiss(crew.publishers)
        # The workers that lived through the faults must finish the work. New ones would hide one that is stuck.
        await self._until(_ALL_DONE, [member.name for member in crew.publishers])
        await crew.dismiss(crew.workers)

    async def _inject(self) -> None:
        plan, faults = self._plan, self.faults
        shuffler = Random(f"{plan.seed}/deck")
        # Every kind comes up in each round, and the first round is played to its end.
        cards = enumerate(fault for _ in count() for fault in shuffler.sample(faults.deck, len(faults.deck)))

        async def from_the_deck(chance: Random) -> None:
            for drawn, fault in cards:
                if drawn >= len(faults.deck) and self._over.is_set():
                    return
                await fault(chance)
                await asyncio.sleep(chance.uniform(0, 0.4))

        async def long_absences(chance: Random) -> None:
            for minute in range(int(plan.duration // _ABSENCE_EVERY)):
                await self._rest_until((minute + chance.uniform(0.2, 0.5)) * _ABSENCE_EVERY)
                await faults.go_missing(chance)

        async def paced() -> None:
            await _all(
                self._spread(faults.kill_worker, plan.kills, Random(f"{plan.seed}/kills")),
                self._spread(faults.crash_postgres, plan.crashes, Random(f"{plan.seed}/crashes")),
                self._rest_until(plan.duration),
            )
            self._over.set()

        lanes = (from_the_deck(Random(f"{plan.seed}/lane {n}")) for n in range(2))
        await _all(paced(), long_absences(Random(f"{plan.seed}/absences")), *lanes)

    async def _spread(self, fault: Fault, times: int, chance: Random) -> None:
        """Once in each equal part of the duration. On a slow machine it falls behind, and the run is longer."""
        for n in range(times):
            await self._rest_until((n + chance.random()) * self._plan.duration / times)
            await fault(chance)

    async def _rest_until(self, second: float) -> None:
        await asyncio.sleep(self._began + second - monotonic())

    async def _until(self, query: str, *arguments: object) -> bool:
        """False if the work stands still first."""
        while not await self._db.value(query, *arguments):
            if self._stands_still():
                return False
            await asyncio.sleep(0.1)
        return True

    async def _standstill(self) -> None:
        while not self._stands_still():
            await asyncio.sleep(0.5)

    def _stands_still(self) -> bool:
        return monotonic() - self._moved_at > _PATIENCE

    async def _watch(self) -> None:
        while True:
            await self._look()
            self._show_status()
            await asyncio.sleep(0.5)

    async def _look(self) -> None:
        ((handled, self._pending),) = await self._db.fetch(_PROGRESS)
        if handled > self._handled:
            self._handled, self._moved_at = handled, monotonic()
        if self._pending > _MAX_BACKLOG:
            self._site.hold.touch()
        else:
            self._site.hold.unlink(missing_ok=True)

    def _show_status(self) -> None:
        plan, counts = self._plan, self.faults.counts
        goals = [
            (monotonic() - self._began, plan.duration),
            (counts["worker_kills"] + 1, plan.kills),
            (counts["postgres_crashes"] + 1, plan.crashes),
        ]
        share = 0 if self._stage == "Starting" else min(1, *(done / goal for done, goal in goals if goal))
        self._show(Status(self._stage, share, counts.total(), self._handled, self._pending))


async def _first(*work: Coroutine[Any, Any, object]) -> None:
    await _race(work, asyncio.FIRST_COMPLETED)


async def _all(*work: Coroutine[Any, Any, object]) -> None:
    await _race(work, asyncio.FIRST_EXCEPTION)


async def _race(work: tuple[Coroutine[Any, Any, object], ...], until: str) -> None:
    """Cancels the rest. Unlike a TaskGroup it raises the error itself, which the command line can report."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
