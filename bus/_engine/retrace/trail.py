"""What a run of a halted task has yet to retrace, before it is cancelled where the stored entries end."""

from collections.abc import Iterable

from postbus._engine.retrace import sites
from postbus._engine.retrace.entries import RETRY, Entry
from postbus._engine.retrace.record import Record
from postbus._model.errors import Diverged, Reject


class Trail:
    def __init__(self, record: Record) -> None:
        self._record = record
        entries = record.by_name.values()
        closed = {sites.mark_of(entry.name) for entry in entries if entry.has_outcome or entry.status == "started"}
        self._ahead: list[Entry] = []
        for entry in entries:
            if sites.follows_a_halt(entry.site):
                entry.is_forgone = True  # so that nothing waits for it before the cancellation
            elif _leads_on(entry) and closed.isdisjoint(_steps_around(entry)):
                self._ahead.append(entry)
        self._last = self._ahead[-1] if self._ahead else None
        self._entered = {mark for entry in self._ahead if not entry.is_reached for mark in _steps_around(entry)}

    @property
    def is_at_last(self) -> bool:
        """Whether the entry that was stored last is reached. A loop that polls may have left out earlier ones."""
        return self._last is None or self._last.is_reached

    def has_ended(self) -> bool:
        while self._ahead and (self._ahead[-1].is_reached or self._ahead[-1].is_forgone):
            self._ahead.pop()
        return not self._ahead

    def missed(self) -> list[Entry]:
        """The calls that this run has not come to. A loop that polls may well leave out its sleeps."""
        left = (entry for entry in self._ahead if not (entry.is_reached or entry.is_forgone or entry.cancellation))
        return [entry for entry in left if entry.kind in ("step", "ask", "signal", "join")]

    def leads_through(self, step: Entry) -> bool:
        """Whether an earlier run was in the middle of that step, and stored entries within it."""
        return step.kind == "step" and sites.mark_of(step.name) in self._entered

    def leave(self) -> None:
        """The handler is cancelled. It owes nothing more, and its clean-up may stand elsewhere than in the last run."""
        for entry in self._record.by_name.values():
            if not entry.is_reached:
                entry.is_forgone = True
                entry.excused |= entry.kind in ("value", "sleep")


def strayed_from(entry: Entry) -> Diverged:
    return Diverged(
        f"The task was stopped, and the handler did not come to {entry}, which an earlier run stored. So it may not "
        "have reached its clean-up. If a step was renamed, add was= and replay. To clean up from as far as it gets, "
        "replay with --keep-steps. If there is nothing to clean up, discard it."
    )


def cleaned_up(entries: Iterable[Entry]) -> Reject | None:
    """Why a handler whose task was reopened cannot go on, if it cannot."""
    first = None
    for entry in entries:
        if entry.kind in ("step", "ask") and entry.status == "done":
            first = first or entry
        if entry.kind == "step" and sites.follows_a_halt(entry.site) and not entry.excused:
            return Reject(
                f"The task was reopened, but this handler was cancelled and has cleaned up, with {entry}. It cannot go "
                "on as if that had not happened. Begin from the first step that the clean-up undid. If that is "
                f"{(first or entry).name!r}, replay or fork with --from-step {(first or entry).name!r}."
            )
    return None


def _leads_on(entry: Entry) -> bool:
    is_unseen = entry.kind in ("value", "run") or (entry.kind, entry.subject) == ("sleep", RETRY)
    return not is_unseen and (entry.has_outcome or entry.status != "abandoned")


def _steps_around(entry: Entry) -> list[str]:
    return [sites.mark_of(entry.within), *sites.outer_steps(entry.site)] if entry.within else []
