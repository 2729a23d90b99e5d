"""The clock of a scratch database, which runs like the real one but may be set ahead of it."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim

from postbus._db.database import Database
from postbus._engine.ticker import Schedule
from postbus._model.addressing import encoded
from postbus._model.declaration import Declaration

_OUTLOOK = """
WITH clock AS (
    SELECT postbus._now() AS now
), throttled AS (
    SELECT agent, min(at) + rate_period AS frees_at FROM postbus._starts JOIN postbus._agents ON name = agent, clock
    WHERE at > now - rate_period GROUP BY agent, rate_period, rate_count HAVING sum(count) >= rate_count
), events AS (
    SELECT CASE state WHEN 'running' THEN now ELSE greatest(run_at, frees_at) END AS at,
        run_at <= now OR state = 'ready' AND runs > 0 AS is_rest
    FROM postbus._deliveries LEFT JOIN throttled USING (agent), clock
    WHERE $1::jsonb -> agent ? type AND state IN ('ready', 'waiting', 'running')
    UNION ALL
    SELECT deadline, false FROM postbus._tasks WHERE outcome IS NULL
)
SELECT now, postbus._skipped() AS lead,
    (SELECT min(at) FROM events WHERE at < 'infinity') AS next_at,
    EXISTS (SELECT FROM events WHERE is_rest) AND postbus._due_chores() = '{}' AS has_rest,
    array(SELECT ROW(name, last_tick) FROM postbus._schedules WHERE name = ANY ($2)) AS ticks
FROM clock
"""
_SET_LEAD = """
CREATE OR REPLACE FUNCTION postbus._skipped() RETURNS interval LANGUAGE sql STABLE PARALLEL SAFE
AS $$ SELECT interval '{:.6f} seconds' $$
"""
_POLL = 0.01


@dataclass(frozen=True)
class Outlook:
    lead: timedelta  # how far the clock is ahead of the real one
    next_lead: timedelta | None  # the lead at which the next timer, deadline or tick is due
    is_resting: bool  # nothing can run, and something waits for a retry or a rate


class Clock:
    def __init__(self, db: Database, agents: Mapping[str, Declaration], schedules: Mapping[str, Schedule]) -> None:
        self._db = db
        self._handles = json.dumps({name: list(agent.routing.types) for name, agent in agents.items()})
        self._schedules = schedules

    async def outlook(self) -> Outlook:
        # One snapshot, or a chore could turn into a delivery between the looks at the two.
        async with self._db.connection() as connection, connection.transaction(isolation="repeatable_read"):
            (row,) = await connection.fetch(_OUTLOOK, self._handles, list(self._schedules))
        now, lead = row["now"], row["lead"]
        ticks = [self._next_tick(name, last_tick, now) for name, last_tick in row["ticks"]]
        next_at = min(filter(None, [row["next_at"], *ticks]), key=datetime.timestamp, default=None)
        if next_at is None:
            return Outlook(lead, None, is_resting=False)
        return Outlook(lead, lead + max(next_at - now, timedelta()), is_resting=row["has_rest"] and next_at > now)

    async def set_lead(self, lead: timedelta) -> None:
        await self._db.fetch(_SET_LEAD.format(lead.total_seconds()))

    async def skip_rests(self) -> None:
        """Runs beside a worker until cancelled. It jumps no timer, so events keep their real order."""
        while True:
            await asyncio.sleep(_POLL)
            outlook = await self.outlook()
            if outlook.is_resting and outlook.next_lead is not None:
                await self.set_lead(outlook.next_lead)

    def _next_tick(self, name: str, last_tick: datetime, now: datetime) -> datetime | None:
        schedule = self._schedules[name]
        ticks = CronSim(schedule.cron, last_tick.astimezone(ZoneInfo(schedule.timezone)))
        tick = next((tick for tick in ticks if tick > last_tick), None)  # a repeated hour can give an earlier one
        if tick and tick <= now and callable(schedule.message):
            # Raises what a worker only logs, while the clock would wait at this tick for ever.
            encoded(schedule.message(tick))
        return tick
