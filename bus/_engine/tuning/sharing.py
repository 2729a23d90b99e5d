"""Which workers answer a notification, so that one publish does not send them all to the database.

Each worker knows its place among those that have room and host an agent with the same types. The id of the
notifying transaction picks who is first. The workers may disagree for a heartbeat or two, which costs only time: one of
them looks again a moment later, and all poll.
"""

import asyncio
import json
from collections.abc import Callable, Container

from postbus._db.listener import MAIL, Mail

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio: it spreads ids evenly, whatever their stride
_SECOND_LOOK = 0.05


class Sharing:
    def __init__(self, agents: Container[str], look: Callable[[int | None], None]) -> None:
        """`look` gets how many deliveries fell to this worker, or None for all that it can find."""
        self._agents = agents
        self._look = look
        self._places: dict[str, tuple[int, int]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def place(self, places: str | None) -> None:
        """Takes {agent: [other workers before this one, other workers]} as JSON."""
        earlier = self._places
        self._places = {agent: (before, others + 1) for agent, (before, others) in json.loads(places or "{}").items()}
        if any(self._places.get(agent, (0, 1))[1] < workers for agent, (_, workers) in earlier.items()):
            self._look(None)  # for what fell to those who have left or filled up

    def hear(self, channel: str, payload: str | None) -> None:
        if channel != MAIL:
            return
        mail = Mail.read(payload)
        if mail and mail.agent in self._places:
            self._take_share(mail)
        elif mail is None or mail.agent in self._agents:
            self._look(None)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _take_share(self, mail: Mail) -> None:
        place, workers = self._places[mail.agent]
        first = (mail.transaction_id * _GOLDEN % 2**32) * workers >> 32
        rank = (place - first) % workers
        each, extra = divmod(mail.deliveries, workers)
        if share := each + (rank < extra):
            self._look(share)
        if rank == extra and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SECOND_LOOK, self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        self._look(None)
