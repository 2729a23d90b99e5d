"""Postbus: a durable outbox/inbox event bus on Postgres, for long-running multi-agent jobs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postbus._bus import Bus
    from postbus._engine.context import Context
    from postbus._engine.joins import JoinedTasks
    from postbus._engine.logs import log_ids
    from postbus._engine.schedule import Schedule
    from postbus._engine.undoing import Undoing
    from postbus._model.agent import Agent, handler
    from postbus._model.errors import (
        AskFailed,
        Conflict,
        DatabaseUnavailable,
        DeclarationError,
        Drop,
        InvalidInput,
        NotFound,
        PostbusError,
        Reject,
        SchemaError,
        TaskFailed,
        TooLate,
    )
    from postbus._model.interventions import Envelope, Intervention
    from postbus._model.message import DeliveryFailed, Message, TaskCancelled, TaskStalled, TaskTimedOut
    from postbus._model.policies import Budget, Rate, Retry
    from postbus._model.questions import Approval
    from postbus._operations.reading.live_text import Chunk
    from postbus._task import Task

__all__ = [
    "Agent",
    "Approval",
    "AskFailed",
    "Budget",
    "Bus",
    "Chunk",
    "Conflict",
    "Context",
    "DatabaseUnavailable",
    "DeclarationError",
    "DeliveryFailed",
    "Drop",
    "Envelope",
    "Intervention",
    "InvalidInput",
    "JoinedTasks",
    "Message",
    "NotFound",
    "PostbusError",
    "Rate",
    "Reject",
    "Retry",
    "Schedule",
    "SchemaError",
    "Task",
    "TaskCancelled",
    "TaskFailed",
    "TaskStalled",
    "TaskTimedOut",
    "TooLate",
    "Undoing",
    "handler",
    "log_ids",
]

# Names load on first use, so that the command line starts without pydantic and the driver.
_MODULES = (
    *("_model.errors", "_model.policies", "_engine.logs", "_model.agent", "_model.message", "_model.interventions"),
    *("_model.questions", "_engine.context", "_operations.reading.live_text", "_engine.schedule", "_task", "_bus"),
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'postbus' has no attribute {name!r}")
        modules = (import_module(f"postbus.{module}") for module in _MODULES)
        globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
