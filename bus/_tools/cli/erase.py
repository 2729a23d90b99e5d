"""`postbus erase`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from postbus._model.errors import InvalidInput
from postbus._tools.cli.options import DsnOption, JsonOption, resolve_dsn, with_database
from postbus._tools.cli.output import print_result
from postbus.recovery._wording import counted

if TYPE_CHECKING:
    from postbus.recovery import Erased


def erase(
    tenant: Annotated[str, typer.Option("--tenant", metavar="TENANT", help="Whose work and data to delete.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and stop and delete nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    dsn: DsnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a tenant's work, and delete all its data and tokens.

    It is safe beside running workers. If it is interrupted, the tenant stays stopped until you run it again.
    """
    from postbus.recovery.erase import erasure

    url, work = resolve_dsn(dsn), partial(erasure.erase, tenant=tenant)
    erased = with_database(url, partial(work, dry_run=dry_run or not yes))
    if erased.found and erased.dry_run and not dry_run:
        if not sys.stdin.isatty():
            raise InvalidInput(
                f"This would erase {_what(erased)}, and there is no terminal to ask at. Pass --yes to do it."
            )
        typer.confirm(f"Erase {_what(erased)}, for good?", abort=True, err=True)
        erased = with_database(url, work)
    text = f"{'Would erase' if dry_run else 'Erased'} {_what(erased)}."
    unknown = f"Nothing of tenant {tenant!r} is stored: the name is wrong, or it is erased already."
    print_result(as_json, vars(erased) | {"dry_run": dry_run}, text if erased.found else unknown)


def _what(erased: "Erased") -> str:
    counts = {
        "task": erased.tasks,
        "message": erased.messages,
        "state": erased.states,
        "chat entry": erased.chat_entries,
        "memory": erased.memories,
        "token": erased.tokens,
    }
    listed = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f"tenant {erased.tenant!r}" + (f" ({listed})" if listed else "")
