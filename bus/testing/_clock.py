"""The clock of a scratch database, which runs like the real one but may be set ahead of it."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._engine.ticker import Schedule, tick_after
from postbus._model.addressing import encoded
from postbus._model.declaration import Declaration

sql = Statements(__file__)

_POLL = 0.01


@dataclass(frozen=True)
class ClockReading:
    lead: timedelta  # how far the clock is ahead of the real one
    next_lead: timedelta | None  # the lead at which the next timer, deadline or tick is due
    is_in_backoff: bool  # nothing can run, and something waits for a retry or a rate


class Clock:
    def __init__(self, db: Database, agents: Mapping[str, Declaration], schedules: Mapping[str, Schedule]) -> None:
        self._db = db
        self._handles = json.dumps({name: list(agent.routing.types) for name, agent in agents.items()})
        self._schedules = schedules

    async def read(self) -> ClockReading:
        # The statement needs one snapshot, or a chore could become a delivery between its reads of the two.
        async with self._db.connection() as connection, connection.transaction(isolation="repeatable_read"):
            (row,) = await connection.fetch(sql.read_clock, self._handles, list(self._schedules))
        now, lead = row["now"], row["lead"]
        ticks = [self._next_tick(name, last_tick, now) for name, last_tick in row["ticks"]]
        next_at = min(filter(None, [row["next_at"], *ticks]), key=datetime.timestamp, default=None)
        if next_at is None:
            return ClockReading(lead, None, is_in_backoff=False)
        return ClockReading(
            lead, lead + max(next_at - now, timedelta()), is_in_backoff=row["has_backoff"] and next_at > now
        )

    async def set_lead(self, lead: timedelta) -> None:
        await self._db.fetch(await self._db.value(sql.statement_to_set_clock, lead))

    async def skip_backoffs(self) -> None:
        """Runs beside a worker until cancelled. It jumps no timer, so events keep their real order."""
        while True:
            await asyncio.sleep(_POLL)
            reading = await self.read()
            if reading.is_in_backoff and reading.next_lead is not None:
                await self.set_lead(reading.next_lead)

    def _next_tick(self, name: str, last_tick: datetime, now: datetime) -> datetime | None:
        schedule = self._schedules[name]
        tick = tick_after(schedule, last_tick)
        if tick and tick <= now and callable(schedule.message):
            # This raises the error of a schedule's function. A worker only logs it, and the clock would wait for ever.
            encoded(schedule.message(tick))
        return tick
