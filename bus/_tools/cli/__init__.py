"""The command line. Commands import the engine inside their functions, so that `--help` starts quickly."""

from collections.abc import Sequence

import typer

from postbus._tools.cli import (
    answers,
    chaos,
    control,
    db,
    demo,
    doctor,
    erase,
    fork,
    publish,
    repair,
    run,
    serve,
    show,
    state,
    sweep,
    tail,
    tasks,
    tokens,
    verify,
    worker,
)
from postbus._tools.cli.output import reporting_errors

app = typer.Typer(
    help="A durable outbox/inbox event bus on Postgres. With no --dsn or POSTBUS_DSN, it uses the embedded database.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

# In the order that --help lists them.
for _command in (
    demo.demo,
    db.migrate,
    worker.worker,
    verify.verify,
    serve.serve,
    run.run,
    publish.publish,
    tasks.tasks,
    show.show,
    show.explain,
    tail.tail,
    repair.replay,
    repair.discard,
    repair.settle,
    fork.fork,
    control.cancel,
    control.pause,
    control.resume,
    control.budget,
    control.price,
    answers.waits,
    answers.answer,
    answers.signal,
    state.rebuild,
    state.backfill,
    sweep.sweep,
    doctor.doctor,
    doctor.unsubscribe,
    sweep.prune,
    erase.erase,
    chaos.chaos,
):
    app.command()(_command)
app.add_typer(state.app, name="state")
app.add_typer(tokens.app, name="token")
app.add_typer(db.app, name="db")


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit: 0 done, 1 failed, 2 wrong usage."""
    with reporting_errors():
        app(arguments, prog_name="postbus")
