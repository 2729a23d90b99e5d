"""`postbus explain`."""

import os

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, TaskArgument, with_database
from postbus._tools.cli.output import note, one_line, print_json, say, tinted


def explain(task: TaskArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Say why a task has not completed, and how to mend it."""
    from postbus.recovery.explain.findings import explain

    explanation = with_database(dsn, lambda db: explain(db, task))
    if as_json:
        print_json(explanation)
        return
    typer.echo(f"Task {one_line(task)}: {tinted(explanation.status)}")
    for finding in explanation.findings:
        say(f"\n{finding.text}")
        for command in finding.commands:
            say(f"  {command}")
    if dsn and dsn != os.environ.get("POSTBUS_DSN"):  # the URL may hold a password, so the commands leave it out
        note("\nThese commands need your --dsn too.")
