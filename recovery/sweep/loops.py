"""Stops loops that branch: it pauses their tree, or else makes dead letters. _sql/loops.sql takes the samples."""

import logging
from collections.abc import Iterable
from functools import partial

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._operations import audit, control
from postbus.recovery.sweep.ancestry import Kind, Link, branching_loop, largest_family

sql = Statements(__file__)
log = logging.getLogger("postbus")

_PILE = 1000  # outstanding deliveries. Below that a loop is not growing, or is small enough to be let finish.
_MOST_ANCESTORS = 3000
_FEW = 60
_MOST_NAMES = 10
_ONE_IN = 10  # of a pile's deliveries are traced to their first messages
_MOST_IN_PILE = 50_000
_DEADLINE = 60.0
_BATCH = 500
_TRIES = 200  # to bring a loop to rest. One that is fed from outside never is, and other chores are waiting.
_LOOSE_REMEDY = (
    "No one task holds them, so the loop's deliveries were made dead letters. If that is a fault, discard them and "
    "mend the handlers. If it is meant, replay them, as often as the loop is stopped, and in future begin such work "
    "with bus.start and a budget of messages. Either command takes them all with: --failed --error 'A loop seems'"
)


class LoopGuard:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def look(self) -> int:
        """Returns how many trees it looked at."""
        samples = await self._db.fetch_once(sql.sample_messages)
        for root_id, positions in samples:
            if kinds := await self._loop_among(positions):
                await (self._pause(root_id, kinds) if root_id else self._stop(kinds))
        return len(samples)

    async def _loop_among(self, positions: list[int]) -> set[Kind]:
        # A loop with many stages shows only far back, and fewer messages can be followed further.
        for chosen in (positions, positions[-_FEW:]):
            kinds = branching_loop(links := await self._links(chosen, _MOST_ANCESTORS))
            if kinds or len(links) < _MOST_ANCESTORS:
                break
        return kinds

    async def _pause(self, root_id: str, kinds: set[Kind]) -> None:
        if await self._db.transact(partial(_pause, root_id, kinds)):
            log.warning("Task %r is paused. %s %s", root_id, _finding(kinds), control.LOOP_REMEDY)

    async def _stop(self, kinds: set[Kind]) -> None:
        pairs = [kind.type for kind in kinds], [kind.sender for kind in kinds]
        # Like a tree, what descends from one first message must pile up by itself: many small jobs are no loop.
        for tenant, pile in await self._db.fetch(sql.sample_loose_piles, *pairs, _ONE_IN, _PILE):
            if largest_family(await self._links(pile, _MOST_IN_PILE), pile) * _ONE_IN >= _PILE:
                await self._make_dead_letters((tenant, *pairs), f"{_finding(kinds)} {_LOOSE_REMEDY}")

    async def _make_dead_letters(self, loop: tuple[object, ...], error: str) -> None:
        value, tries = partial(self._db.value, deadline=_DEADLINE), _TRIES
        while True:
            if tries and await value(sql.put_off_loop, *loop):
                tries -= 1
            elif await value(sql.stop_loop, *loop, error, _BATCH) < (1 if tries else _BATCH):
                break
        log.warning("%s", error)

    async def _links(self, positions: list[int], most: int) -> list[Link]:
        rows = await self._db.fetch_once(sql.ancestry, positions, most)
        return [Link(at, id, cause, Kind(type, by)) for at, id, cause, type, by in rows]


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
