"""What a worker asks for in each turn: how much, which agents first, where their scans start, and when to ask again."""

import secrets
from collections import deque
from datetime import datetime, timedelta
from time import monotonic
from typing import Any

from postbus._model.declaration import Declaration
from postbus._model.rows import Claimed, CommitNotes

_TRAIL = timedelta(milliseconds=50)
_FULL_SCAN_EVERY = 1.0
POLL = 1.0
NO_CLAIM = (None, 0, None, None, None, None, None)


class Claims:
    def __init__(self, hosted: dict[str, Declaration]) -> None:
        self.has_backlog = False
        self._agents = deque(hosted)
        self._limited = [name for name, declaration in hosted.items() if declaration.is_limited] or None
        self._cursors: dict[str, tuple[datetime, int]] = {}  # a run_at and an id, after which an agent's scan starts
        self._scanned_at = 0.0
        self._heard: int | None = 0  # its share of the mail heard of since the last turn; None for all that there is
        self._next_look = 0.0

    def hear(self, share: int | None) -> None:
        self._heard = None if share is None or self._heard is None else self._heard + share

    def take_share(self) -> int | None:
        share, self._heard = self._heard, 0
        return share or None

    def arguments(self, want: int, has_suspect: bool) -> tuple[Any, ...]:
        """The last seven arguments of postbus._commit_and_claim."""
        if not want:
            return NO_CLAIM
        self._agents.rotate(-1)  # so that one agent's backlog starves no other
        if not self._cursors or monotonic() - self._scanned_at > _FULL_SCAN_EVERY:  # finds late commits
            self._cursors.clear()
            self._scanned_at = monotonic()
        since = after = None
        if self._cursors:
            since, after = zip(*(self._cursors.get(agent, (None, None)) for agent in self._agents), strict=True)
        # Random, not counted: a failover can lose commits, and a counter would then repeat.
        return secrets.randbits(63), want, list(self._agents), since, after, self._limited, int(not has_suspect)

    def note(self, claimed: list[Claimed], want: int, share: int | None, notes: CommitNotes) -> float:
        """Returns how soon to look again, if there is room."""
        pause, now = POLL if notes.next_in is None else min(notes.next_in, POLL), monotonic()
        self.has_backlog = len(claimed) == want and not share
        if self.has_backlog:
            for agent, last in {claim.agent: claim for claim in claimed if not claim.priority}.items():
                # Behind a recent row, an earlier one may be about to commit.
                is_settled = notes.swept_at and last.run_at < notes.swept_at - _TRAIL
                self._cursors[agent] = (last.run_at, last.id) if is_settled else (last.run_at - _TRAIL, 0)
            pause = 0
        elif self._cursors:  # they last only while there is a backlog, and may have hidden due rows
            self._cursors.clear()
            pause = 0
        elif share and len(claimed) == share:  # it stopped at its share, so the look that was planned is still owed
            pause = min(pause, self._next_look - now)
        elif share and len(claimed) == want:
            self.hear(share - want)
            pause = 0
        self._next_look = now + pause
        return max(pause, 0)
