"""`postbus prune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, moment, with_database
from postbus._tools.cli.output import print_json, say
from postbus.recovery._wording import counted, instant

if TYPE_CHECKING:
    from postbus._db.database import Database
    from postbus.recovery.prune.passes import Pruned

_REASONS = {
    "unfinished": "unfinished. Finish or cancel the work first.",
    "dead_letters": "dead letters, which can be replayed. Add --dead-letters to remove them.",
    "timed_out": "timed out, and can be replayed. Add --timed-out to remove them.",
    "unrouted": "unrouted mail, which a new subscriber would get. Add --unrouted to remove it.",
    "in_use": "still needed by unfinished work or by a conversation that goes on.",
    "recent": "active since the cutoff.",
    "busy": "in another open transaction just then. The next prune looks again.",
}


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
    """Remove old finished tasks and messages.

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

            return await passes.prune(db, cutoff, **also, dry_run=dry_run, on_batch=advance)

    pruned = with_database(dsn, work)
    if as_json:
        print_json(vars(pruned) | {"dry_run": dry_run})
    else:
        report(pruned, dry_run)


def report(pruned: "Pruned", dry_run: bool = False) -> None:

    removed = f"{counted(pruned.tasks, 'task')} and {counted(pruned.messages, 'message')}"
    say(f"{'Would remove' if dry_run else 'Removed'} {removed} from before {instant(pruned.cutoff)}.")
    for reason, text in _REASONS.items():
        counts = ((pruned.kept_tasks[reason], "task"), (pruned.kept_messages[reason], "message"))
        if kept := [counted(count, noun) for count, noun in counts if count]:
            say(f"Kept {' and '.join(kept)}: {text}")
