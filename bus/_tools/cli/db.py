"""`postbus migrate`, and `postbus db`, which manages the embedded database."""

import os
from typing import Annotated

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, resolve_dsn
from postbus._tools.cli.output import print_result

app = typer.Typer(
    help="Manage the embedded database, which lives in POSTBUS_HOME or your data folder.",
    no_args_is_help=True,
)


@app.command()
def start(as_json: JsonOption = False) -> None:
    """Start the server, creating it on first use. It runs until it is stopped."""
    from postbus._tools import embedded

    server = embedded.Server()
    address = server.start()
    text = f"The embedded database is running in {server.home}\n{address}"
    print_result(as_json, {"url": address, "home": str(server.home)}, text)


@app.command()
def stop(as_json: JsonOption = False) -> None:
    """Stop the server. Its data stays."""
    from postbus._tools import embedded

    stopped = embedded.Server().stop()
    text = "Stopped the embedded database." if stopped else "The embedded database is not running."
    print_result(as_json, {"stopped": stopped}, text)


@app.command()
def url(as_json: JsonOption = False) -> None:
    """Print the connection URL and nothing else, starting the server if needed."""
    from postbus._tools import embedded

    address = embedded.Server().start()
    print_result(as_json, {"url": address}, address)


@app.command(context_settings={"ignore_unknown_options": True})
def shell(
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Passed on to psql, as in: -c 'select 1'", show_default=False)
    ] = None,
) -> None:
    """Open psql on the database, starting the server if needed."""
    from postbus._tools import embedded

    address = embedded.Server().start()
    psql = embedded.Server().program("psql")
    # psql takes this process's place, so that Ctrl-C and the exit status are its own.
    os.execv(psql, [str(psql), f"--dbname={address}", *(arguments or [])])


def migrate(dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """Create or upgrade the schema. Safe to run again.

    Stop the processes of an earlier version first: an upgraded schema refuses them.
    """
    import asyncio

    from postbus._db import schema
    from postbus._db.dsn import Dsn

    target = Dsn.resolve(resolve_dsn(dsn, may_upgrade=False))
    before, after = asyncio.run(schema.migrate(target))
    if before == after:
        text = f"The schema at {target.place} is up to date, at revision {after}."
    else:
        text = f"{'Upgraded' if before else 'Created'} the schema at {target.place}, now at revision {after}."
    print_result(as_json, {"before": before, "after": after}, text)
