"""Which deliveries an operator means. Replay and discard share it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import NotFound, no_such_task

sql = Statements(__file__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Every part that is set must hold. `error`, `since` and `until` look at a delivery's last failure.

    `failed` leaves out cancelled and timed-out tasks. A timedelta is that long ago.
    """

    task_ids: Sequence[str] = ()
    failed: bool = False
    message_id: str | None = None
    delivery_ids: Sequence[int] | None = None
    agent: str | None = None
    key: str | None = None
    error: str | None = None
    since: datetime | timedelta | None = None
    until: datetime | timedelta | None = None

    def __post_init__(self) -> None:
        for task_id in self.task_ids:
            checks.text("The task id", task_id)
        # A task's first message has an id that is longer than the task's.
        texts = {"message id": self.message_id, "agent": self.agent, "key": self.key, "error": self.error}
        for name, value in texts.items():
            if value is not None:
                checks.text(f"The {name}", value, 8 * checks.MAX_ID_BYTES)

    @property
    def is_filtered(self) -> bool:
        return any(part is not None for part in (self.agent, self.key, self.error, self.since, self.until))

    async def find(self, connection: Connection, *, pending: bool = False) -> list[asyncpg.Record]:
        """The matching dead letters or, with `pending`, unfinished deliveries that are not running."""
        await connection.execute(sql.plan_for_each_call)
        filters = (list(self.task_ids) or None, self.message_id, self.delivery_ids, self.agent, self.key, self.error)
        times = (*_instant_or_age(self.since), *_instant_or_age(self.until))
        return await connection.fetch(sql.find_deliveries, pending, *filters, *times, self.failed)

    async def lock(self, connection: Connection, ids: list[int], *, pending: bool = False) -> list[asyncpg.Record]:
        """Locks what `find` gave, and returns what still matches: a replay or a worker may have taken some since."""
        locked = [id for (id,) in await connection.fetch(sql.lock_deliveries, pending, ids)]
        return await replace(self, delivery_ids=locked).find(connection, pending=pending)

    async def named_tasks(self, connection: Connection) -> list[str]:
        """The tasks named outright or through a message. Raises NotFound for a name that does not exist."""
        if (unknown := await connection.fetchval(sql.first_unknown_task, self.task_ids)) is not None:
            raise no_such_task(unknown)
        named = set(self.task_ids)
        if self.message_id is not None:
            if (row := await connection.fetchrow(sql.task_of_message, self.message_id)) is None:
                raise NotFound(f"There is no message {self.message_id!r}. `postbus show TASK` lists a task's messages.")
            named.add(row["task_id"])
        return sorted(named - {None})


def _instant_or_age(bound: datetime | timedelta | None) -> tuple[datetime | None, timedelta | None]:
    return (None, bound) if isinstance(bound, timedelta) else (bound, None)
