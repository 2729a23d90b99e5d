"""`postbus sweep` and `prune`."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._tools.cli.logs import LogSettings
from postbus._tools.cli.options import DsnOption, JsonOption, moment, with_database
from postbus._tools.cli.output import print_json, say
from postbus.recovery._wording import counted, instant

if TYPE_CHECKING:
    from postbus._db.database import Database
    from postbus.recovery.prune.passes import Pruned
    from postbus.recovery.sweep.sweeper import Sweeper

_CHORES = {
    "wake_waiters": "Passed on replies and signals",
    "route_unrouted": "Looked again at unrouted messages",
    "fail_unknown_asks": "Looked for the agents of unrouted requests",
    "time_out_tasks": "Timed out tasks",
    "go_on_halting": "Passes over cancelled and timed-out tasks",
    "expire_leases": "Cleared expired leases",
    "look_for_loops": "Checks for loops that branch",
    "check_tasks": "Checks of tasks for stalls, joins and endings",
}
_REASONS = {
    "unfinished": "unfinished. Finish or cancel the work first.",
    "dead_letters": "dead letters, which can be replayed. Add --dead-letters to remove them.",
    "timed_out": "timed out, and can be replayed. Add --timed-out to remove them.",
    "unrouted": "unrouted mail, which a new subscriber would get. Add --unrouted to remove it.",
    "in_use": "still needed by unfinished work, by a join or by a conversation that goes on.",
    "recent": "active since the cutoff.",
    "busy": "in another open transaction just then. The next prune looks again.",
}


def sweep(
    context: typer.Context,
    watch: Annotated[bool, typer.Option("--watch", help="Keep sweeping until SIGTERM or Ctrl-C.")] = False,
    retention: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Also prune every bus's work that has been finished this long (30d)."),
    ] = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Free dead workers' deliveries and enforce deadlines.

    Every worker does this too, so it is needed only while none runs.
    """
    if watch and as_json:
        context.fail("--watch logs as it goes, and prints no JSON.")
    age = moment("--retention", retention)
    if isinstance(age, datetime):
        raise typer.BadParameter(f"{retention!r} is a time. Pass a duration, such as 30d.", param_hint="--retention")
    seconds = None if age is None else age.total_seconds()
    if watch:
        with_database(dsn, lambda db: _watch(db, seconds))
        return

    swept = with_database(dsn, lambda db: _sweeper(db, seconds).once())
    chores = +swept.chores
    if as_json:
        print_json({"evicted": swept.evicted, "chores": chores} | ({"pruned": swept.pruned} if swept.pruned else {}))
        return
    for worker, count in swept.evicted.items():
        say(f"Evicted worker {worker} and freed {counted(count, 'delivery')}.")
    for chore, count in chores.items():
        say(f"{_CHORES.get(chore, chore)}: {count:,}")
    if swept.pruned:
        _print_pruned(swept.pruned)
    elif not swept.evicted and not chores:
        say("Nothing to sweep.")


def _sweeper(db: "Database", retention: float | None) -> "Sweeper":
    from postbus.recovery.sweep.retention import Retention
    from postbus.recovery.sweep.sweeper import Sweeper

    return Sweeper(db, None if retention is None else Retention(db, retention, spares_others=False))


async def _watch(db: "Database", retention: float | None) -> None:
    import asyncio

    from postbus._tools.cli.serving import log, on_stop_signals

    sweeping = asyncio.create_task(_sweeper(db, retention).run())
    on_stop_signals(sweeping.cancel)
    LogSettings().apply()
    log.info("Sweeping %s.", db.dsn.place)
    with suppress(asyncio.CancelledError):
        await sweeping


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="WHEN", help="Remove what has been finished for this long (30d), or since this time.")
    ],
    dead_letters: Annotated[bool, typer.Option("--dead-letters", help="Also dead letters, with their tasks.")] = False,
    timed_out: Annotated[bool, typer.Option("--timed-out", help="Also timed-out tasks.")] = False,
    unrouted: Annotated[bool, typer.Option("--unrouted", help="Also unrouted messages, with their tasks.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old finished tasks and messages, of every bus.

    It is safe beside running workers, and to interrupt. The id of what is removed can be used again.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from postbus.recovery.prune import passes

    age = moment("--older-than", older_than)
    assert age is not None
    also = {"dead_letters": dead_letters, "timed_out": timed_out, "unrouted": unrouted}
    console = Console(stderr=True)

    async def work(db: "Database") -> "Pruned":
        cutoff = await passes.cutoff_for(db, age)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            total = await passes.to_look_at(db, cutoff) if console.is_terminal else None
            bar = progress.add_task("Counting" if dry_run else "Pruning", total=total)

            async def advance(count: int) -> None:
                progress.advance(bar, count)

            return await passes.prune(db, cutoff, spared=(), **also, dry_run=dry_run, on_batch=advance)

    pruned = with_database(dsn, work)
    if as_json:
        print_json(vars(pruned) | {"dry_run": dry_run})
    else:
        _print_pruned(pruned, dry_run)


def _print_pruned(pruned: "Pruned", dry_run: bool = False) -> None:

    removed = f"{counted(pruned.tasks, 'task')} and {counted(pruned.messages, 'message')}"
    say(f"{'Would remove' if dry_run else 'Removed'} {removed} from before {instant(pruned.cutoff)}.")
    for reason, text in _REASONS.items():
        counts = ((pruned.kept_tasks[reason], "task"), (pruned.kept_messages[reason], "message"))
        if kept := [counted(count, noun) for count, noun in counts if count]:
            say(f"Kept {' and '.join(kept)}: {text}")
