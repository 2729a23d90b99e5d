"""What a worker asks for in each exchange: how much, which agents first, from where, and when to ask again."""

import secrets
from collections import deque
from datetime import datetime, timedelta
from time import monotonic
from typing import NamedTuple

from postbus._model.declaration import Declaration
from postbus._model.rows import Claimed, CommitNotes

_TRAIL = timedelta(milliseconds=50)
_FULL_SCAN_EVERY = 1.0
POLL = 1.0


class ClaimRequest(NamedTuple):
    """The last arguments of postbus._commit_and_claim, which says what they mean."""

    token: int | None = None
    want: int = 0
    agents: list[str] | None = None
    since: tuple[datetime | None, ...] | None = None
    after: tuple[int | None, ...] | None = None
    limited: list[str] | None = None
    suspects: int | None = None
    turns: str | None = None


NO_CLAIM = ClaimRequest()


class Claims:
    def __init__(self, hosted: list[Declaration]) -> None:
        self.has_backlog = False
        self.agents: deque[str] = deque()
        self._cursors: dict[str, tuple[datetime, int]] = {}  # a run_at and an id, after which an agent's scan starts
        self._scanned_at = 0.0
        self._heard: int | None = 0  # the worker's share of the mail heard of since the last exchange; None for all
        self._next_look = 0.0
        self._turns: str | None = None
        self.host(hosted)

    def host(self, hosted: list[Declaration]) -> None:
        self.agents.clear()
        self.agents.extend(declaration.name for declaration in hosted)
        self._limited = [declaration.name for declaration in hosted if declaration.is_limited] or None
        self._scanned_at = 0.0  # so that the next claim drops all cursors, also those of an exchange in flight

    def hear(self, share: int | None) -> None:
        self._heard = None if share is None or self._heard is None else self._heard + share

    def take_share(self) -> int | None:
        share, self._heard = self._heard, 0
        return share or None

    def request(self, want: int, has_suspect: bool) -> ClaimRequest:
        if not want:
            return NO_CLAIM
        self.agents.rotate(-1)  # so that one agent's backlog starves no other
        if not self._cursors or monotonic() - self._scanned_at > _FULL_SCAN_EVERY:  # finds late commits
            self._cursors.clear()
            self._scanned_at = monotonic()
        since = after = None
        if self._cursors:
            since, after = zip(*(self._cursors.get(agent, (None, None)) for agent in self.agents), strict=True)
        # Random, not counted: a failover can lose commits, and a counter would then repeat.
        token = secrets.randbits(63)
        return ClaimRequest(
            token, want, list(self.agents), since, after, self._limited, int(not has_suspect), self._turns
        )

    def note(self, claimed: list[Claimed], want: int, share: int | None, notes: CommitNotes) -> float:
        """Returns how soon to look again, if there is room."""
        pause, now = POLL if notes.next_in is None else min(notes.next_in, POLL), monotonic()
        self._turns = notes.turns or self._turns
        self.has_backlog = len(claimed) == want and not share
        if self.has_backlog:
            in_order = () if notes.turns else claimed  # turns do not go by time
            for agent, last in {claim.agent: claim for claim in in_order if not claim.priority}.items():
                # Behind a recent row, an earlier one may be about to commit.
                is_old = notes.swept_at and last.run_at < notes.swept_at - _TRAIL
                self._cursors[agent] = (last.run_at, last.id) if is_old else (last.run_at - _TRAIL, 0)
            pause = 0
        elif self._cursors:  # the cursors last only while there is a backlog, and may have hidden due rows
            self._cursors.clear()
            pause = 0
        elif share and len(claimed) == share:  # the claim stopped at its share, so the planned look is still owed
            pause = min(pause, self._next_look - now)
        elif share and len(claimed) == want:
            self.hear(share - want)
            pause = 0
        self._next_look = now + pause
        return max(pause, 0)
