"""Steps with was=. In one delivery a step keeps the name under which it may have begun, and so its idempotency key."""

import json

from postbus._engine.journal import Journal
from postbus._engine.names import Names
from postbus._engine.retrace import stops
from postbus._engine.retrace.entries import KEPT_NAME, Entry
from postbus._engine.visit import Visit


class Renaming:
    def __init__(self, journal: Journal, names: Names) -> None:
        self._journal = journal
        self._names = names
        self._stored = journal.record.kept_names
        self._kept = dict(self._stored)
        self._keyed: set[str] = set()  # the names for which this run has given out a key

    def for_key(self, name: str) -> str:
        self._keyed.add(name)
        return self._kept.get(name, name)

    def formers(self, name: str, was: tuple[str, ...]) -> tuple[str, ...]:
        """The other names that the step's entry may have."""
        kept = (self._kept.get(each, each) for each in (name, *was))
        return tuple(each for each in dict.fromkeys((*kept, *was)) if each != name)

    async def keep_name(
        self, visit: Visit, new: Entry, stored: Entry | None, was: tuple[str, ...], *, uses_a_key: bool
    ) -> None:
        """Gives the new entry its name. A run that has given out the key of another name begins again."""
        journal, called = self._journal, new.name
        is_known = called in self._stored
        new.name = self._kept[called] = stored.name if stored else self._name_for(new, was, uses_a_key)
        if new.name != called:
            self._names.take(new.name, new.within)
        has_wrong_key = new.name != called and called in self._keyed
        if is_known or journal.run.is_a_rehearsal or (stored and not has_wrong_key):
            return
        self._stored[called] = new.name
        note = Entry(f"{KEPT_NAME}:{called}", "value", KEPT_NAME, version=journal.version)
        journal.note(note.write(journal.claim, "done", result=json.dumps(new.name)))
        if has_wrong_key:
            journal.yield_at_rest()
            try:
                await journal.save()
            finally:
                if journal.halt:  # under which no handler is suspended
                    journal.run.interrupt("release")
            await journal.park(visit)

    def _name_for(self, new: Entry, was: tuple[str, ...], uses_a_key: bool) -> str:
        """Of a step with no entry. Code that knows its new name notes so first, but earlier code left no trace."""
        journal = self._journal
        if noted := next((self._stored[each] for each in (new.name, *was) if each in self._stored), None):
            return noted
        free = [name for name in was if not self._names.is_taken(name)]
        if keyed := next((name for name in free if name in self._keyed), None):
            return keyed
        if not free or journal.run.is_a_rehearsal or journal.claim.runs == 1:
            return new.name
        if len(free) == 1:
            return free[0]
        first = next(iter(journal.record.by_name.values()), None)
        if (uses_a_key or new.name in self._keyed) and not (first and first.version == journal.version):
            raise stops.unknown_key(new, free)
        return new.name
