"""What a worker asks for in each turn: which agents first, and where their scans start."""

import secrets
from collections import deque
from datetime import datetime, timedelta
from time import monotonic
from typing import Any

from postbus._declaration import Declaration
from postbus._storage.rows import Claimed

_TRAIL = timedelta(milliseconds=50)
_FULL_SCAN_EVERY = 1.0
NO_CLAIM = (None, 0, None, None, None, None)


class Claims:
    def __init__(self, hosted: dict[str, Declaration]) -> None:
        self._agents = deque(hosted)
        self._limited = [name for name, declaration in hosted.items() if declaration.is_limited]
        self._cursors: dict[str, datetime] = {}
        self._scanned_at = 0.0

    def arguments(self, want: int, has_suspect: bool) -> tuple[Any, ...]:
        """The last six arguments of postbus._turn."""
        if not want:
            return NO_CLAIM
        self._agents.rotate(-1)  # so that one agent's backlog starves no other
        if not self._cursors or monotonic() - self._scanned_at > _FULL_SCAN_EVERY:  # finds late commits
            self._cursors.clear()
            self._scanned_at = monotonic()
        since = [self._cursors.get(agent) for agent in self._agents] if self._cursors else None
        # Random, not counted: a failover can lose commits, and a counter would then repeat.
        return secrets.randbits(63), want, list(self._agents), since, self._limited, int(not has_suspect)

    def note(self, claimed: list[Claimed], has_backlog: bool) -> bool:
        """Cursors last only while there is a backlog. Returns whether one may have hidden due rows."""
        if not has_backlog:
            had_cursors = bool(self._cursors)
            self._cursors.clear()
            return had_cursors
        latest = {claim.agent: claim.run_at for claim in claimed if not claim.priority}
        self._cursors.update({agent: run_at - _TRAIL for agent, run_at in latest.items()})
        return False
