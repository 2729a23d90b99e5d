"""Which deliveries an operator means. Replay and discard share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from postbus._db.dsn import Connection
from postbus._model import checks
from postbus._model.errors import NotFound, no_such_task

_LAST_FAILURE = "(SELECT {} FROM postbus._failures f WHERE f.delivery_id = d.id ORDER BY f.id DESC LIMIT 1)"
LAST_ERROR = _LAST_FAILURE.format("error")
WAIT_TIMED_OUT = f"starts_with({LAST_ERROR}, 'TimeoutError')"
_FAILED_AT = _LAST_FAILURE.format("failed_at")
_NOT_HALTED = """NOT EXISTS (
    SELECT FROM postbus._tasks t WHERE t.task_id = d.task_id AND t.outcome IN ('cancelled', 'timed_out'))"""
_UNKNOWN_TASK = """
SELECT id FROM unnest($1::text[]) id WHERE NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = id) LIMIT 1
"""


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

    def condition(self) -> tuple[str, list[object]]:
        """SQL about `d`, a row of _deliveries, and its arguments."""
        parts = [
            ("d.task_id = ANY ({})", list(self.task_ids) or None),
            ("d.message_id = {}", self.message_id),
            ("d.id = ANY ({})", self.delivery_ids),
            ("d.agent = {}", self.agent),
            ("d.key = {}", self.key),
            (f"strpos({LAST_ERROR}, {{}}) > 0", self.error),
            (f"{_FAILED_AT} >= {_moment(self.since)}", self.since),
            (f"{_FAILED_AT} <= {_moment(self.until)}", self.until),
        ]
        given = [(sql, value) for sql, value in parts if value is not None]
        conditions = [sql.format(f"${number}") for number, (sql, _) in enumerate(given, 1)]
        return " AND ".join([*conditions, _NOT_HALTED if self.failed else "true"]), [value for _, value in given]

    async def named_tasks(self, connection: Connection) -> list[str]:
        """The tasks named outright or through a message. Raises NotFound for a name that does not exist."""
        if (unknown := await connection.fetchval(_UNKNOWN_TASK, self.task_ids)) is not None:
            raise no_such_task(unknown)
        named = set(self.task_ids)
        if self.message_id is not None:
            row = await connection.fetchrow("SELECT task_id FROM postbus.outbox WHERE message_id = $1", self.message_id)
            dead = "SELECT task_id FROM postbus._deliveries WHERE message_id = $1 AND state = 'dead'"
            if (row := row or await connection.fetchrow(dead, self.message_id)) is None:
                raise NotFound(f"There is no message {self.message_id!r}. `postbus show TASK` lists a task's messages.")
            named.add(row["task_id"])
        return sorted(named - {None})


def _moment(value: datetime | timedelta | None) -> str:
    return "(SELECT postbus._now() - {}::interval)" if isinstance(value, timedelta) else "{}"
