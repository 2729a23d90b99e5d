"""`postbus cancel`, `pause`, `resume`, `budget` and `price`."""

import sys
from typing import Annotated

import typer

from postbus._model.errors import InvalidInput
from postbus._operations.reading.statuses import CancellableStatus
from postbus._tools.cli.options import DsnOption, JsonOption, TaskArgument, TenantOption, resolve_dsn, with_database
from postbus._tools.cli.output import note, one_line, print_result
from postbus.recovery._wording import counted


def cancel(
    tasks: Annotated[list[str] | None, typer.Argument(metavar="[TASK]...", help="The tasks' ids.")] = None,
    status: Annotated[
        CancellableStatus | None, typer.Option(help="Only tasks that have this status. With no TASK, all of those.")
    ] = None,
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="With no TASK: as for `postbus tasks`.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With no TASK: do not ask first.")] = False,
    tenant: TenantOption = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """End tasks and their descendants for good, running handlers included.

    Of a task that has ended, it stops what is outstanding, and the outcome stays.
    With --status and no TASK, it lists the tasks and asks. It then cancels those of them that still have that status.
    """
    from postbus._operations import control

    if not tasks and status is None:
        raise typer.BadParameter("name the tasks, or select them, as with --status stalled.", param_hint="TASK")
    if tasks and search is not None:
        raise typer.BadParameter("it selects tasks, so name none beside it.", param_hint="--search")
    if search == "":
        raise typer.BadParameter("it is empty. Pass a text, or leave it out.", param_hint="--search")
    url = resolve_dsn(dsn)
    if tasks and len(tasks) == 1 and status is None:
        changes = [with_database(url, lambda db: control.cancel(db, tasks[0], tenant=tenant))]
    else:
        ids = _confirmed(url, status, search, tenant, yes) if status and not tasks else tasks or []
        changes = with_database(url, lambda db: control.cancel_many(db, ids, if_status=status, tenant=tenant))
    for task_id, found, changed in changes:
        if changed and found == "cancelled":
            text = f"Cancelled task {task_id!r}."
        elif changed:
            text = f"Stopped what was outstanding of task {task_id!r}, which stays {found}."
        elif found == "cancelled":
            text = f"Task {task_id!r} was cancelled already."
        else:
            text = f"Left task {task_id!r} alone: " + (f"its status is {found}." if found else "there is no such task.")
        print_result(as_json, {"task_id": task_id, "status": found}, text)
    if not all(change.changed or change.status == "cancelled" for change in changes):
        raise typer.Exit(1)


def _confirmed(url: str, status: CancellableStatus, search: str | None, tenant: str | None, yes: bool) -> list[str]:
    from postbus._operations.reading.task_list import cancellable_ids

    ids = with_database(url, lambda db: cancellable_ids(db, status, search=search, tenant=tenant))
    if not ids:
        note(f"There is no {'such ' if search or tenant else ''}{status} task to cancel.")
    elif not yes:
        note("\n".join(f"  {one_line(task_id)}" for task_id in ids))
        what = ("the outstanding work of " if status == "completed" else "") + counted(len(ids), f"{status} task")
        if not sys.stdin.isatty():
            raise InvalidInput(f"This would cancel {what}, and there is no terminal to ask at. Pass --yes to do it.")
        typer.confirm(f"Cancel {what}, for good?", abort=True, err=True)
    return ids


def pause(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Start nothing more in a task or its descendants until it is resumed."""
    from postbus._operations import control

    change = with_database(dsn, lambda db: control.pause(db, task))
    paused = "is paused" if change.status == "paused" else f"stays {change.status}, and its outstanding work is paused"
    text = f"Task {task!r} {paused}. Running handlers stop after their current steps."
    print_result(as_json, {"task_id": task, "status": change.status}, text)


def resume(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Let a paused task go on."""
    from postbus._operations import control

    change = with_database(dsn, lambda db: control.resume(db, task))
    unchanged = f"Task {task!r} was not paused. Its status is {change.status}."
    text = f"Resumed task {task!r}." if change.changed else unchanged
    print_result(as_json, {"task_id": task, "status": change.status}, text)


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
    from postbus._model.policies import Budget
    from postbus._operations import control

    limits = Budget(messages=messages, tokens=tokens, cost=cost)
    sets = limits != Budget()
    funds = with_database(dsn, lambda db: control.set_budget(db, task, limits) if sets else control.budget(db, task))
    lines = [f"Task {task!r}: {funds['status']}"]
    for part in control.BUDGET_PARTS:
        spent, limit = funds[part]["spent"], funds[part]["limit"]
        used = "not counted" if spent is None else f"{control.figure(spent)} spent"
        if forgiven := funds[part].get("forgiven"):
            used += f", of which {control.figure(forgiven)} before it was stopped no longer count"
        lines.append(f"  {part}: {used}, " + ("no limit" if limit is None else f"limit {control.figure(limit)}"))
    if because := funds["paused_because"]:
        lines.append(f"The budget is set, but the task is paused. {because}" if sets else because)
    print_result(as_json, funds, "\n".join(lines))


def price(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Its name, as `postbus explain` gives it.")],
    input: Annotated[float, typer.Option(min=0, metavar="AMOUNT", help="The price of a million input tokens.")],
    output: Annotated[float, typer.Option(min=0, metavar="AMOUNT", help="The price of a million output tokens.")],
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """State a model's price, for all tasks.

    Its calls that had no price are charged, and the tasks that this paused go on.
    """
    from postbus._operations import prices

    stated = with_database(dsn, lambda db: prices.set_price(db, model, input, output))
    print_result(as_json, stated, f"Set the price of {model!r}, which resumed {counted(stated['resumed'], 'task')}.")
