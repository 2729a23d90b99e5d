"""Getting jobs going again. Public here is only what `task.replay()` and `task.explain()` return."""

from postbus.recovery._results import Explanation, Finding, Replay, Rerun

__all__ = ["Explanation", "Finding", "Replay", "Rerun"]
