"""Says in each log record which delivery it is about."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from postbus._model.error_logs import payloads
from postbus._model.rows import Claimed

_IDS = ("task_id", "message_id", "agent", "tenant")

delivery: ContextVar[Claimed | None] = ContextVar("postbus_delivery", default=None)


def log_ids(record: logging.LogRecord) -> bool:
    """A logging filter that gives each record `task_id`, `message_id`, `agent` and `tenant`: None outside a handler.

    Add it to a handler of your own, `handler.addFilter(postbus.log_ids)`, and use them in its format.
    """
    claim = delivery.get()
    for name in _IDS:
        vars(record).setdefault(name, getattr(claim, name, None) or None)
    return True


@contextmanager
def about(claim: Claimed) -> Iterator[None]:
    """For logging from outside the handler. `extra=` would raise where the program's own records have a `tenant`."""
    outer = delivery.set(claim)
    try:
        yield
    finally:
        delivery.reset(outer)


def _known_ids(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name in _IDS if (value := getattr(record, name, None)) is not None}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return " ".join([super().formatMessage(record), *(f"{n}={v!r}" for n, v in _known_ids(record).items())])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_known_ids(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


logging.getLogger("postbus").addFilter(log_ids)
payloads.addFilter(log_ids)
