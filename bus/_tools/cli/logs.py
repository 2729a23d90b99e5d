"""How the commands that keep running write their logs."""

import logging
import os
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

LogFormatOption = Annotated[
    Literal["text", "json"] | None,
    typer.Option(envvar="POSTBUS_LOG_FORMAT", help="With json, one object a line. By default text."),
]
LogLevelOption = Annotated[
    Literal["debug", "info", "warning", "error"] | None,
    typer.Option(envvar="POSTBUS_LOG_LEVEL", case_sensitive=False, help="Of Postbus's own lines. By default info."),
]


@dataclass(frozen=True)
class LogSettings:
    format: str | None = None
    level: str | None = None
    payloads: bool = False

    def apply(self) -> None:
        """A program's own logging setup stays, unless a format is asked for."""
        from postbus._engine import logs

        style = self.format or os.environ.get("POSTBUS_LOG_FORMAT")
        stderr = logging.StreamHandler()
        stderr.addFilter(logs.log_ids)
        stderr.setFormatter(logs.JsonFormatter() if style == "json" else logs.TextFormatter())
        logging.basicConfig(level=logging.INFO, handlers=[stderr], force=bool(style))
        if self.level:
            logging.getLogger("postbus").setLevel(self.level.upper())
        if self.payloads:
            logs.payloads.setLevel(logging.INFO)
