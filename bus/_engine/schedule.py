"""A cron schedule as it is declared, and its ticks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from postbus._model import addressing, checks
from postbus._model.errors import DeclarationError, InvalidInput
from postbus._model.message import Message
from postbus._model.rows import MessageRow

_MINUTE = timedelta(minutes=1)


@dataclass(frozen=True)
class Schedule:
    """Publishes a message at each tick of a cron expression, or with `start=True` starts a task with it.

    `message` may be a function of the tick's time. A new or changed schedule fires from its next tick on. Of the
    ticks missed while no worker ran, the latest fires once and the others are skipped.

    `to` sends it to one agent. A task then completes with what that agent's handler returns.
    """

    name: str
    cron: str
    message: Message | Callable[[datetime], Message]
    _: KW_ONLY
    timezone: str = "UTC"
    topic: str | None = None
    key: str | None = None
    start: bool = False
    to: addressing.Recipient | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        try:
            checks.text("its name", self.name, checks.MAX_NAME_BYTES)
            CronSim(self.cron, datetime.now(ZoneInfo(self.timezone)))
            if isinstance(self.message, type) or not callable(self.message):
                tick_row(self, datetime.now(UTC))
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


def tick_row(schedule: Schedule, tick: datetime, number: int = 1) -> MessageRow:
    """`number` counts the applications that have a schedule of this name."""
    made: Any = schedule.message
    if callable(made) and not isinstance(made, type):
        made = made(tick.astimezone(ZoneInfo(schedule.timezone)))
    content = addressing.encoded(made)
    id = f"{schedule.name}{f'#{number}' if number > 1 else ''}@{tick.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    address = {name: getattr(schedule, name) for name in ("topic", "key", "to", "tenant")}
    if schedule.start:
        return addressing.starting(content, task_id=id, **address)
    return addressing.addressed(content, id=id, **address)


class Times(NamedTuple):
    """When a schedule fires. Its ticks are in UTC, since local times compare wrongly in a repeated hour."""

    cron: str
    timezone: str

    @classmethod
    def of(cls, schedule: Schedule) -> "Times":
        return cls(" ".join(schedule.cron.upper().split()), schedule.timezone)

    def after(self, last: datetime) -> datetime | None:
        return next((tick for tick in self._ticks(last - _MINUTE, reverse=False) if tick > last), None)

    def latest(self, now: datetime) -> datetime | None:
        return next((tick for tick in self._ticks(now + _MINUTE, reverse=True) if tick <= now), None)

    def _ticks(self, start: datetime, *, reverse: bool) -> Iterator[datetime]:
        """cronsim minds daylight saving only with five fields, so the seconds are added here."""
        start = start.astimezone(ZoneInfo(self.timezone))
        seconds = sorted(CronSim(self.cron, start).seconds, reverse=reverse)
        for minute in CronSim(" ".join(self.cron.split()[-5:]), start, reverse=reverse):
            yield from (minute.astimezone(UTC) + timedelta(seconds=second) for second in seconds)
