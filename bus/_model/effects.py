"""The buffer between a handler and its commit."""

from decimal import Decimal
from itertools import chain

from postbus._model.message import Message
from postbus._model.rows import NOTHING_SPENT, MessageRow, Spent


class Effects:
    """What a handler has asked for and not yet committed."""

    __slots__ = ("closed", "flushing", "kinds", "messages", "outcome", "result", "size", "spent")

    def __init__(self) -> None:
        self.messages: list[MessageRow] = []
        self.flushing: dict[str, list[MessageRow]] = {}  # taken by a flush that has yet to begin
        self.kinds: dict[str, type[Message]] = {}  # by message id, for interventions
        self.size = 0
        self.outcome: str | None = None
        self.result: str | None = None
        self.spent: list[tuple[int, Decimal]] = []  # steps in threads append to it
        self.closed = False

    def outgoing(self) -> list[MessageRow] | None:
        """A flush in a branch that outlives its handler never begins, and its messages commit with the rest."""
        if self.flushing:
            return [*chain(*self.flushing.values()), *self.messages] or None
        return self.messages or None

    def spending(self, count: int | None = None) -> Spent:
        spent = self.spent[:count]
        return Spent(sum(t for t, _ in spent), sum((c for _, c in spent), Decimal())) if spent else NOTHING_SPENT

    def take_spending(self) -> Spent:
        count = len(self.spent)
        total = self.spending(count)
        del self.spent[:count]
        return total
