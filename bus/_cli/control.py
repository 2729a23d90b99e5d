"""`postbus cancel`, `pause`, `resume`, `budget` and `signal`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from postbus._cli.common import DsnOption, JsonOption, TaskArgument, print_json, say, with_database
from postbus._errors import PostbusError

if TYPE_CHECKING:
    from postbus._storage.database import Database

# Messages are counted only under a limit.
_BUDGET = """
SELECT max_messages, CASE WHEN max_messages IS NOT NULL THEN spent_messages END AS spent_messages,
    max_tokens, spent_tokens, max_cost, spent_cost
FROM postbus._tasks WHERE task_id = $1
"""
_AWAITED = """
SELECT array_agg(DISTINCT s.awaits) FROM postbus._steps s JOIN postbus._deliveries d ON d.id = s.delivery_id
WHERE s.task_id = $1 AND s.kind = 'signal' AND s.status = 'waiting'
"""
_PARTS = ("messages", "tokens", "cost")


def cancel(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """End a task for good, running handlers included."""
    from postbus import _control

    changed, status = _change(dsn, task, _control.cancel)
    if status != "cancelled":
        raise PostbusError(f"Task {task!r} has already ended, and stays {status}.")
    _report(as_json, task, status, f"Cancelled task {task!r}." if changed else "It was cancelled already.")


def pause(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Start nothing more in a task until it is resumed."""
    from postbus import _control

    _, status = _change(dsn, task, _control.pause)
    if status != "paused":
        raise PostbusError(f"Task {task!r} has already ended, and stays {status}.")
    _report(as_json, task, status, f"Task {task!r} is paused. Running handlers stop after their current steps.")


def resume(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Let a paused task go on."""
    from postbus import _control

    changed, status = _change(dsn, task, _control.resume)
    text = f"Resumed task {task!r}." if changed else f"Task {task!r} was not paused. Its status is {status}."
    _report(as_json, task, status, text)


def budget(
    task: TaskArgument,
    messages: Annotated[int | None, typer.Option(min=1, metavar="N", help="The new limit on messages.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The new limit on tokens.")] = None,
    cost: Annotated[float | None, typer.Option(min=0, metavar="AMOUNT", help="The new limit on cost.")] = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show or set a task's budget.

    A limit counts from the task's start. With room again, a task that its budget paused goes on.
    """
    from postbus import _checks, _control
    from postbus._policies import Budget

    _checks.text("The task id", task)
    limits = Budget(messages=messages, tokens=tokens, cost=cost)

    async def work(db: "Database") -> tuple[str, Any]:
        if limits != Budget():
            await _control.set_budget(db, task, limits)
        return await _control.status(db, task), (await db.fetch(_BUDGET, task))[0]

    status, row = with_database(dsn, work)
    parts = {part: {"spent": row[f"spent_{part}"], "limit": row[f"max_{part}"]} for part in _PARTS}
    if as_json:
        print_json({"task_id": task, "status": status, **parts})
        return
    say(f"Task {task!r}: {status}")
    for part, amounts in parts.items():
        spent, limit = amounts.values()
        used = "not counted" if spent is None else f"{spent:,} spent"
        say(f"  {part}: {used}, " + ("no limit" if limit is None else f"limit {limit:,}"))


def signal(
    task: TaskArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to ctx.wait_for.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help="The value that it returns.")] = "null",
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The same id twice is one signal.")] = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send a value to a task's ctx.wait_for.

    A signal that nothing awaits yet is kept.
    """
    from postbus import _checks, _control
    from postbus._envelope import new_id
    from postbus.recovery._json_text import json_value

    _checks.text("The task id", task)
    _checks.text("The signal's name", name, _checks.MAX_NAME_BYTES)
    signal_id = new_id() if id is None else _checks.text("id", id)
    text = json_value("The value", value)

    async def work(db: "Database") -> list[str]:
        awaited = await db.value(_AWAITED, task)  # first, since a worker may take the signal at once
        if not await db.value("SELECT postbus._signal($1, $2, $3, $4)", task, name, text, signal_id):
            raise _control.no_such_task(task)
        return awaited or []

    awaited = with_database(dsn, work)
    if as_json:
        print_json({"task_id": task, "name": name, "id": signal_id, "awaited": name in awaited})
    elif name in awaited:
        say(f"Sent {name!r} to task {task!r}.")
    else:
        others = f" The task waits for {', '.join(map(repr, awaited))}." if awaited else ""
        say(f"Nothing in task {task!r} waits for {name!r} now, so the signal is kept.{others}")


def _change(dsn: str | None, task: str, action: Callable[["Database", str], Awaitable[bool]]) -> tuple[bool, str]:
    from postbus import _checks, _control

    async def work(db: "Database") -> tuple[bool, str]:
        return await action(db, _checks.text("The task id", task)), await _control.status(db, task)

    return with_database(dsn, work)


def _report(as_json: bool, task: str, status: str, text: str) -> None:
    if as_json:
        print_json({"task_id": task, "status": status})
    else:
        say(text)
