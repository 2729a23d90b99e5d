"""The forks that a task has already. One may have done the job that a repair would do again."""

from dataclasses import dataclass

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._wording import command

sql = Statements(__file__)

_NAMED = 5


@dataclass(frozen=True)
class Forks:
    text: str
    explain: str  # the command for the newest

    def warning(self) -> str:
        return f"{self.text} A replay, another fork or a new start would repeat what was done there."


async def forks_of(connection: Connection, task_id: str | None) -> Forks | None:
    if not (rows := await connection.fetch(sql.forks, task_id)):
        return None
    names = [
        f"{id!r} ({status or 'pruned'}{'' if original == task_id else f', a fork of its ancestor {original!r}'})"
        for id, original, status in rows[:_NAMED]
    ]
    text = f"Task {task_id!r} has been forked already: {', '.join(names)}{' and more' * (len(rows) > _NAMED)}."
    newest = next((row["task_id"] for row in rows if row["status"]), None)
    return Forks(text, command("explain", newest) if newest else command("show", rows[0]["original"]))
