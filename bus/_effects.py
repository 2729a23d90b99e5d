"""The buffer between a handler and its commit."""

from decimal import Decimal

from postbus._storage.rows import MessageRow


class Effects:
    """What a handler has asked for and not yet committed."""

    __slots__ = ("closed", "messages", "outcome", "result", "size", "spent")

    def __init__(self) -> None:
        self.messages: list[MessageRow] = []
        self.size = 0
        self.outcome: str | None = None
        self.result: str | None = None
        self.spent: list[tuple[int, Decimal]] = []  # steps in threads append to it
        self.closed = False

    def spending(self, count: int | None = None) -> tuple[int | None, Decimal | None]:
        spent = self.spent[:count]
        return (sum(t for t, _ in spent), sum((c for _, c in spent), Decimal())) if spent else (None, None)

    def take_spending(self) -> tuple[int | None, Decimal | None]:
        count = len(self.spent)
        total = self.spending(count)
        del self.spent[:count]
        return total
