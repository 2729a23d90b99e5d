"""Named statements. Each folder keeps those that it sends in a `queries.sql`, in this form:

    -- name: find_task
    -- What the statement does, and what $1 is.
    SELECT ... ;

A statement that reads or writes the schema is given a mention of the view `_revision_NNNN`. The mention is never run,
but Postgres resolves and locks the view first. So a migration waits for the statements under way, and afterwards a
process of the earlier version fails before it writes. `-- name: x (any revision)` leaves the mention out.

The mention is a WITH clause, beside which Postgres answers no max() or min() from an index: put those in a subquery.
"""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from postbus._model.errors import SchemaError

REVISION = "0003"  # the one revision of the schema that this code works with

_MARKER = f"postbus._revision_{REVISION}"


class Statements:
    """`sql = Statements(__file__)` has the statements beside that file as attributes."""

    def __init__(self, caller: str) -> None:
        vars(self).update(_read(Path(caller).with_name("queries.sql")))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> str: ...


@cache
def _read(file: Path) -> dict[str, str]:
    statements = {}
    for block in re.split(r"(?m)^-- name: ", file.read_text("utf-8"))[1:]:
        heading, _, body = block.partition("\n")
        name, _, exemption = heading.partition(" ")
        text = re.sub(r"(?m)^ *--.*\n?", "", body).strip().removesuffix(";")
        statements[name] = f"/* {name} */ {text if exemption == '(any revision)' else guarded(text)}"
    return statements


def guarded(text: str) -> str:
    """Adds the mention of the revision to a statement that can have a WITH clause."""
    mention = f"_fits AS (SELECT FROM {_MARKER})"
    if start := re.match(r"WITH( RECURSIVE)?\b", text):
        return f"{start[0]} {mention},{text[start.end() :]}"
    return f"WITH {mention} {text}" if re.match(r"\(*(SELECT|INSERT|UPDATE|DELETE)\b", text) else text


def check_for_other_revision(error: BaseException, place: str) -> None:
    """Raises the remedy if the error says that the revision's view is missing."""
    error = getattr(error, "orig", error)
    if getattr(error, "sqlstate", None) == "42P01" and _MARKER in str(error).partition("\n")[0]:
        raise SchemaError(
            f"Postgres at {place} has no Postbus schema of revision {REVISION}, which this version needs. If a later "
            "version has migrated it, upgrade Postbus here. Otherwise run `postbus migrate`."
        ) from None
