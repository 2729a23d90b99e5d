"""`postbus rebuild`, `backfill` and `state export|import`."""

import difflib
import json
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._tools.cli.options import BusArgument, BusDsnOption, DsnOption, JsonOption, load_bus, moment, with_database
from postbus._tools.cli.output import one_line, print_json, print_result, say

if TYPE_CHECKING:
    from postbus._bus import Bus
    from postbus._db.database import Database
    from postbus.recovery.rebuild.instances import Rebuilt

T = TypeVar("T")

AgentArgument = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")]
OneTenantOption = Annotated[str | None, typer.Option("--tenant", help="Only this tenant's. By default everyone's.")]

_OWN = "postbus"  # no agent may have this name, so a file of states keeps the tenants' under it

app = typer.Typer(help="Export and import agents' state as JSON.", no_args_is_help=True)


def rebuild(
    target: BusArgument,
    agent: AgentArgument,
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="One instance. By default all of them.")] = None,
    tenant: OneTenantOption = None,
    check: Annotated[bool, typer.Option("--check", help="Show the difference, and change nothing.")] = False,
    overwrite_imported: Annotated[
        bool, typer.Option("--overwrite-imported", help="Also replace state that builds on an import.")
    ] = False,
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Derive an agent's state afresh from the messages that it has handled."""
    from postbus.recovery.rebuild.instances import rebuild

    bus = load_bus(target, dsn)
    declaration = bus._declaration(agent)

    async def work(db: "Database") -> list[dict[str, Any]]:
        reports = []
        async for rebuilt in rebuild(
            db,
            bus._declared,
            declaration,
            key,
            tenant=None if tenant is None else checks.tenant(tenant),
            version=bus._version,
            check=check,
            overwrite_imported=overwrite_imported,
        ):
            reports.append(_report(rebuilt, check))
            if not as_json:
                _show(agent, reports[-1])
        return reports

    reports = with_database(bus._dsn, work)
    if as_json:
        print_json(reports)
    elif not reports:
        say(f"{agent} has handled no messages, so there is nothing to rebuild.")
    if any(report["status"] == "refused" for report in reports):
        sys.exit(1)


def _report(rebuilt: "Rebuilt", check: bool) -> dict[str, Any]:
    stored, derived = (None if text is None else json.loads(text) for text in (rebuilt.stored, rebuilt.derived))
    changed = "differs" if check else "rebuilt"
    return {
        "key": rebuilt.key,
        "tenant": rebuilt.tenant or None,
        "status": "refused" if rebuilt.refusal else "unchanged" if rebuilt.stored == rebuilt.derived else changed,
        "messages": rebuilt.messages,
        "stored": stored,
        "derived": derived,
        "refusal": rebuilt.refusal,
    }


def _show(agent: str, report: dict[str, Any]) -> None:
    detail = report["refusal"] or f"Messages handled again: {report['messages']:,}."
    whose = f" of {report['tenant']}" if report["tenant"] else ""
    say(one_line(f"{agent}/{report['key']}{whose}: {report['status']}. {detail}"))
    stored, derived = (
        [] if state is None else json.dumps(state, indent=2, ensure_ascii=False).splitlines()
        for state in (report["stored"], report["derived"])
    )
    for line in difflib.unified_diff(stored, derived, "stored", "derived", lineterm=""):
        say(f"  {line}")


def backfill(
    target: BusArgument,
    agent: AgentArgument,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="Only messages since: 7d, or an ISO time.")] = None,
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give an agent the past messages that match its subscriptions."""
    start = moment("--since", since)
    count = _with_open(load_bus(target, dsn), lambda bus: bus.backfill(bus._declaration(agent).name, since=start))
    print_result(as_json, {"delivered": count}, f"Past messages delivered to {agent}: {count:,}. It gets none twice.")


@app.command()
def export(
    agents: Annotated[list[str] | None, typer.Argument(metavar="[AGENT]...", help="By default all with state.")] = None,
    tenant: OneTenantOption = None,
    dsn: DsnOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Print {agent: {key: state}} as JSON.

    Each tenant's are in the same form under {"postbus": {"tenants": {tenant: ...}}}.
    """
    from postbus.recovery.rebuild.states import agents_with_state, export_state, tenants_with_state

    async def work(db: "Database") -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {}
        for agent in agents or await agents_with_state(db):
            for owner in ["", *await tenants_with_state(db, agent)] if tenant is None else [checks.tenant(tenant)]:
                found.setdefault(owner, {})[agent] = await export_state(db, agent, owner)
        return found.pop("", {}) | ({_OWN: {"tenants": found}} if found else {})

    typer.echo(json.dumps(with_database(dsn, work), indent=None if as_json else 2))


@app.command("import")
def import_(
    target: BusArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="JSON as `postbus state export` prints it.")],
    dsn: BusDsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace the state of the keys in a file. If one does not fit its agent's model, none is written."""
    from postbus.recovery.rebuild.states import import_states

    owners = _read(file)
    bus = load_bus(target, dsn)
    states = [
        (bus._declaration(agent), owner, keys) for owner, agents in owners.items() for agent, keys in agents.items()
    ]

    async def work(bus: "Bus") -> None:
        await import_states((await bus._ready()).db, states)

    _with_open(bus, work)
    counts: Counter[str] = Counter()
    for declaration, _, keys in states:
        counts[declaration.name] += len(keys)
    listed = ", ".join(f"{count:,} of {agent}" for agent, count in counts.items())
    print_result(as_json, {"imported": counts}, f"States imported: {listed or 'none'}.")


def _read(file: Path) -> dict[str, dict[str, Any]]:
    """The states by tenant, agent and key."""
    try:
        agents = json.loads(file.read_bytes())
    except OSError as error:
        raise InvalidInput(f"{file} cannot be read: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{file}, line {error.lineno}, column {error.colno}: {error.msg}. Mend the JSON.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{file} is not Unicode text. Save it as UTF-8.") from None
    match agents.pop(_OWN, {"tenants": {}}) if isinstance(agents, dict) else None:
        case {"tenants": dict(tenants)} if all(isinstance(each, dict) for each in tenants.values()):
            return {"": agents} | {checks.tenant(name): each for name, each in tenants.items()}
    raise InvalidInput(f"{file} must hold one object, {{agent: {{key: state}}}}, as `postbus state export` prints.")


def _with_open(bus: "Bus", work: Callable[["Bus"], Awaitable[T]]) -> T:
    import asyncio

    async def run() -> T:
        async with bus:
            return await work(bus)

    return asyncio.run(run())
