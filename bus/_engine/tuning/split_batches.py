"""Keeps Python and Postgres busy at the same time.

Handlers that one commit woke come back together, so each side would wait while the other works. Two halves that
alternate avoid that, for twice the commits. That pays only if running the handlers takes long beside an exchange.
"""

from time import monotonic, thread_time

WORTH_A_COMMIT = 32  # items
_EXCHANGES = 32  # after which the halves join, and are measured again


class BatchSplitter:
    def __init__(self) -> None:
        self._exchanges_left = 0
        self._sent_at = 0.0
        self._took = 0.0
        self._cpu_at_answer = 0.0

    def sending(self, queued: int) -> int:
        """How many of the queued items go in this exchange."""
        self._sent_at = monotonic()
        if self._exchanges_left or queued < 2 * WORTH_A_COMMIT or thread_time() - self._cpu_at_answer < self._took / 2:
            return queued
        self._exchanges_left = _EXCHANGES
        return queued // 2

    def answered(self, queued: int) -> bool:
        """Whether what is queued goes at once, before the handlers that this answer wakes have run."""
        self._took, self._cpu_at_answer = monotonic() - self._sent_at, thread_time()
        self._exchanges_left = max(self._exchanges_left - 1, 0) if queued >= WORTH_A_COMMIT else 0
        return self._exchanges_left > 0
