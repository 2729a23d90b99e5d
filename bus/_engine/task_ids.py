"""The ids that ctx.start gives to tasks. Each is the same in every run, also after a corrected payload or in a fork."""

import json
from collections.abc import Iterable, Mapping
from uuid import UUID

from postbus._engine.names import step_key
from postbus._engine.retrace.record import Record
from postbus._model.errors import Reject
from postbus._model.rows import Claimed

INHERITED = "postbus.fork"  # the entry that tells a fork's delivery of the tasks that were started before the fork


class TaskIds:
    def __init__(self, claim: Claimed, record: Record) -> None:
        self._claim = claim
        flushes = (each for each in record.by_name.values() if each.kind == "flush" and each.version is not None)
        self._message_id = next((each.message_id for each in flushes), None) or claim.message_id
        entry = record.by_name.get(INHERITED)
        self._sources, self._copies = _parsed(entry.result if entry else None)
        self._unclaimed = set(self._copies.values())

    def of(self, name: str, *, is_in_order: bool) -> str:
        """`is_in_order` says that no call that came before it in an earlier run can come after it."""
        for message_id, key in self._sources:
            if copy := self._copies.get(self._derived(message_id, key, name)):
                self._unclaimed.discard(copy)
                return copy
        if self._unclaimed and is_in_order:
            raise Reject(
                "This fork starts another task than its original did before the step that it was forked from, as when "
                "key= holds the task's id. Fork the original from a step before that ctx.start."
            )
        return self._derived(self._message_id, self._claim.key, name)

    def _derived(self, message_id: str, key: str, name: str) -> str:
        return str(UUID(step_key(message_id, self._claim.agent, key, name)))


def inherited(earlier: str | None, sources: Iterable[tuple[str, str]], copies: Mapping[str, str]) -> str:
    """The result of the entry INHERITED: the message ids and keys that ids were derived from, and each id's copy.

    `earlier` is that of an original which is itself a fork.
    """
    old_sources, old_copies = _parsed(earlier)
    passed_on = {first: copies[copy] for first, copy in old_copies.items() if copy in copies}
    return json.dumps([[*old_sources, *sources], passed_on | dict(copies)])


def _parsed(result: str | None) -> tuple[list[tuple[str, str]], dict[str, str]]:
    sources, copies = json.loads(result or "[[], {}]")
    return sources, copies
