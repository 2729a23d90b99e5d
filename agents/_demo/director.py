"""Stages the demo: starts the work, kills a worker, replays a failed task, and shows the outcome."""

import asyncio
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from postbus import Bus, PostbusError
from postbus.agents._demo import faults
from postbus.agents._demo.audit import Story, audit
from postbus.agents._demo.crew import Crew
from postbus.agents._demo.events import Events, Query
from postbus.agents._demo.messages import Submitted
from postbus.agents._demo.screen import Screen
from postbus.agents._demo.workshop import Parts

_WORKERS = 2
_PATIENCE = 60  # seconds with no event
_MODEL_PATIENCE = 600

_OUR_WORKERS = "SELECT FROM postbus.workers WHERE pid = ANY ($1) HAVING count(*) = cardinality($1)"
_OTHER_WORKERS = "SELECT worker FROM postbus.workers WHERE 'demo.Indexer' = ANY (agents) AND pid <> ALL ($1)"
_HOLDER = """
SELECT worker, pid FROM postbus.pending JOIN postbus.workers USING (worker)
WHERE task_id = $1 AND agent = 'demo.Indexer' AND status = 'running'
    AND EXISTS (SELECT FROM postbus.steps WHERE task_id = $1 AND name = 'keywords' AND status = 'done')
"""
_FAILED = "SELECT FROM postbus.tasks WHERE task_id = $1 AND status = 'failed'"
_CRASHED = "SELECT FROM postbus.failures WHERE task_id = $1 AND agent = 'demo.Indexer' AND crashed"
_WRITER_FAILED = "SELECT error FROM postbus.dead_letters WHERE task_id = ANY ($1) AND agent = 'demo.Writer' LIMIT 1"
_USAGE = "SELECT sum(tokens), sum(cost) FROM postbus.usage WHERE task_id = ANY ($1)"
_DRAFTS = "SELECT count(*) FROM postbus.messages WHERE task_id = ANY ($1) AND type = 'demo.Draft'"
_SETTLED = "SELECT WHERE NOT EXISTS (SELECT FROM postbus.tasks WHERE task_id = ANY ($1) AND status = 'running')"


class Director:
    def __init__(
        self, url: str, query: Query, submissions: Sequence[Submitted], screen: Screen, model: str | None
    ) -> None:
        self.prefix = f"demo-{secrets.token_hex(3)}-"
        self._submissions = {f"{self.prefix}{n}": submission for n, submission in enumerate(submissions, 1)}
        self._task_ids = list(self._submissions)
        self._url = url
        self._query = query
        self._screen = screen
        self._model = model
        self._patience = _MODEL_PATIENCE if model else _PATIENCE
        self._events = Events(query, self._task_ids)

    async def run(self) -> bool:
        """Returns whether every count is right."""
        async with Bus(self._url) as bus:
            await bus.migrate()
            with tempfile.TemporaryDirectory(prefix="postbus-demo-") as folder, self._screen.live(len(self._task_ids)):
                async with Crew(self._url, Path(folder), self._model) as crew:
                    story = await self._stage(bus, crew, Path(folder))

            self._screen.heading("Digests")
            for task_id, submission in self._submissions.items():
                if await (task := bus.task(task_id)).status() == "completed":
                    self._screen.digest(submission.name, await task.result(returns=Parts))

        if self._model:
            await self._show_usage(self._model)
        self._screen.heading("Counted in SQL")
        checks = await audit(self._query, story)
        for check in checks:
            self._screen.check(check)
        return all(check.holds for check in checks)

    async def _show_usage(self, model: str) -> None:
        ((drafts,),) = await self._query(_DRAFTS, self._task_ids)
        ((tokens, cost),) = await self._query(_USAGE, self._task_ids)
        self._screen.heading("Model")
        self._screen.usage(model, drafts, tokens or 0, cost or 0)

    async def _stage(self, bus: Bus, crew: Crew, folder: Path) -> Story:
        interrupted, replayed = self._task_ids[0], self._task_ids[-1]
        hang, outage = faults.switch(folder, "hang", interrupted), faults.switch(folder, "outage", replayed)
        hang.touch()
        outage.touch()
        await self._start_workers(crew)
        self._screen.event(f"Starting a task for each text, {len(self._task_ids)} in all")
        for task_id, submission in self._submissions.items():
            await bus.start(submission, task_id=task_id)

        worker, pid = await self._until(crew, "the Indexer to hang", _HOLDER, interrupted)
        await crew.kill_worker(pid)
        hang.unlink()
        name = self._submissions[interrupted].name
        self._screen.event(f"kill -9 {pid}, while that worker holds the Indexer's delivery of {name}", "bold red")
        await self._until(crew, "the sweeper to notice the kill", _CRASHED, interrupted)

        await self._until(crew, "the outage to fail a task", _FAILED, replayed)
        outage.unlink()
        self._screen.event(f"The outage is over. Running: postbus replay {replayed}")
        for line in (await crew.command("replay", replayed)).splitlines():
            self._screen.event(f"| {line}", "dim")

        await self._until(crew, "the last tasks", _SETTLED, self._task_ids)
        return Story(self._task_ids, interrupted, worker, pid, replayed)

    async def _start_workers(self, crew: Crew) -> None:
        for _ in range(_WORKERS):
            await crew.start_worker()
        pids = list(crew.workers)
        await self._until(crew, "the workers to start", _OUR_WORKERS, pids)
        if others := await self._query(_OTHER_WORKERS, pids):
            raise PostbusError(
                f"Worker {others[0]['worker']} already runs the demo's agents on this database, and would take "
                "the deliveries that the demo means to interrupt. Stop it (`docker compose stop worker`), "
                "or name another database with --dsn."
            )
        self._screen.event(f"Worker processes {' and '.join(map(str, pids))} are running")

    async def _until(self, crew: Crew, awaited: str, sql: str, *arguments: object) -> Any:
        """Shows events until the query has a row, and returns that row."""
        deadline = monotonic() + self._patience
        while monotonic() < deadline:
            rows = await self._query(sql, *arguments)
            for event in await self._events.new():
                self._screen.event(event.text, event.style, about=self._submissions[event.task_id].name)
                deadline = monotonic() + self._patience
            self._screen.progress(self._events.completed, awaited)
            if dead := await self._query(_WRITER_FAILED, self._task_ids):
                raise PostbusError(f"The Writer cannot go on. {dead[0]['error']}")
            if rows:
                return rows[0]
            crew.check_workers()
            await asyncio.sleep(0.05)
        raise PostbusError(
            f"Nothing happened in {self._patience} s of waiting for {awaited}. "
            f"`postbus tasks` and `postbus explain` show where the tasks {self.prefix}* stand."
        )
