"""The options that commands share, and what those name: a time, the database, the bus."""

import os
import re
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._tools.cli.output import note

if TYPE_CHECKING:
    from postbus._bus import Bus
    from postbus._db.database import Database

T = TypeVar("T")

DsnOption = Annotated[str | None, typer.Option("--dsn", envvar="POSTBUS_DSN", metavar="URL", help="The database.")]
# This --dsn is for `load_bus`, where POSTBUS_DSN ranks below the bus's own URL and so must not pass for --dsn.
BusDsnOption = Annotated[
    str | None, typer.Option("--dsn", metavar="URL", help="The database. By default the bus's own, else POSTBUS_DSN.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _checked_tenant(name: str | None) -> str | None:
    return checks.tenant(name) or None


NewTenantOption = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", callback=_checked_tenant, help="Whose work it is.")
]
TenantOption = Annotated[
    str | None, typer.Option("--tenant", metavar="NAME", callback=_checked_tenant, help="Only this tenant's.")
]
TaskArgument = Annotated[str, typer.Argument(metavar="TASK", help="The task's id.")]
BusArgument = Annotated[str, typer.Argument(metavar="MODULE:BUS", help="Where the Bus is, as in app.agents:bus.")]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d+(?:\.\d+)?)([smhdw])"


def moment(option: str, text: str | None) -> timedelta | datetime | None:
    """A duration such as 90s, 2h or 1d12h, or an ISO time, which is local unless it names its zone."""
    if text is None:
        return None
    if re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
        if seconds > checks.MAX_SECONDS:
            raise typer.BadParameter(f"{text!r} is more than 100 years.", param_hint=option)
        return timedelta(seconds=seconds)
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is neither a duration, such as 90s, 15m, 2h or 7d, nor a time, such as 2030-01-31T09:00Z.",
            param_hint=option,
        ) from None


def resolve_dsn(dsn: str | None, *, may_upgrade: bool = True) -> str:
    """The given URL, else POSTBUS_DSN, else the embedded database, which is started and migrated."""
    if dsn == "":
        raise typer.BadParameter("it is empty. Pass a URL, or leave it out.", param_hint="--dsn")
    if named := dsn or os.environ.get("POSTBUS_DSN"):
        return named

    import asyncio

    from postbus._db import schema
    from postbus._db.dsn import Dsn
    from postbus._tools import embedded

    note(f"Using the embedded database in {embedded.default_home()} (no --dsn or POSTBUS_DSN).")
    url = embedded.Server().start()
    if asyncio.run(schema.migrate_unasked(Dsn.resolve(url), may_upgrade)):
        note("Upgraded its schema for this version of Postbus. Earlier versions can no longer use it.")
    return url


def with_database(dsn: str | None, work: Callable[["Database"], Awaitable[T]]) -> T:
    """Runs `work` on the database that `resolve_dsn` picks, which must have the schema."""
    import asyncio

    from postbus._db import schema
    from postbus._db.database import Database
    from postbus._db.dsn import Dsn

    async def run(url: str) -> T:
        async with Database(Dsn.resolve(url)) as db:
            await schema.require(db)
            return await work(db)

    return asyncio.run(run(resolve_dsn(dsn)))


def load_bus(target: str, dsn: str | None) -> "Bus":
    """Imports MODULE:BUS and points it at `dsn` (a BusDsnOption), else its own URL, else as `resolve_dsn` does."""
    from postbus._bus import Bus

    module_name, _, name = target.partition(":")
    if module_name.endswith(".py") or not all(re.fullmatch(r"[\w-]+", part) for part in module_name.split(".")):
        guess = module_name.removesuffix(".py").strip("./").replace("/", ".") or "app"
        raise typer.BadParameter(
            f"{target!r} does not name a module. Write it as Python imports it, as in {guess}:{name or 'bus'}.",
            param_hint="MODULE:BUS",
        )
    module = _imported(module_name)
    bus = getattr(module, name, None)
    if not isinstance(bus, Bus):
        found = [f"{module_name}:{other}" for other, value in vars(module).items() if isinstance(value, Bus)]
        remedy = f"Use {' or '.join(found)}." if found else "It has no Bus: add `bus = Bus(agents=[...])` to it."
        if not name:
            raise typer.BadParameter(f"{target!r} names no bus. {remedy}", param_hint="MODULE:BUS")
        if hasattr(module, name):
            raise InvalidInput(f"{target} is a {type(bus).__name__}, not a Bus. {remedy}")
        raise InvalidInput(f"The module {module_name} has no {name!r}. {remedy}")
    bus._dsn = resolve_dsn(bus._dsn or None if dsn is None else dsn)
    return bus


def allow_imports_from_here() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _imported(name: str) -> object:
    allow_imports_from_here()
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports, which the traceback points to
        raise InvalidInput(
            f"There is no module {name!r} in {os.getcwd()} or on Python's path. "
            "Run the command in the folder that holds it, or install it."
        ) from None
