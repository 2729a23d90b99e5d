"""Stops a run that passes over a finished clean-up, and so would go on as if it still held what that gave back.

The same code must come to its stored steps anyway. This is for new code, and for steps that a repair has unplaced.
"""

import sys
from collections.abc import Iterator, Mapping

from postbus._engine.retrace import blocks, sites, stops
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry


class GivenBack:
    """Its methods raise Diverged."""

    def __init__(self, version: str, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        loose = (entry for entry in entries.values() if entry.version != version or entry.fork is None)
        self._clean_ups = [entry for entry in loose if entry.has_had_effect and sites.is_in_a_block(entry.site)]

    def check(self, branch: Branch, new: Entry, *, is_alone: bool) -> None:
        """Before work begins. `is_alone` says that no other branch could yet come to a clean-up."""
        for clean_up in self._left_out(new.within) if self._clean_ups and branch.places else ():
            if clean_up.fork is None or self._bears_on(branch, clean_up, is_alone):
                self._stop(clean_up, f"came to {new}")

    def check_end(self) -> None:
        for clean_up in self._left_out(None):
            later = (each for each in self._entries.values() if each.position > clean_up.position)
            if clean_up.fork is None or not any(each.is_reached and _is_work(each) for each in later):
                self._stop(clean_up, "ended")

    def _left_out(self, within: str | None) -> Iterator[Entry]:
        """But for those after which this run has come to what the earlier one did next."""
        self._clean_ups = [each for each in self._clean_ups if not (each.is_reached or each.is_passed or each.excused)]
        return (each for each in self._clean_ups if each.within == within and not each.is_forgone)

    def _bears_on(self, branch: Branch, clean_up: Entry, is_alone: bool) -> bool:
        """New code may add steps ahead of stored work, as long as they are outside any `try` that cleans up."""
        first, is_next = clean_up, True
        while (before := self._entries.get(first.follows or "")) and not (before.is_reached or before.is_passed):
            first, is_next = before, is_next and not _is_work(before)
        is_ahead = is_alone or any(
            after == first.follows and _is_one_line(way, first.fork or "") for after, way in branch.places
        )
        if not is_ahead or branch.has_passed(clean_up):
            return False
        return is_next or blocks.is_guarded(blocks.spots(sys._getframe()))

    def _stop(self, clean_up: Entry, instead: str) -> None:
        """With a key, a step that did not finish counts too: its next attempt may be taken for a repeat."""
        has_keys = sites.may_use_a_key(clean_up.site)
        for entry in self._entries.values():
            was_tried = has_keys and entry.kind == "step" and not sites.is_in_a_block(entry.site)
            if entry.position < clean_up.position and entry.is_reached and (was_tried or _is_work(entry)):
                raise stops.cleaned_up(clean_up, entry, instead)


def _is_work(entry: Entry) -> bool:
    return entry.kind in ("step", "ask") and entry.status == "done" and not sites.is_in_a_block(entry.site)


def _is_one_line(way: str, other: str) -> bool:
    """Whether they lead to one task, or to a task and one that it started."""
    return f"{way}/".startswith(f"{other}/") or f"{other}/".startswith(f"{way}/")
