"""`postbus tasks`."""

import json
from typing import Annotated, Any

import typer

from postbus._model.checks import MAX_VALUE_BYTES
from postbus._operations.reading.statuses import TaskStatus
from postbus._tools.cli.options import DsnOption, JsonOption, TenantOption, with_database
from postbus._tools.cli.output import STATUS_COLOURS, note, one_line, print_json, print_table, say
from postbus.recovery._wording import instant

_SUMMARY = 80
_VALUES = ("result", "progress")


def tasks(
    status: Annotated[TaskStatus | None, typer.Option(help="Only tasks with this status.")] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A message's id, or a part of the task's id, type, error or result."),
    ] = None,
    parent: Annotated[str | None, typer.Option(metavar="TASK", help="Only the children of this task.")] = None,
    roots: Annotated[bool, typer.Option("--roots", help="Only tasks that have no parent.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="At most this many.")] = 50,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """List tasks, the newest first."""
    from postbus._operations.reading.task_list import list_tasks

    length = MAX_VALUE_BYTES if as_json else _SUMMARY + 1
    page = with_database(
        dsn,
        lambda db: list_tasks(
            db,
            status=status,
            search=search,
            parent=parent,
            roots=roots,
            limit=limit,
            result_length=length,
            tenant=tenant,
        ),
    )
    if as_json:
        print_json([row | {name: json.loads(row[name] or "null") for name in _VALUES} for row in page.items])
    elif page.items:
        _print(page.items)
    elif search or parent or tenant:
        say("No task matches.")
    else:
        say(f"No task is {status}." if status else "There are no tasks. `postbus publish --start` starts one.")
    if page.next_cursor:
        note(f"These are the newest {limit:,}. Raise --limit for more.")


def _print(tasks: list[dict[str, Any]]) -> None:
    """Tenants, parents and progress have columns only where some task has one."""
    from rich.text import Text

    columns = {
        "TASK": [Text(one_line(task["task_id"])) for task in tasks],
        "STATUS": [Text(task["status"], STATUS_COLOURS.get(task["status"], "")) for task in tasks],
        "CREATED": [Text(instant(task["created_at"])) for task in tasks],
        "TENANT": [Text(one_line(task["tenant"] or "")) for task in tasks],
        "PARENT": [Text(one_line(task["parent_id"] or "")) for task in tasks],
        "PROGRESS": [Text(_summary(task["progress"])) for task in tasks],
        "RESULT OR ERROR": [Text(_summary(task["error"] or task["result"])) for task in tasks],
    }
    for name in ("TENANT", "PARENT", "PROGRESS"):
        if not any(columns[name]):
            del columns[name]
    print_table(list(columns), zip(*columns.values(), strict=True))


def _summary(text: str | None) -> str:
    line = one_line(text or "")
    return line if len(line) <= _SUMMARY else f"{line[: _SUMMARY - 3]}..."
