"""The statuses of a task. The command line imports them for its help, so this module imports nothing slow."""

from typing import Literal

TaskStatus = Literal["running", "waiting", "stalled", "failed", "paused", "completed", "cancelled", "timed_out"]
# Those by which tasks are selected to be cancelled. Of one that has ended, a cancel stops what is outstanding.
CancellableStatus = Literal["running", "waiting", "stalled", "failed", "paused", "completed"]

OUTCOMES = ("completed", "failed", "cancelled", "timed_out")
