"""Cron schedules, which fire once per tick across all workers."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model import addressing, checks
from postbus._model.errors import DatabaseUnavailable, DeclarationError, InvalidInput
from postbus._model.message import Message
from postbus._model.rows import MessageRow

log = logging.getLogger("postbus")
sql = Statements(__file__)


@dataclass(frozen=True)
class Schedule:
    """Publishes a message at each tick of a cron expression, or with `start=True` starts a task with it.

    `message` may be a function of the tick's time. A new schedule fires from its next tick on. Of the
    ticks missed while no worker ran, the latest fires once and the others are skipped.
    """

    name: str
    cron: str
    message: Message | Callable[[datetime], Message]
    _: KW_ONLY
    timezone: str = "UTC"
    topic: str | None = None
    key: str | None = None
    start: bool = False

    def __post_init__(self) -> None:
        try:
            checks.text("its name", self.name, checks.MAX_NAME_BYTES)
            CronSim(self.cron, datetime.now(ZoneInfo(self.timezone)))
            if isinstance(self.message, type) or not callable(self.message):
                _row(self, datetime.now(UTC))
        except CronSimError as error:
            problem = f"{self.cron!r} is no cron expression ({error}). Write five fields, as in '0 9 * * MON-FRI'."
        except InvalidInput as error:
            problem = str(error)
        except (KeyError, ValueError, OSError):
            problem = f"the time zone {self.timezone!r} is unknown. Use a name such as 'Europe/Berlin'."
        else:
            return
        raise DeclarationError(f"Schedule {self.name!r}: {problem}")


def by_name(schedules: Iterable[Schedule]) -> dict[str, Schedule]:
    named: dict[str, Schedule] = {}
    for schedule in schedules:
        if named.setdefault(schedule.name, schedule) is not schedule:
            raise DeclarationError(f"Two schedules are named {schedule.name!r}. Rename one.")
    return named


def tick_after(schedule: Schedule, last: datetime) -> datetime | None:
    ticks = CronSim(schedule.cron, last.astimezone(ZoneInfo(schedule.timezone)))
    return next((tick for tick in ticks if tick > last), None)  # a repeated hour can give an earlier one


def _row(schedule: Schedule, tick: datetime) -> MessageRow:
    made: Any = schedule.message
    content = addressing.encoded(made(tick) if callable(made) and not isinstance(made, type) else made)
    id = f"{schedule.name}@{tick.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    if schedule.start:
        return addressing.starting(content, task_id=id, topic=schedule.topic, key=schedule.key)
    return addressing.addressed(content, id=id, topic=schedule.topic, key=schedule.key)


class Ticker:
    def __init__(self, db: Database, schedules: dict[str, Schedule]) -> None:
        self._db = db
        self._schedules = schedules

    async def store(self) -> None:
        if self._schedules:
            await self._db.fetch(sql.store_schedules, list(self._schedules))

    async def run(self) -> None:
        while True:
            try:
                pause = await self.fire_due()
            except DatabaseUnavailable:
                pause = 1
            await asyncio.sleep(pause)

    async def fire_due(self) -> float:
        """Returns how long to rest. Only the database's clock is read."""
        if not self._schedules:
            return 3600
        pause = 1.0
        for name, last_tick, now in await self._db.fetch(sql.last_ticks, list(self._schedules)):
            schedule = self._schedules[name]
            zone = ZoneInfo(schedule.timezone)
            following = tick_after(schedule, last_tick)
            if following is None or following > now:
                pause = min(pause, (following - now).total_seconds()) if following else pause
                continue
            earlier = CronSim(schedule.cron, (now + timedelta(seconds=1)).astimezone(zone), reverse=True)
            tick = max(following, next((t for t in earlier if t <= now), following), key=datetime.timestamp)
            try:
                row = _row(schedule, tick)
            except Exception:
                log.exception("Schedule %r cannot make its message, and fires as soon as it can.", name)
                continue
            await self._db.fetch(sql.fire_schedule, name, tick, [row])
            pause = 0
        return pause
