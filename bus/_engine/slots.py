"""The runs that a worker has under way, and its room for more."""

import asyncio
from collections.abc import Callable

from postbus._engine.resources import Resources
from postbus._engine.run import Run
from postbus._model.rows import Claimed, CommitNotes, Finished, Unfinished

_SUSPECT_CRASHES = 3  # as in postbus._claim


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self.runs: dict[int, Run] = {}  # by token
        self.starting = 0  # claimed, and about to be runs
        self.suspects: set[int] = set()  # the tokens of deliveries that may be killing their workers

    @property
    def room(self) -> int:
        return self.size - len(self.runs) - self.starting

    def is_full(self) -> bool:
        return self.room <= 0

    def reserve(self, claimed: list[Claimed]) -> None:
        self.starting += len(claimed)
        self.suspects.update([claim.token for claim in claimed if claim.crashes >= _SUSPECT_CRASHES])

    def start(
        self, claimed: list[Claimed], resources: Resources, on_end: Callable[[Run, Finished | Unfinished | None], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        for claim in claimed:
            run = self.runs[claim.token] = Run(resources, claim, on_end)
            self.starting -= 1
            if resources.draining:
                run.interrupt("release")
            elif claim.stopping:
                run.halt()
            run.start(loop)
        if claimed and self.runs:
            loop.call_soon(self._watch_timeouts, [claim.token for claim in claimed])

    def free(self, token: int) -> None:
        del self.runs[token]
        self.suspects.discard(token)

    def release(self, token: int) -> None:
        if run := self.runs.get(token):
            run.interrupt("release")

    def release_all(self) -> None:
        for token in list(self.runs):
            self.release(token)

    def heed(self, notes: CommitNotes) -> None:
        """Stops the runs whose claim is lost, and those whose task is halted or paused, before their next step."""
        for token in notes.refused or ():
            self.release(token)
        for token in notes.halted or ():
            if run := self.runs.get(token):
                run.halt()
        if notes.paused:
            for run in self.runs.values():
                if run.claim.task_id in notes.paused:
                    run.yield_at_rest()

    def _watch_timeouts(self, tokens: list[int]) -> None:
        """Timers are set once the handlers have first had to wait, so that one that never waits costs none."""
        for token in tokens:
            if run := self.runs.get(token):
                run.watch_timeout()
