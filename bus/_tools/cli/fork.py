"""`postbus fork`."""

from typing import Annotated

import typer

from postbus._tools.cli.options import BusDsnOption, JsonOption, TaskArgument, load_bus, with_database
from postbus._tools.cli.output import note, one_line, print_json, say
from postbus.recovery._wording import listed


def fork(
    task: TaskArgument,
    from_step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Reuse the work before this step. By default, none.")
    ] = None,
    payload: Annotated[str | None, typer.Option(metavar="JSON", help="Another payload for the first message.")] = None,
    task_id: Annotated[
        str | None, typer.Option("--task-id", metavar="ID", help="The fork's id. The same id twice is one fork.")
    ] = None,
    repeat: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Let the fork run this once=True or clean-up step again.")
    ] = None,
    target: Annotated[
        str | None, typer.Option("--bus", metavar="MODULE:BUS", help="The agents' code, to derive an earlier state.")
    ] = None,
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a new task that reuses another's work up to a step.

    It prints the new task's id. The original stays as it is.
    """
    from postbus.recovery.fork.forks import fork

    bus = None if target is None else load_bus(target, dsn)
    forked = with_database(
        bus._dsn if bus else dsn,
        lambda db: fork(
            db,
            task,
            from_step=from_step,
            payload=payload,
            task_id=task_id,
            repeat=repeat or (),
            agents=bus._declared if bus else None,
        ),
    )
    if as_json:
        print_json(forked)
        return
    say(one_line(forked.task_id))
    if forked.duplicate:
        note("That fork was made before, and stays as it was.")
    if forked.reused_steps:
        note(f"It reuses {listed(forked.reused_steps, 50)}.")
    for line in forked.notes:
        note(line)
