"""Pauses the trees in which a loop branches. _sql/loops.sql takes the samples."""

import logging
from collections.abc import Iterable
from functools import partial
from math import inf
from time import monotonic

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._operations import audit, control
from postbus.recovery.sweep.ancestry import Kind, Link, branching_loop

sql = Statements(__file__)
log = logging.getLogger("postbus")

_PILE = 1000  # outstanding deliveries. Below that a loop is not growing, or is small enough to be let finish.
_MOST_ANCESTORS = 3000
_FEW = 60
_MOST_NAMES = 10
_WARNING_PERIOD = 60.0


class LoopGuard:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._warned_at = -inf

    async def look(self) -> int:
        """Returns how many trees it looked at."""
        samples = await self._db.fetch_once(sql.sample_messages)
        for root_id, positions in samples:
            if kinds := await self._loop_among(positions):
                await (self._pause(root_id, kinds) if root_id else self._warn(kinds))
        return len(samples)

    async def _loop_among(self, positions: list[int]) -> set[Kind]:
        # A loop with many stages shows only far back, and fewer messages can be followed further.
        for chosen in (positions, positions[-_FEW:]):
            rows = await self._db.fetch_once(sql.ancestry, chosen, _MOST_ANCESTORS)
            kinds = branching_loop(Link(at, id, cause, Kind(type, by)) for at, id, cause, type, by in rows)
            if kinds or len(rows) < _MOST_ANCESTORS:
                break
        return kinds

    async def _pause(self, root_id: str, kinds: set[Kind]) -> None:
        if await self._db.transact(partial(_pause, root_id, kinds)):
            log.warning("Task %r is paused. %s %s", root_id, _finding(kinds), control.LOOP_REMEDY)

    async def _warn(self, kinds: set[Kind]) -> None:
        if monotonic() - self._warned_at < _WARNING_PERIOD:
            return
        if await self._db.value(sql.has_piled_up, "", [kind.type for kind in kinds], _PILE):
            self._warned_at = monotonic()
            log.warning(
                "%s No one task holds these messages, so nothing is paused. To end the loop, change those handlers and "
                "restart the workers. Begin such work with bus.start and detach no child, so that it can be paused.",
                _finding(kinds),
            )


async def _pause(root_id: str, kinds: set[Kind], connection: Connection) -> bool:
    finding = _finding(kinds)
    if not await connection.fetchval(sql.pause_loop, root_id, [kind.type for kind in kinds], _PILE, finding):
        return False
    with audit.acting_as("postbus"):
        await audit.record(connection, "paused", {root_id: {"reason": finding}})
    return True


def _finding(kinds: set[Kind]) -> str:
    types, agents = _listed(kind.type for kind in kinds), _listed(kind.sender for kind in kinds if kind.sender)
    return (
        f"A loop seems to branch without end: {types} messages from {agents} keep causing more of themselves, "
        f"and {_PILE:,} or more deliveries have piled up."
    )


def _listed(names: Iterable[str]) -> str:
    *rest, last = ordered = sorted(set(names))
    if len(ordered) > _MOST_NAMES:
        rest, last = ordered[:_MOST_NAMES], f"{len(ordered) - _MOST_NAMES} more"
    return f"{', '.join(rest)} and {last}" if rest else last
