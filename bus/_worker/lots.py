"""Which workers answer a notification, so that one publish does not send them all to the database.

Each worker knows its place among those that host an agent and have room. A notification's ticket picks who is first.
They may disagree for a heartbeat or two, which costs only time: one more looks a moment later, and all poll.
"""

import json
from typing import NamedTuple

from postbus._storage.listener import Mail

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio: it spreads tickets evenly, whatever their stride


class Lot(NamedTuple):
    share: int  # how many of the deliveries are this worker's
    checks: bool  # whether it looks later for any that were left


class Lots:
    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}

    def place(self, roster: str | None) -> None:
        """Takes {agent: [other workers before this one, other workers]} as JSON."""
        self._places = {agent: (before, others + 1) for agent, (before, others) in json.loads(roster or "{}").items()}

    def draw(self, mail: Mail) -> Lot | None:
        """None if no other worker could take the mail."""
        if mail.agent not in self._places:
            return None
        place, workers = self._places[mail.agent]
        first = (mail.ticket * _GOLDEN % 2**32) * workers >> 32
        rank = (place - first) % workers
        each, extra = divmod(mail.deliveries, workers)
        return Lot(each + (rank < extra), rank == extra)
