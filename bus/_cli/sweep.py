"""`postbus sweep`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._cli.common import DsnOption, JsonOption, print_json, say, with_database

if TYPE_CHECKING:
    from postbus._storage.database import Database

_CHORES = {
    "wake_waiters": "Passed on replies and signals",
    "route_unrouted": "Looked again at unrouted messages",
    "time_out_tasks": "Timed out tasks",
    "withdraw_ended": "Passes over cancelled and timed-out tasks",
    "report_stalls": "Checks for stalled tasks",
}


def sweep(
    context: typer.Context,
    watch: Annotated[bool, typer.Option("--watch", help="Keep sweeping until SIGTERM or Ctrl-C.")] = False,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Free dead workers' deliveries and enforce deadlines.

    Every worker does this too, so it is needed only while none runs.
    """
    if watch and as_json:
        context.fail("--watch logs as it goes, and prints no JSON.")
    if watch:
        with_database(dsn, _watch)
        return

    from postbus.recovery._sweeper import Sweeper
    from postbus.recovery._wording import counted

    swept = with_database(dsn, lambda db: Sweeper(db).once())
    chores = +swept.chores
    if as_json:
        print_json({"evicted": swept.evicted, "chores": chores})
        return
    for worker, count in swept.evicted.items():
        say(f"Evicted worker {worker} and freed {counted(count, 'delivery')}.")
    for chore, count in chores.items():
        say(f"{_CHORES.get(chore, chore)}: {count:,}")
    if not swept.evicted and not chores:
        say("Nothing to sweep.")


async def _watch(db: "Database") -> None:
    import asyncio

    from postbus._cli import serving
    from postbus.recovery._sweeper import Sweeper

    sweeping = asyncio.create_task(Sweeper(db).run())
    serving.on_stop_signals(sweeping.cancel)
    serving.log_to_stderr()
    serving.log.info("Sweeping %s.", db.dsn.place)
    with suppress(asyncio.CancelledError):
        await sweeping
