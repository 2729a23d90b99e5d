"""`postbus sweep`."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._tools.cli.logs import LogSettings
from postbus._tools.cli.options import DsnOption, JsonOption, moment, with_database
from postbus._tools.cli.output import print_json, say
from postbus._tools.cli.prune import report
from postbus.recovery._wording import counted

if TYPE_CHECKING:
    from postbus._db.database import Database

_CHORES = {
    "wake_waiters": "Passed on replies and signals",
    "route_unrouted": "Looked again at unrouted messages",
    "time_out_tasks": "Timed out tasks",
    "withdraw_ended": "Passes over cancelled and timed-out tasks",
    "expire_leases": "Cleared expired leases",
    "report_stalls": "Checks for stalled tasks",
}


def sweep(
    context: typer.Context,
    watch: Annotated[bool, typer.Option("--watch", help="Keep sweeping until SIGTERM or Ctrl-C.")] = False,
    retention: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Also prune what has been finished for this long, as in 30d.")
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

    from postbus.recovery.sweep.sweeper import Sweeper

    swept = with_database(dsn, lambda db: Sweeper(db, seconds).once())
    chores = +swept.chores
    if as_json:
        print_json({"evicted": swept.evicted, "chores": chores} | ({"pruned": swept.pruned} if swept.pruned else {}))
        return
    for worker, count in swept.evicted.items():
        say(f"Evicted worker {worker} and freed {counted(count, 'delivery')}.")
    for chore, count in chores.items():
        say(f"{_CHORES.get(chore, chore)}: {count:,}")
    if swept.pruned:
        report(swept.pruned)
    elif not swept.evicted and not chores:
        say("Nothing to sweep.")


async def _watch(db: "Database", retention: float | None) -> None:
    import asyncio

    from postbus._tools.cli.serving import log, on_stop_signals
    from postbus.recovery.sweep.sweeper import Sweeper

    sweeping = asyncio.create_task(Sweeper(db, retention).run())
    on_stop_signals(sweeping.cancel)
    LogSettings().apply()
    log.info("Sweeping %s.", db.dsn.place)
    with suppress(asyncio.CancelledError):
        await sweeping
