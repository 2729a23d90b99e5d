"""One entry of a delivery's journal: a step, a wait, a flush, a reading of the clock or a framework's run."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

from postbus._model.rows import Claimed, MessageRow, Question, StepState, StepWrite

# The entry before, if there is one, and the way from there through new asyncio tasks.
Place: TypeAlias = tuple[str | None, str]

RETRY = "retry"  # the subject of the sleep between two attempts of a step
TIMER = "timer"  # the subject of the value that says when an in-memory timer ran out
KEPT_NAME = "postbus.name"  # the subject of the value that says under which name a step with was= is stored
REPAIRED = "postbus:repaired"  # the version of an entry that a repair kept, while it dropped what led up to it
OPEN = ("started", "waiting", "abandoned")


class Cancellation(NamedTuple):
    after: float  # how long the run had lasted
    timer: int | None  # which of asyncio's timers around it had run out


@dataclass(eq=False, slots=True)
class Entry:
    """The fields up to `request` are the columns of postbus._entries, which the table _steps describes."""

    name: str
    kind: str
    subject: str | None = None
    digest: str | None = None
    site: str | None = None
    once: bool = False
    status: str | None = None  # None until it is stored
    result: str | None = None
    result_type: str | None = None
    error: str | None = None
    raised: str | None = None
    seen: int | None = None
    version: str | None = None  # None if revision 0002 stored it
    follows: str | None = None
    fork: str | None = None
    within: str | None = None
    excused: bool = False
    message_id: str | None = None
    position: int = 0
    finished_at: datetime | None = None
    actor: str | None = None
    shown: str | None = None  # the start of a question's prompt and details
    request: str | None = None  # of an ask of revision 0002: its key and payload, as JSON
    is_reached: bool = False  # by this run
    is_passed: bool = False  # this run has come to a later entry of its branch without it
    is_forgone: bool = False  # this run cancelled its branch before that came to it
    met_by: Any = None  # the branch that met its error or cancellation in this run

    @classmethod
    def of(cls, row: Any) -> "Entry":
        return cls(*row[1:24])

    @property
    def place(self) -> Place | None:
        return None if self.fork is None else (self.follows, self.fork)

    @property
    def has_outcome(self) -> bool:
        return self.raised is not None or self.status not in (None, *OPEN)

    @property
    def cancellation(self) -> Cancellation | None:
        """Set if the handler cancelled it, and went on."""
        fields = json.loads(self.raised).get("cancelled") if self.raised else None
        return Cancellation(*fields) if fields else None

    @property
    def is_binding(self) -> bool:
        """Whether the same code must come to it again. A loop that polls may well leave out its sleeps."""
        is_live = self.status != "abandoned" and not (self.excused or self.is_forgone) and self.fork is not None
        return is_live and self.kind in ("step", "ask", "signal", "join") and self.cancellation is None

    @property
    def is_an_expiry(self) -> bool:
        return self.kind == "value" and self.subject == TIMER

    @property
    def has_had_effect(self) -> bool:
        """Whether it would be paid for twice if it came back under another name."""
        return self.kind in ("step", "ask") and self.status in ("done", "started", "waiting") and not self.excused

    def end_with(self, state: StepState) -> None:
        self.status, self.result, self.result_type, self.error = state[2:6]
        self.actor = state.actor

    def write(
        self,
        claim: Claimed,
        status: str,
        *,
        result: str | None = None,
        elapsed: float | None = None,
        awaits: str | None = None,
        timeout: float | None = None,
        messages: list[MessageRow] | None = None,
        seen: int | None = None,
        raised: str | None = None,
        error: str | None = None,
        question: Question | None = None,
    ) -> StepWrite:
        fields = (
            claim.id, claim.token, self.name, self.kind, status, result, elapsed, awaits, timeout, messages,
            seen, self.version, self.follows, self.fork, self.within, self.subject, self.digest, self.site,
            raised, error, question, None, None, None,
        )  # fmt: skip
        return tuple.__new__(StepWrite, fields)  # at half the cost of a call

    def __str__(self) -> str:
        match self.kind:
            case "step":
                return f"step {self.name!r}"
            case "signal":
                return f"a wait for the signal {self.subject!r}"
            case "join":
                return f"a wait for other tasks in ctx.{self.subject}"
            case _ if self.name:
                return f"the {self.kind} {self.name!r}"
            case "ask":
                return f"an ask ({self.subject})"
            case _:
                return f"a {self.kind}"
