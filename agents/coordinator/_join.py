"""What a coordinator waits for, and how far it has got. The parts themselves stay in the outbox."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from postbus import DeliveryFailed, Reject

Policy = Literal["fail", "retry", "skip"]


class Trouble(BaseModel):
    """A delivery that has been a dead letter."""

    failure: DeliveryFailed
    retries: int = 0
    is_final: bool = False

    @property
    def delivery(self) -> list[str]:
        return [self.failure.message_id, self.failure.agent, self.failure.key]


class Join(BaseModel):
    """`postbus explain` prints this for an idle task, so the fields that say most come first."""

    status: Literal["unopened", "open", "failed", "joined"] = "unopened"
    missing: list[str] | None = None  # None where parts are only counted
    received: int = 0
    needed: int = 0
    total: int = 0
    names: list[str] = []
    on_failure: Policy = "fail"
    retries: int = 0
    by: list[str] | None = None
    troubles: list[Trouble] = []
    has_early_mail: bool = False

    @property
    def failures(self) -> list[DeliveryFailed]:
        return [trouble.failure for trouble in self.troubles if trouble.is_final]

    @property
    def is_complete(self) -> bool:
        return self.received >= self.needed

    @property
    def is_exhausted(self) -> bool:
        return self.received + len(self.failures) >= self.total

    @property
    def is_hopeless(self) -> bool:
        return self.total - len(self.failures) < self.needed

    def add(self, name: str) -> None:
        """Of two parts with one name, the first counts."""
        if self.missing is None:
            self.received += 1
        elif name in self.missing:
            self.missing.remove(name)
            self.received += 1

    def trouble(self, failure: DeliveryFailed) -> Trouble:
        new = Trouble(failure=failure)
        known = next((trouble for trouble in self.troubles if trouble.delivery == new.delivery), None)
        if known is None:
            self.troubles.append(new)
        return known or new

    def progress(self) -> str:
        missing = f", and lacks {', '.join(self.missing[:10])}" if self.missing else ""
        return f"It has {self.received:,} of the {self.needed:,} parts that it needs{missing}."


def opened(parts: Any, quorum: Any, on_failure: Any, retries: Any, by: Any) -> Join:
    """Checks the arguments of `expect`. A retry would not mend them."""
    names = None
    if isinstance(parts, Iterable) and not isinstance(parts, str):
        names = [part.__name__ if isinstance(part, type) else part for part in parts]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise Reject(f"expect got the parts {names!r:.200}. Pass different names or message classes, or a number.")
    elif not _is_count(parts):
        raise Reject(f"expect got parts={parts!r}. Pass a list of names or message classes, or a number.")
    total = parts if names is None else len(names)
    if quorum is not None and not (_is_count(quorum) and 1 <= quorum <= total):
        raise Reject(f"expect got quorum={quorum!r} for {total} parts. Pass a number from 1 to {total}.")
    if on_failure not in ("fail", "retry", "skip"):
        raise Reject(f"expect got on_failure={on_failure!r}. Use 'fail', 'retry' or 'skip'.")
    if not _is_count(retries):
        raise Reject(f"expect got retries={retries!r}. Pass a whole number.")
    if by is not None:
        agents = by if isinstance(by, Iterable) and not isinstance(by, str) else [by]
        by = [getattr(agent, "agent_name", agent) for agent in agents]
        if not all(isinstance(name, str) for name in by):
            raise Reject(f"expect got by={by!r:.200}. Pass agents' classes or names.")
    return Join(
        status="open",
        missing=names and list(names),
        names=names or [],
        needed=quorum or total,
        total=total,
        on_failure=on_failure,
        retries=retries if on_failure == "retry" else 0,
        by=by,
    )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
