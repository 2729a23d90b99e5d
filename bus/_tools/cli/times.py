"""Reads the durations and instants that options take."""

import re
from datetime import datetime, timedelta

import typer

from postbus._model import checks

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d+(?:\.\d+)?)([smhdw])"


def moment(option: str, text: str | None) -> timedelta | datetime | None:
    """A duration such as 90s, 2h or 1d12h, or an ISO time, which is local unless it names its zone."""
    if text is None:
        return None
    if re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
        if seconds > checks.MAX_SECONDS:
            raise typer.BadParameter(f"{text!r} is more than 100 years.", param_hint=option)
        return timedelta(seconds=seconds)
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is neither a duration, such as 90s, 15m, 2h or 7d, nor a time, such as 2030-01-31T09:00Z.",
            param_hint=option,
        ) from None
