"""`postbus doctor` and `unsubscribe`."""

import sys
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._model.errors import InvalidInput
from postbus._tools.cli.options import BusDsnOption, JsonOption, load_bus, moment, resolve_dsn, with_database
from postbus._tools.cli.output import one_line, print_json, say, tinted
from postbus.recovery._wording import command, counted

if TYPE_CHECKING:
    from postbus.recovery.doctor.subscriptions import Code

Targets = Annotated[
    list[str] | None, typer.Argument(metavar="[MODULE:BUS]...", help="Today's code, as in app.agents:bus.")
]


def doctor(
    targets: Targets = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings and skipped checks too.")] = False,
    transaction_age: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a transaction may stay open.")
    ] = "5m",
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the database and the bus, and give a remedy for each finding.

    It changes nothing. The exit status is 1 if it finds an error.
    """
    import asyncio

    from postbus._db.dsn import Dsn
    from postbus.recovery.doctor.report import examine

    age = moment("--transaction-age", transaction_age)
    if not isinstance(age, timedelta):
        raise typer.BadParameter("it is a time. Pass a duration, such as 5m.", param_hint="--transaction-age")
    url, code = _loaded(targets or [], dsn)
    found = asyncio.run(examine(Dsn.resolve(url), targets or [], code, age))
    verdicts = [(check, verdict) for check, own in found.items() for verdict in own]
    levels = Counter(verdict.level for _, verdict in verdicts)
    is_well = not levels["error"] and not (strict and (levels["warning"] or levels["skipped"]))
    if as_json:
        print_json({"ok": is_well, "findings": [{"check": check} | vars(verdict) for check, verdict in verdicts]})
    else:
        for check, verdict in verdicts:
            padding = " " * (8 - len(verdict.level))
            typer.echo(f"{tinted(verdict.level)}{padding}{check:15}{one_line(verdict.text)}")
            for line in verdict.remedy.split("\n") if verdict.remedy else ():
                say(f"{'':23}{line}")
        skipped = f", {counted(levels['skipped'], 'check')} skipped" if levels["skipped"] else ""
        say(f"\n{counted(levels['error'], 'error')}, {counted(levels['warning'], 'warning')}{skipped}.")
    if not is_well:
        sys.exit(1)


def unsubscribe(
    context: typer.Context,
    targets: Targets = None,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="NAME", help="An agent that is gone: remove all of its own.")
    ] = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Also remove what newer code than MODULE:BUS declared.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them, and remove nothing.")] = False,
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the subscriptions that the code no longer declares.

    It looks only at the agents in MODULE:BUS and those named, and keeps what a running worker declares.
    """
    from postbus.recovery.doctor import subscriptions

    if not targets and not agents:
        context.fail("Name today's code as MODULE:BUS, or an agent that is gone with --agent.")
    url, code = _loaded(targets or [], dsn)
    for agent in agents or ():
        if agent in code:
            raise InvalidInput(f"This code still has the agent {agent!r}. Remove it there first, or leave out --agent.")
    done = with_database(
        url, lambda db: subscriptions.unsubscribe(db, code, agents or (), rolled_back=rolled_back, dry_run=dry_run)
    )
    if as_json:
        print_json(vars(done) | {"dry_run": dry_run})
    else:
        for each in done.removed:
            say(one_line(f"{'Would remove' if dry_run else 'Removed'} {each}."))
        for each in done.kept:
            say(one_line(f"Kept {each}: {each.kept}"))
        for agent, count in done.left_behind.items():
            look = command("discard", agent=agent, pending=True, dry_run=True)
            say(one_line(f"{agent} still has {counted(count, 'delivery')} that it cannot handle. See: {look}"))
        if not done.removed and not done.kept:
            say("No subscription is stale.")
    if done.kept:
        sys.exit(1)


def _loaded(targets: list[str], dsn: str | None) -> "tuple[str, Code]":
    """The database's URL, and what the buses declare. They are never opened, which would store their subscriptions."""
    from postbus.recovery.doctor.subscriptions import declared_by

    buses = [load_bus(target, dsn) for target in targets]
    urls = {bus._dsn for bus in buses}
    if len(urls) > 1:
        raise InvalidInput("These buses name different databases. Pass one at a time, or pick one with --dsn.")
    return resolve_dsn(urls.pop() if urls else dsn, may_upgrade=False), declared_by([bus._declared for bus in buses])
