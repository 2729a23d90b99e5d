"""`postbus token create|list|revoke`."""

from typing import Annotated

import typer

from postbus._tools.cli.options import DsnOption, JsonOption, with_database
from postbus._tools.cli.output import note, one_line, print_json, print_result, print_table, say
from postbus.recovery._wording import instant

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The person or program that holds the token.")]

app = typer.Typer(help="Manage the named tokens that every `postbus serve` accepts.", no_args_is_help=True)


@app.command()
def create(
    name: NameArgument,
    read_only: Annotated[bool, typer.Option("--read-only", help="It reads, and changes nothing.")] = False,
    tenant: Annotated[str | None, typer.Option(help="It reaches this tenant's work, and no other.")] = None,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a token, and print it this once.

    What is done with it goes on record under NAME.
    """
    from postbus._operations import tokens

    access: tokens.Access = "read" if read_only else "write"
    token = with_database(dsn, lambda db: tokens.create(db, name, access, tenant))
    print_result(as_json, {"name": name, "access": access, "tenant": tenant, "token": token}, token)
    note("Keep this token now: only its hash is stored.")


@app.command("list")
def list_tokens(dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """List the named tokens, without their secrets."""
    from rich.text import Text

    from postbus._operations import tokens

    rows = with_database(dsn, tokens.listed)
    if as_json:
        print_json(rows)
    elif rows:
        lines = (
            (row["name"], row["access"], row["tenant"] or "", instant(row["created_at"]), row["created_by"])
            for row in rows
        )
        print_table(
            ("NAME", "ACCESS", "TENANT", "CREATED", "BY"), ([Text(one_line(cell)) for cell in line] for line in lines)
        )
    else:
        say("There are no named tokens. `postbus token create NAME` makes one.")


@app.command()
def revoke(name: NameArgument, dsn: DsnOption = None, as_json: JsonOption = False) -> None:
    """End a token at every server, with its sessions, streams and waiting claims."""
    from postbus._operations import tokens

    with_database(dsn, lambda db: tokens.revoke(db, name))
    print_result(as_json, {"name": name}, f"Revoked the token {name!r}.")
