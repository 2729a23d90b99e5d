"""Starts the demo's work, kills a worker, replays a failed task, and shows the outcome."""

import asyncio
import json
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from postbus import Bus, PostbusError
from postbus._db.statements import Statements
from postbus._tools.demo.processes import Processes
from postbus._tools.demo.screen import Check, Screen
from postbus.agents._demo import faults
from postbus.agents._demo.messages import Submitted
from postbus.agents._demo.workshop import INDEXER_ATTEMPTS, Parts

sql = Statements(__file__)

_WORKERS = 2


@dataclass(frozen=True)
class Injected:
    """The faults that the demo injected, in the order of the parameters of `checks`."""

    task_ids: list[str]
    interrupted_task: str
    killed_worker: str
    killed_pid: int
    replayed_task: str


async def audit(fetch: Callable[..., Awaitable[list[Any]]], injected: Injected) -> list[Check]:
    """Checks in SQL that every count is what the bus promises, in spite of the kill and the outage."""
    return [Check(**row) for row in await fetch(sql.checks, *astuple(injected), INDEXER_ATTEMPTS)]


class Scenario:
    def __init__(self, url: str, submissions: Sequence[Submitted], screen: Screen, model: str | None) -> None:
        self.prefix = f"demo-{secrets.token_hex(3)}-"
        self._submissions = {f"{self.prefix}{n}": submission for n, submission in enumerate(submissions, 1)}
        self._task_ids = list(self._submissions)
        self._url = url
        self._bus = Bus(url)
        self._screen = screen
        self._model = model
        self._timeout = 600 if model else 60  # seconds with no event
        self._shown: dict[str, str] = {}  # the kind of each event that was shown, by its id

    async def run(self) -> bool:
        """Returns whether every count is right."""
        async with self._bus as bus:
            await bus.migrate()
            with tempfile.TemporaryDirectory(prefix="postbus-demo-") as folder, self._screen.live(len(self._task_ids)):
                async with Processes(self._url, Path(folder), self._model) as processes:
                    injected = await self._work_through_faults(processes, Path(folder))

            self._screen.heading("Digests")
            for task_id, submission in self._submissions.items():
                if await (task := bus.task(task_id)).status() == "completed":
                    self._screen.digest(submission.name, await task.result(returns=Parts))
            if self._model:
                (usage,) = await bus.fetch(sql.usage, self._task_ids)
                self._screen.heading("Model")
                self._screen.usage(self._model, usage["drafts"], usage["tokens"], usage["cost"])
            self._screen.heading("Counted in SQL")
            checks = await audit(bus.fetch, injected)
        for check in checks:
            self._screen.check(check)
        return all(check.holds for check in checks)

    async def _work_through_faults(self, processes: Processes, folder: Path) -> Injected:
        interrupted, replayed = self._task_ids[0], self._task_ids[-1]
        hang, outage = faults.flag_file(folder, "hang", interrupted), faults.flag_file(folder, "outage", replayed)
        hang.touch()
        outage.touch()
        await self._start_workers(processes)
        self._screen.event(f"Starting a task for each text, {len(self._task_ids)} in all")
        for task_id, submission in self._submissions.items():
            await self._bus.start(submission, task_id=task_id)

        worker, pid = await self._until(processes, "the Indexer to hang", sql.hung_worker, interrupted)
        await processes.kill_worker(pid)
        hang.unlink()
        name = self._submissions[interrupted].name
        self._screen.event(f"kill -9 {pid}, while that worker holds the Indexer's delivery of {name}", "bold red")
        await self._until(processes, "the sweeper to notice the kill", sql.crash_recorded, interrupted)

        await self._until(processes, "the outage to fail a task", sql.task_failed, replayed)
        outage.unlink()
        self._screen.event(f"The outage is over. Running: postbus replay {replayed}")
        for line in (await processes.command("replay", replayed)).splitlines():
            self._screen.event(f"| {line}", "dim")

        await self._until(processes, "the last tasks", sql.none_running, self._task_ids)
        return Injected(self._task_ids, interrupted, worker, pid, replayed)

    async def _start_workers(self, processes: Processes) -> None:
        for _ in range(_WORKERS):
            await processes.start_worker()
        pids = list(processes.workers)
        await self._until(processes, "the workers to start", sql.workers_started, pids)
        if others := await self._bus.fetch(sql.other_workers, pids):
            raise PostbusError(
                f"Worker {others[0]['worker']} already runs the demo's agents on this database, and would take "
                "the deliveries that the demo means to interrupt. Stop it (`docker compose stop worker`), "
                "or name another database with --dsn."
            )
        self._screen.event(f"Worker processes {' and '.join(map(str, pids))} are running")

    async def _until(self, processes: Processes, awaited: str, statement: str, *arguments: object) -> Any:
        """Shows events until the query has a row, and returns that row."""
        deadline = monotonic() + self._timeout
        while monotonic() < deadline:
            rows = await self._bus.fetch(statement, *arguments)
            for event in await self._bus.fetch(sql.new_events, self._task_ids, list(self._shown)):
                self._shown[event["id"]] = event["kind"]
                name = self._submissions[event["task_id"]].name
                self._screen.task_event(name, event["kind"], json.loads(event["detail"]))
                deadline = monotonic() + self._timeout
            self._screen.progress(list(self._shown.values()).count("completed"), awaited)
            if dead := await self._bus.fetch(sql.writer_error, self._task_ids):
                raise PostbusError(f"The Writer cannot go on. {dead[0]['error']}")
            if rows:
                return rows[0]
            processes.check_workers()
            await asyncio.sleep(0.05)
        raise PostbusError(
            f"Nothing happened in {self._timeout} s of waiting for {awaited}. "
            f"`postbus tasks` and `postbus explain` show where the tasks {self.prefix}* stand."
        )
