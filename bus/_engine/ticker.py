"""Fires cron schedules, once per tick across all of an application's workers.

Workers fire at the stored times, whatever they declare, so old and new code agree during a deploy.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial

import asyncpg

from postbus._db.database import Database, StatementCancelled
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.schedule import Schedule, Times, tick_row
from postbus._engine.schedule_marks import Marks
from postbus._model.error_logs import log_unstored
from postbus._model.errors import Conflict, DatabaseUnavailable

log = logging.getLogger("postbus")
sql = Statements(__file__)

_CONFIRM_EVERY = timedelta(seconds=5)
_GIVEN_UP_AFTER = timedelta(seconds=15)  # the stored times, if nobody has confirmed them


class Ticker:
    def __init__(self, db: Database, schedules: dict[str, Schedule], agents: Iterable[str] = ()) -> None:
        self._db = db
        self._schedules = schedules
        self._marks = {name: Marks(schedule, agents) for name, schedule in schedules.items()}

    async def store(self) -> None:
        if self._schedules:
            await self._db.transact(partial(self._store, self._schedules.values(), True))

    async def run(self) -> None:
        while True:
            try:
                pause = await self.fire_due()
            except DatabaseUnavailable:
                pause = 1
            except StatementCancelled as error:
                log.warning("%s Trying again.", error)
                pause = 1
            await asyncio.sleep(pause)

    async def fire_due(self) -> float:
        """Returns how long to rest. Only the database's clock is read."""
        pause = 1.0 if self._schedules else 3600
        for schedule, row in await self._read():
            if row is None or (_times(row) != Times.of(schedule) and not _is_declared(row)):
                await self._db.transact(partial(self._store, [schedule], False))
                return await self.fire_due()
            times, now, which = _times(row), row["now"], (schedule.name, row["number"])
            if times == Times.of(schedule) and now - row["confirmed_at"] > _CONFIRM_EVERY:
                await self._db.fetch(sql.confirm_schedule, *which, *times)
            following = times.after(row["last_tick"])
            if following is None or following > now:
                pause = min(pause, (following - now).total_seconds()) if following else pause
                continue
            tick = max(following, times.latest(now) or following)
            try:
                message = tick_row(schedule, tick, row["number"])
            except Exception as error:
                log_unstored(f"Schedule {schedule.name!r} cannot make its message, and fires as soon as it can.", error)
                continue
            try:
                await self._db.fetch(sql.fire_schedule, *which, *times, tick, [message])
            except Conflict as error:  # its tenant is being erased, or another has the tick's id
                log.warning("Schedule %r fires as soon as it can. %s", schedule.name, error)
                continue
            pause = 0
        return pause

    async def next_ticks(self) -> list[tuple[Schedule, datetime]]:
        ticks = ((schedule, row and _times(row).after(row["last_tick"])) for schedule, row in await self._read())
        return [(schedule, tick) for schedule, tick in ticks if tick]

    async def _read(self) -> Iterator[tuple[Schedule, asyncpg.Record | None]]:
        rows = await self._db.fetch(sql.stored_schedules, list(self._schedules)) if self._schedules else []
        return (
            (schedule, self._marks[name].own(row for row in rows if row["name"] == name and row["cron"]))
            for name, schedule in self._schedules.items()
        )

    async def _store(self, schedules: Iterable[Schedule], is_opening: bool, connection: Connection) -> None:
        await connection.execute(sql.lock_schedules)
        for schedule in schedules:
            name, marks, times = schedule.name, self._marks[schedule.name], Times.of(schedule)
            rows = await connection.fetch(sql.stored_schedules, [name])
            row = marks.own(rows) or await connection.fetchrow(sql.add_schedule, name)
            assert row is not None
            which = name, row["number"]
            if row["cron"] is None and rows and row["number"] > 1:
                log.warning(
                    "Schedule %r gets ticks of its own, apart from another application's of that name. If that one is "
                    "an earlier version of this, stop its workers, or both will fire.",
                    name,
                )
            await connection.execute(sql.mark_schedule, *which, list(marks.agents), list(marks.messages))
            last_tick = row["last_tick"]
            if row["cron"] is not None and _times(row) != times:
                # While the stored times are still declared, the ones that they replaced are a late worker's.
                if _is_declared(row) and (not is_opening or row["replaced"] == list(times)):
                    continue
                last_tick = max(last_tick, _start_of_change(row, times) if is_opening else row["confirmed_at"])
            await connection.execute(sql.declare_schedule, *which, *times, marks.digest, last_tick)


def _times(row: asyncpg.Record) -> Times:
    return Times(row["cron"], row["timezone"])


def _is_declared(row: asyncpg.Record) -> bool:
    return bool(row["now"] - row["confirmed_at"] < _GIVEN_UP_AFTER)


def _start_of_change(row: asyncpg.Record, times: Times) -> datetime:
    """Now, unless a worker is about to fire a tick that the old and the new times share."""
    now: datetime = row["now"]
    due = _times(row).after(max(row["last_tick"], now - _GIVEN_UP_AFTER))
    before = due and due - timedelta(seconds=1)
    return min(before, now) if before and _is_declared(row) and times.after(before) == due else now
