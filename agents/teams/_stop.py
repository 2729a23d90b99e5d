"""When a team stops. A condition holds no state: it is a question put to the job's stored counters."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NoReturn

from postbus import DeclarationError
from postbus.agents.chat import ChatMessage
from postbus.agents.chat._names import Member, name_of
from postbus.agents.teams._progress import Job

ASKED_TO_STOP = "it was asked to stop"


class StopCondition(ABC):
    """A condition is checked after each turn. `a | b` needs either; `a & b` needs both, maybe in different turns."""

    def __or__(self, other: "StopCondition") -> "StopCondition":
        return _Combined(self, other, needs_both=False) if isinstance(other, StopCondition) else NotImplemented

    def __and__(self, other: "StopCondition") -> "StopCondition":
        return _Combined(self, other, needs_both=True) if isinstance(other, StopCondition) else NotImplemented

    def __bool__(self) -> NoReturn:
        raise DeclarationError("Combine stop conditions with & and |. `and` and `or` would keep only one of them.")

    @abstractmethod
    def _reason(self, job: Job) -> str | None: ...

    def _leaves(self) -> Iterator["StopCondition"]:
        yield self

    def _note(self, message: ChatMessage, job: Job) -> None:
        for leaf in self._leaves():
            if isinstance(leaf, When) and leaf._text not in job.met and leaf._test(message):
                job.met.append(leaf._text)


class _Combined(StopCondition):
    def __init__(self, *parts: StopCondition, needs_both: bool) -> None:
        # Flat, so that a long chain of | or & does not exhaust the stack.
        self._parts: list[StopCondition] = []
        for part in parts:
            self._parts += part._parts if isinstance(part, _Combined) and part._needs_both == needs_both else [part]
        self._needs_both: bool = needs_both

    def _reason(self, job: Job) -> str | None:
        reasons = [part._reason(job) for part in self._parts]
        return None if self._needs_both and None in reasons else " and ".join(filter(None, reasons)) or None

    def _leaves(self) -> Iterator[StopCondition]:
        for part in self._parts:
            yield from part._leaves()


class MaxTurns(StopCondition):
    """That many participants' turns are over. The opening message is no turn."""

    def __init__(self, turns: int) -> None:
        self._turns = positive("MaxTurns", turns)

    def _reason(self, job: Job) -> str | None:
        return f"turn {self._turns:,} was reached" if job.turns >= self._turns else None


class MaxTokens(StopCondition):
    """The turns' `tokens`, and those of a model that picks the speakers, add up to that many."""

    def __init__(self, tokens: int) -> None:
        self._tokens = positive("MaxTokens", tokens)

    def _reason(self, job: Job) -> str | None:
        return f"{self._tokens:,} tokens were spent" if job.tokens >= self._tokens else None


class TimeLimit(StopCondition):
    """That long has passed on the database's clock, waits and downtime included. No turn is cut short."""

    def __init__(self, duration: float | timedelta) -> None:
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise DeclarationError(f"TimeLimit has {duration!r}. Pass seconds or a timedelta, above 0.")
        self._seconds = seconds

    def _reason(self, job: Job) -> str | None:
        return f"{self._seconds:,.10g} s passed" if job.seconds >= self._seconds else None


class Outside(StopCondition):
    """`team.stop` was called. Without this in its condition, that call alone stops a team."""

    def _reason(self, job: Job) -> str | None:
        return ASKED_TO_STOP if job.asked_to_stop else None


class When(StopCondition):
    """A participant said something for which `test(message)` is true. `reason` tells it from the team's others."""

    def __init__(self, test: Callable[[ChatMessage], object], *, reason: str) -> None:
        if not callable(test) or inspect.iscoroutinefunction(test):
            raise DeclarationError(f"When has {test!r}. Pass a plain function of the message.")
        self._test = test
        self._text = _text("When's reason", reason)

    def _reason(self, job: Job) -> str | None:
        return self._text if self._text in job.met else None


class TextMention(When):
    """A participant, or the one named, said that exact text. The opening message and thinking do not count."""

    def __init__(self, text: str, *, speaker: Member | None = None) -> None:
        _text("TextMention's text", text)
        name = self._speaker = None if speaker is None else name_of(speaker)
        super().__init__(
            lambda message: text in message.text and name in (None, message.speaker),
            reason=f"{text!r} was said" + (f" by {name}" if name else ""),
        )


class HandoffTo(When):
    """A participant handed off to that name, which need not be a participant's."""

    def __init__(self, target: Member) -> None:
        name = name_of(target)
        super().__init__(lambda message: message.handoff == name, reason=f"there was a handoff to {name}")


def positive(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise DeclarationError(f"{what} has {value!r}. Pass a whole number from 1 up.")
    return value


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise DeclarationError(f"{what} is {value!r}. Pass text that is not empty.")
    return value
