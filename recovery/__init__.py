"""Getting jobs going again. Public here is only what replay, explain, verify and erase return."""

from postbus.recovery._results import Doubt, Erased, Explanation, Finding, Replay, Rerun, Skipped, Verification

__all__ = ["Doubt", "Erased", "Explanation", "Finding", "Replay", "Rerun", "Skipped", "Verification"]
