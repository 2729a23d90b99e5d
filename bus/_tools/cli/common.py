"""What all commands share: their options, finding the database and the bus, and printing."""

import json
import os
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from postbus._model.errors import InvalidInput, PostbusError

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
TaskArgument = Annotated[str, typer.Argument(metavar="TASK", help="The task's id.")]
BusArgument = Annotated[str, typer.Argument(metavar="MODULE:BUS", help="Where the Bus is, as in app.agents:bus.")]

STATUS_COLOURS = {
    **dict.fromkeys(("completed", "handled", "done"), "green"),
    **dict.fromkeys(("failed", "timed_out", "dead", "outcome unknown"), "red"),
    **dict.fromkeys(("stalled", "paused", "blocked", "retrying", "unrouted"), "yellow"),
    **dict.fromkeys(("running", "waiting"), "cyan"),
}

# What a terminal would act on: control characters but newline and tab, and changes of writing direction.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """Spells out what a terminal would act on. Rich needs it inside a `Text`, or it reads markup."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Like `safe`, for text that must not pass for several lines or columns."""
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str = "") -> None:
    """Prints to standard output, with no markup and no wrapping."""
    typer.echo(safe(text))


def note(text: str) -> None:
    """Like `say`, to standard error."""
    typer.echo(safe(text), err=True)


def tinted(status: str) -> str:
    """A status in its colour, for `typer.echo`, which drops colours where the output is no terminal."""
    colour = None if os.environ.get("NO_COLOR") else STATUS_COLOURS.get(status)
    return typer.style(status, fg=colour) if colour else status


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, default=_jsonable))


def _jsonable(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return vars(value) if hasattr(value, "__dataclass_fields__") else float(value)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns an error that is no bug into one message and exit status 1."""
    try:
        yield
    except PostbusError as error:
        note(f"Error: {error}")
        sys.exit(1)
    except Exception as error:
        if getattr(error, "sqlstate", None) != "42501":
            raise
        note(f"Error: Postgres refused: {error}. Use the role that ran `postbus migrate`, or grant its rights.")
        sys.exit(1)


def resolve_dsn(dsn: str | None) -> str:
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
    url = embedded.start()
    asyncio.run(schema.migrate(Dsn.resolve(url)))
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
