"""Reads messages that people wrote as JSON. A payload keeps its exact text."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from postbus import _checks, _envelope
from postbus._errors import InvalidInput
from postbus._storage.rows import MessageRow
from postbus.recovery._json_text import DECODER, json_object

_FIELDS = ("type", "payload", "topic", "key", "id", "task_id")
_PUNCTUATION = re.compile(r"[\s,:]*")


class Draft(NamedTuple):
    """A message as far as it is known. The command's options make one, and a line of a file completes it."""

    type: str | None
    payload: str | None
    topic: str | None
    key: str | None
    id: str | None
    task_id: str | None
    to: str | None
    starts_task: bool
    deadline: timedelta | datetime | None

    def row(self) -> MessageRow:
        content = (
            _checks.text("type", self.type, _checks.MAX_NAME_BYTES),
            json_object("The payload", self.payload or ""),
        )
        if not self.starts_task:
            return _envelope.addressed(
                content, topic=self.topic, key=self.key, id=self.id, task_id=self.task_id, to=self.to
            )
        if self.id is not None:
            raise InvalidInput("A task's first message takes its id from the task; give a task_id instead of an id.")
        task_id = _envelope.new_id() if self.task_id is None else self.task_id
        return _envelope.starting(
            content, topic=self.topic, key=self.key, task_id=task_id, to=self.to, deadline=self.deadline
        )


def read_rows(name: str, lines: Iterable[str], defaults: Draft) -> list[MessageRow]:
    """With a type in `defaults`, each line is a bare payload."""
    rows: list[MessageRow] = []
    size = 0
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            line = line.rstrip("\n")
            if not rows and (line.startswith("[") or line.strip() == "{"):
                raise InvalidInput(
                    "This is not one object a line. Convert it, as with jq -c, or jq -c '.[]' for an array."
                )
            rows.append(
                (_completed(defaults, line) if defaults.type is None else defaults._replace(payload=line)).row()
            )
        except InvalidInput as error:
            raise InvalidInput(f"{name}, line {number}: {error} Nothing was published.") from None
        try:
            size = _envelope.grown(size, rows[-1])
        except InvalidInput:
            raise InvalidInput(
                f"{name}, line {number}: one commit may publish {_checks.MAX_COMMIT_BYTES >> 20} MiB, at 200 bytes a "
                "message plus its JSON. Split the file before this line. Nothing was published."
            ) from None
    return rows


def _completed(defaults: Draft, line: str) -> Draft:
    fields: dict[str, str] = {}
    seen = set()
    for name, text in _members(json_object("The line", line)):
        if name not in _FIELDS:
            raise InvalidInput(
                f"The field {name!r} is none of {', '.join(_FIELDS)}. "
                "If the lines are bare payloads, name their type: postbus publish TYPE --file FILE."
            )
        if name in seen:
            raise InvalidInput(f"The field {name!r} is there twice; remove one.")
        seen.add(name)
        if name == "payload":
            fields[name] = text
        elif text.startswith('"'):
            fields[name] = json.loads(text)
        elif text != "null":
            raise InvalidInput(f"The field {name!r} is not a string; put it in quotes.")
    for name in ("type", "payload"):
        if name not in fields:
            raise InvalidInput(f'The field {name!r} is missing; write {{"type": "Name", "payload": {{...}}}}.')
    return defaults._replace(**fields)  # type: ignore[arg-type]


def _members(text: str) -> Iterator[tuple[str, str]]:
    """The name and the JSON text of each member of a valid object."""

    def skip(position: int) -> int:
        gap = _PUNCTUATION.match(text, position)
        return gap.end() if gap else position

    position = skip(1)
    while text[position] != "}":
        name, position = DECODER.raw_decode(text, position)
        start = skip(position)
        _, end = DECODER.raw_decode(text, start)
        yield name, text[start:end]
        position = skip(end)
