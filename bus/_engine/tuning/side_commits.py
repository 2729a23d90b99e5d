"""Under a backlog a second connection commits, so that the worker's claims need not wait for its commits."""

import asyncio
from time import monotonic

from postbus._engine.claims import POLL, Claims
from postbus._engine.commits import Commits, Identity, Write
from postbus._engine.resources import Resources
from postbus._engine.tuning.split_batches import WORTH_A_COMMIT


class SideCommits:
    def __init__(self, resources: Resources, commits: Commits, claims: Claims, wake: asyncio.Event) -> None:
        self._resources = resources
        self._commits = commits
        self._claims = claims
        self._wake = wake
        self._is_at_work = False
        self._rests_until = 0.0

    def takes_the_queue(self, who: Identity, most: int) -> bool:
        """Whether the next exchange may leave the queue to the second connection. Not if it has fallen behind."""
        if not self._claims.has_backlog or monotonic() < self._rests_until:
            return False
        if not self._is_at_work:
            self._is_at_work = True
            self._resources.background.spawn(self._keep_committing(who))
        return WORTH_A_COMMIT <= len(self._commits.queue) == self._count_stepless() <= most

    def _count_stepless(self) -> int:
        """The runs at the front of the queue that stored no step, so that no write must commit before them."""
        count = 0
        for item in self._commits.queue:
            if isinstance(item, Write) or item.run.has_journal:
                break
            count += 1
        return count

    async def _keep_committing(self, who: Identity) -> None:
        while self._claims.has_backlog and (count := self._count_stepless()) >= WORTH_A_COMMIT:
            batch = self._commits.take(count)
            try:
                self._commits.acknowledge(batch, await batch.commit(self._resources.connections.db, who))
            except Exception:  # the worker's own exchange meets the same trouble, and deals with it
                self._commits.put_back(batch)
                self._rests_until = monotonic() + POLL
                break
            finally:
                self._wake.set()
        self._is_at_work = False
