"""`postbus chaos`."""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._tools.cli.options import JsonOption
from postbus._tools.cli.output import note, print_result

if TYPE_CHECKING:
    from postbus._tools.chaos.trial import Status

_MAX_DURATION = 4 * 3600  # the checker holds the whole history in memory
_SECONDS_PER_KILL = 2
_SECONDS_PER_CRASH = 20
_LINE_EVERY = 10


def chaos(
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63, metavar="N", help="Picks the work and the faults. By default random."),
    ] = None,
    duration: Annotated[
        float, typer.Option(min=1, max=_MAX_DURATION, metavar="SECONDS", help="Inject faults for at least this long.")
    ] = 60,
    kills: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Kill this many workers. By default one in 2 s.")
    ] = None,
    crashes: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Crash the private server this often. By default once in 20 s."),
    ] = None,
    workers: Annotated[int, typer.Option(min=3, max=16, metavar="N", help="Worker processes.")] = 4,
    dsn: Annotated[
        str | None,
        typer.Option(
            "--dsn",
            envvar="POSTBUS_DSN",
            metavar="URL",
            help="The server to make a scratch database on. By default a private one, which is crashed too.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a workload under random faults, and check that nothing is lost, doubled or out of order.

    It works in a scratch database, which is kept only if the check fails.
    """
    if math.isnan(duration):
        raise typer.BadParameter("it is not a number. Pass seconds, as in 60.", param_hint="--duration")
    if dsn == "":
        raise typer.BadParameter("it is empty. Pass a URL, or leave it out.", param_hint="--dsn")
    if dsn and crashes:
        raise typer.BadParameter(
            "your own server is never crashed. Run with no --dsn or POSTBUS_DSN to use a private one.",
            param_hint="--crashes",
        )

    from postbus._db.dsn import Dsn
    from postbus._tools.chaos import trial

    if crashes is None:
        crashes = 0 if dsn else math.ceil(duration / _SECONDS_PER_CRASH)
    kills = math.ceil(duration / _SECONDS_PER_KILL) if kills is None else kills
    plan = trial.Plan(secrets.randbelow(10**6) if seed is None else seed, duration, workers, kills, crashes)
    if dsn:
        note(f"Seed {plan.seed}, in a scratch database beside {Dsn.resolve(dsn).place}.")
    else:
        note(f"Seed {plan.seed}, on a private embedded server (no --dsn or POSTBUS_DSN).")
    with _progress() as show:
        report = trial.run(dsn, plan, show)
    print_result(as_json, report.as_json(), report.as_text())
    raise typer.Exit(0 if report.passed else 1)


@contextmanager
def _progress() -> Iterator[Callable[["Status"], None]]:
    """A bar on a terminal. Elsewhere a line for each stage, and one more every few seconds."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[counts]}"),
    )
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=1, counts="")
    stage, noted_at = "", 0.0

    def show(status: "Status") -> None:
        nonlocal stage, noted_at
        counts = f"{status.faults:,} faults, {status.handled:,} handled, {status.pending:,} pending"
        bar.update(task, description=status.stage, completed=min(status.share, 0.99), counts=counts)
        if not console.is_interactive and (status.stage != stage or monotonic() - noted_at >= _LINE_EVERY):
            stage, noted_at = status.stage, monotonic()
            note(f"{stage}: {status.share:.0%}, {counts}" if status.handled else stage)

    with bar if console.is_interactive else nullcontext():
        yield show
