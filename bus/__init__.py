"""Postbus: a durable outbox/inbox event bus on Postgres, for long-running multi-agent jobs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postbus._agent import Agent, handler
    from postbus._bus import Bus
    from postbus._chunks import Chunk
    from postbus._context import Context
    from postbus._errors import (
        AskFailed,
        DatabaseUnavailable,
        DeclarationError,
        Drop,
        InvalidInput,
        NotFound,
        PostbusError,
        Reject,
        SchemaError,
        TaskFailed,
    )
    from postbus._interventions import Envelope, Intervention
    from postbus._logs import log_ids
    from postbus._message import DeliveryFailed, Message, TaskStalled, TaskTimedOut
    from postbus._policies import Budget, Rate, Retry
    from postbus._schedules import Schedule
    from postbus._task import Task

__all__ = [
    "Agent",
    "AskFailed",
    "Budget",
    "Bus",
    "Chunk",
    "Context",
    "DatabaseUnavailable",
    "DeclarationError",
    "DeliveryFailed",
    "Drop",
    "Envelope",
    "Intervention",
    "InvalidInput",
    "Message",
    "NotFound",
    "PostbusError",
    "Rate",
    "Reject",
    "Retry",
    "Schedule",
    "SchemaError",
    "Task",
    "TaskFailed",
    "TaskStalled",
    "TaskTimedOut",
    "handler",
    "log_ids",
]

# Names load on first use, so that the command line starts without pydantic and the driver.
_MODULES = (
    *("_errors", "_policies", "_logs", "_agent", "_message", "_interventions"),
    *("_context", "_chunks", "_schedules", "_task", "_bus"),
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
