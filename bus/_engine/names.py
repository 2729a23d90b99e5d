"""The names of one run's entries."""

import hashlib
import json
from collections import defaultdict

from postbus._engine.retrace.record import Record
from postbus._model import checks
from postbus._model.errors import Reject


class Names:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._used: set[str] = set()
        self._taken_within: defaultdict[str, list[str]] = defaultdict(list)  # by the step around them
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._calls: defaultdict[str, int] = defaultdict(int)

    def take(self, name: str, within: str | None = None) -> str:
        if checks.text("A step's name", name) in self._used:
            raise Reject(f"The step name {name!r} is used twice in one run. Make it unique, as in f'{name}-{{n}}'.")
        self._used.add(name)
        if within is not None:
            self._taken_within[within].append(name)
        return name

    def is_taken(self, name: str) -> bool:
        return name in self._used

    def release_within(self, step: str) -> None:
        """A call that was cancelled before it began has a name, and no entry."""
        names = list(self._record.reopen(step))
        for outer in (step, *names):
            names += self._taken_within.pop(outer, ())
        self._used.difference_update(names)

    def unused(self, stem: str) -> str:
        """For a new entry with no name. It is found again by its place, so any free number will do."""
        while True:
            self._counts[stem] += 1
            name = f"{stem}#{self._counts[stem]}"
            if name not in self._record.by_name and name not in self._used:
                self._used.add(name)
                return name

    def by_order(self, stem: str) -> str:
        """Numbers the calls. Revision 0002 named its entries so."""
        self._calls[stem] += 1
        return f"{stem}#{self._calls[stem]}"


def step_key(message_id: str, agent: str, key: str, name: str) -> str:
    """A step's idempotency key, and the stuff of a child's id. postbus._step_key is its twin in SQL."""
    return hashlib.sha256("\x1f".join((message_id, agent, key, name)).encode()).hexdigest()[:32]


def old_digest(content: object) -> str:
    """As in the names of revision 0002."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
