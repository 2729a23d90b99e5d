"""Reads messages that people wrote as JSON. A payload keeps its exact text."""

import json
from collections.abc import Iterable

from postbus._model import addressing, checks
from postbus._model.errors import InvalidInput
from postbus._model.json_text import json_object
from postbus._model.rows import MessageRow
from postbus._operations.exact_json import members
from postbus._operations.publishing import Draft

_FIELDS = ("type", "payload", "topic", "key", "id", "task_id", "tenant")


def read_rows(name: str, lines: Iterable[str], defaults: Draft) -> list[MessageRow]:
    """With a type in `defaults`, each line is a bare payload."""
    rows: list[MessageRow] = []
    size = 0
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff").rstrip("\n")  # files that were joined each bring a byte order mark
        if not line or line.isspace():
            continue
        try:
            if not rows and (line.startswith("[") or line.strip() == "{"):
                raise InvalidInput(
                    "This is not one object a line. Convert it, as with jq -c, or jq -c '.[]' for an array."
                )
            draft = _completed(defaults, line) if defaults.type is None else defaults._replace(payload=line)
            rows.append(draft.row())
        except InvalidInput as error:
            raise InvalidInput(f"{name}, line {number}: {error} Nothing was published.") from None
        try:
            size = addressing.grown(size, rows[-1])
        except InvalidInput:
            raise InvalidInput(
                f"{name}, line {number}: one commit may publish {checks.MAX_COMMIT_BYTES >> 20} MiB, at 200 bytes a "
                "message plus its JSON. Split the file before this line. Nothing was published."
            ) from None
    return rows


def _completed(defaults: Draft, line: str) -> Draft:
    fields: dict[str, str] = {}
    for name, text in members(json_object("The line", line)).items():
        if name not in _FIELDS:
            raise InvalidInput(
                f"The field {name!r} is none of {', '.join(_FIELDS)}. "
                "If the lines are bare payloads, name their type: postbus publish TYPE --file FILE."
            )
        if name == "payload":
            fields[name] = text
        elif text.startswith('"'):
            fields[name] = json.loads(text)
        elif text != "null":
            raise InvalidInput(f"The field {name!r} is not a string; put it in quotes.")
    for name in ("type", "payload"):
        if name not in fields:
            raise InvalidInput(f'The field {name!r} is missing; write {{"type": "Name", "payload": {{...}}}}.')
    if defaults.tenant is not None and fields.get("tenant", defaults.tenant) != defaults.tenant:
        raise InvalidInput(f"Its tenant is {fields['tenant']!r}, and --tenant is {defaults.tenant!r}. Leave one out.")
    return defaults._replace(**fields)  # type: ignore[arg-type]
