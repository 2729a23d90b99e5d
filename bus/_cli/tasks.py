"""`postbus tasks`."""

import json
from typing import Annotated, Literal

import typer

from postbus._cli.common import STATUS_COLOURS, DsnOption, JsonOption, note, one_line, print_json, say, with_database

Status = Literal["running", "waiting", "stalled", "failed", "paused", "completed", "cancelled", "timed_out"]

_SUMMARY = 80
# The result is the stored text, which keeps its order of keys. A listing needs only its start.
_TASKS = """
SELECT task_id, status, (SELECT left(result, $3) FROM postbus._tasks r WHERE r.task_id = t.task_id) AS result, error,
    created_at, finished_at, deadline, tokens, cost
FROM postbus.tasks t WHERE $1::text IS NULL OR status = $1 ORDER BY created_at DESC, task_id DESC LIMIT $2
"""


def tasks(
    status: Annotated[Status | None, typer.Option(help="Only tasks with this status.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="At most this many.")] = 50,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """List tasks, the newest first."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from postbus._checks import MAX_VALUE_BYTES
    from postbus._storage.database import LONG_DEADLINE
    from postbus.recovery._wording import instant

    length = MAX_VALUE_BYTES if as_json else _SUMMARY + 1
    found = with_database(dsn, lambda db: db.fetch(_TASKS, status, limit + 1, length, deadline=LONG_DEADLINE))
    rows = found[:limit]
    if as_json:
        print_json([dict(row) | {"result": json.loads(row["result"] or "null")} for row in rows])
    elif rows:
        table = Table("TASK", "STATUS", "CREATED", "RESULT OR ERROR", box=None, pad_edge=False)
        for row in rows:
            summary = one_line(row["error"] or row["result"] or "")
            table.add_row(
                Text(one_line(row["task_id"])),
                Text(row["status"], STATUS_COLOURS.get(row["status"], "")),
                instant(row["created_at"]),
                Text(summary if len(summary) <= _SUMMARY else f"{summary[: _SUMMARY - 3]}..."),
            )
        # Wider than any id, so that Rich neither cuts nor folds one.
        Console(width=10_000, height=25).print(table)
    else:
        say(f"No task is {status}." if status else "There are no tasks. `postbus publish --start` starts one.")
    if len(found) > limit:
        note(f"These are the newest {limit:,}. Raise --limit for more.")
