"""What `task.events()` yields. The classes have the fields of the HTTP stream's events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

from postbus._operations.reading.live_text import Chunk

__all__ = [
    "ChildEvent",
    "Chunk",
    "Event",
    "FailureEvent",
    "HandledEvent",
    "MessageEvent",
    "ProgressEvent",
    "StatusEvent",
    "StepEvent",
    "WithdrawnEvent",
]


@dataclass(frozen=True, kw_only=True)
class _Numbered:
    id: int  # rises within a task. `task.events(after=id)` goes on from there.


@dataclass(frozen=True, kw_only=True)
class _OfDelivery(_Numbered):
    message_id: str
    agent: str
    key: str


@dataclass(frozen=True, kw_only=True)
class MessageEvent(_Numbered):
    """A message of the task was published. `payload` is plain JSON."""

    message_id: str
    task_id: str
    type: str
    topic: str
    key: str
    sender: str | None
    recipient: str | None
    caused_by: str | None
    priority: int
    published_at: datetime
    payload: Any


@dataclass(frozen=True, kw_only=True)
class StepEvent(_OfDelivery):
    """A step or wait ended. `kind` and `status` are those of the view `steps`."""

    name: str
    kind: str
    status: str
    error: str | None
    finished_at: datetime


@dataclass(frozen=True, kw_only=True)
class FailureEvent(_OfDelivery):
    """An attempt failed or crashed."""

    attempt: int
    crashed: bool
    error: str
    failed_at: datetime


@dataclass(frozen=True, kw_only=True)
class HandledEvent(_OfDelivery):
    """A handler committed."""

    attempts: int
    worker: str | None  # None for a handle that is bound to a tenant
    started_at: datetime
    handled_at: datetime


@dataclass(frozen=True, kw_only=True)
class WithdrawnEvent(_OfDelivery):
    """A delivery was taken away unhandled."""

    reason: str
    withdrawn_at: datetime


@dataclass(frozen=True, kw_only=True)
class ProgressEvent(_Numbered):
    """The task's latest `ctx.progress`, as plain JSON. A value that was soon replaced is skipped."""

    value: Any
    reported_at: datetime


@dataclass(frozen=True, kw_only=True)
class ChildEvent(_Numbered):
    """The child `task_id` has the status started, completed, failed, cancelled or timed_out."""

    task_id: str
    status: str
    error: str | None


@dataclass(frozen=True, kw_only=True)
class StatusEvent(_Numbered):
    """The task's status changed. `result` is plain JSON, if it is completed. A brief status may be skipped."""

    task_id: str
    status: str
    error: str | None
    result: Any


Event: TypeAlias = (
    MessageEvent
    | StepEvent
    | FailureEvent
    | HandledEvent
    | WithdrawnEvent
    | ProgressEvent
    | ChildEvent
    | StatusEvent
    | Chunk
)
