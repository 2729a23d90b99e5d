"""A team's stored state. It holds counters and references, and does not grow with the conversation."""

from datetime import datetime

from pydantic import BaseModel


class Job(BaseModel):
    """A team's work from a task's opening message, or from a turn in an outer team, to the stop."""

    started_at: datetime
    outer: tuple[str, str] | None = None  # the name and key of the team that gave this one its turn
    speaker: str | None = None  # whose turn it is
    last_said: str | None = None
    turns: int = 0
    tokens: int = 0
    seconds: float = 0
    met: list[str] = []  # the reasons of conditions that a message has met
    asked_to_stop: bool = False


class Progress(BaseModel):
    task_id: str | None = None
    last_speaker: str | None = None
    handoff: str | None = None  # a handoff that no turn has followed yet
    run: Job | None = None  # stored under this name
