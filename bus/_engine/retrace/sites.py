"""Where in the handler's code a call was made, so that two calls of one kind in one place can be told apart.

A site lists the calls that led there within the task or thread, outermost first. Each is described by its statement,
as read from the bytecode: a deploy may replace the source under a running worker.
"""

import asyncio
import dis
import sys
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import chain, islice, pairwise
from types import CodeType, FrameType
from typing import NamedTuple, Protocol, TypeVar

from postbus._engine.retrace.branches import Branch, Scope
from postbus._engine.retrace.gists import gist
from postbus._engine.retrace.stacks import awaited_by
from postbus._model.libraries import is_a_library, module_of

_FRAMES = 8
_DETAILS = 8
_ENDINGS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_")


class _HasSite(Protocol):
    site: str | None


Sited = TypeVar("Sited", bound=_HasSite)


class Match(IntEnum):
    """What two sites say of their calls."""

    SAME = 0  # one statement made both, maybe with other literals
    LIKELY = 1  # the statement was rewritten, and has as many such calls around it as before
    UNSURE = 2  # it was rewritten, and such calls were added or removed too
    APART = 3  # the stored call's statement is another, which is still there


class _Call(NamedTuple):
    function: str  # a digest that ignores its literals
    line: str
    text: str  # a digest of the statement's names and literals, or empty if another statement has the same
    pair: str  # likewise, of those and of the statement before
    shape: str  # likewise, of its names alone
    kin: str  # how many of the function's statements name the callee


class _Statement(NamedTuple):
    text: str
    pair: str
    shape: str
    names: frozenset[str]


class _Function(NamedTuple):
    digest: str
    ends: list[int]  # the offset of each statement's last instruction
    statements: list[_Statement]
    counts: Counter[str]  # of the statements with each text, pair, shape and name


_functions: dict[str, _Function] = {}  # the latest of each digest that this process has called from


def call_site() -> str:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return _site(list(_stack(getattr(task.get_coro(), "cr_frame", None) if task else None)))


def site_awaiting(branch: Branch) -> str:
    """For a call that a library makes, maybe from a task of its own: where the handler called that library."""
    if not (branch.creator and is_a_library(branch.creator)):
        return call_site()
    while branch.parent and branch.creator and is_a_library(branch.creator):
        branch = branch.parent
    return _site([frame for _, frame in awaited_by(branch.task)][::-1]) if branch.task else ""


def detailed(site: str, branch: Branch, wording: str = "") -> str:
    """Adds the size of each fan-out around the call, as of a gather, the gist of its prompt, and if it cleans up."""
    clean_up = "|!" if branch.task and branch.task.cancelling() else ""
    return f"{site}|{' '.join(map(str, branch.widths()))}|{wording and gist(wording)}{clean_up}"


def is_a_clean_up(site: str | None) -> bool:
    """Whether its task had been cancelled, as in a `finally`."""
    return bool(_detail(site, 3))


def after_a_halt(site: str | None) -> str:
    return _with_detail(site, 3, "halt")


def follows_a_halt(site: str | None) -> bool:
    """Whether it is part of the clean-up of a handler that its task's halt had cancelled."""
    return _detail(site, 3) == "halt"


def in_a_block(site: str | None) -> str:
    return _with_detail(site, 5, "block")


def is_in_a_block(site: str | None) -> bool:
    """Whether it was called in a `finally`, an `except` or the exit of a context manager."""
    return bool(_detail(site, 5))


def with_a_key(site: str | None) -> str:
    return _with_detail(site, 6, "key")


def may_use_a_key(site: str | None) -> bool:
    """Whether its run had asked for an idempotency key by the time that it ended."""
    return bool(_detail(site, 6))


def near_a_try(site: str | None) -> str:
    return _with_detail(site, 7, "try")


def is_near_a_try(site: str | None) -> bool:
    """Whether a function on the way to it had a `try` or a `with`, and so maybe a clean-up."""
    return bool(_detail(site, 7))


def mark_of(step: str) -> str:
    return _digest(step)


def with_outer_steps(site: str | None, scope: Scope | None) -> str:
    """An entry names the step around it. That one has no entry until it ends, so the site lists those further out."""
    marks = []
    while scope and scope.step:
        marks.append(mark_of(scope.step.name))
        scope = scope.outer
    return _with_detail(site, 4, " ".join(marks))


def outer_steps(site: str | None) -> list[str]:
    return _detail(site, 4).split()


def have_same_gist(one: str | None, other: str | None) -> bool:
    return _detail(one, 2) == _detail(other, 2)


def closest(site: str | None, nearest: Sited | None, others: Iterable[Sited]) -> tuple[Sited | None, bool]:
    """The stored call that an edited one means: its statement's, or else the nearest. And whether that is sure."""
    for stored in chain(filter(None, [nearest]), others):
        if match(stored.site, site) is Match.SAME:
            return stored, True
    return nearest, nearest is None or match(nearest.site, site) is not Match.UNSURE


def statement_of(site: str) -> str:
    return next((call.text for call in reversed(_calls(site))), "")


def match(stored: str | None, new: str | None) -> Match:
    found = _match(_calls(stored or ""), _calls(new or ""))
    return max(found, Match.UNSURE) if stored and _detail(stored, 1) != _detail(new, 1) else found


def are_apart(stored: str | None, new: str | None) -> bool:
    return match(stored, new) is Match.APART


def _detail(site: str | None, index: int) -> str:
    return f"{site or ''}{'|' * _DETAILS}".split("|")[index]


def _with_detail(site: str | None, index: int, text: str) -> str:
    return "|".join(text if each == index else _detail(site, each) for each in range(_DETAILS))


def _match(stored: tuple[_Call, ...], new: tuple[_Call, ...]) -> Match:
    found = Match.SAME if stored and new else Match.LIKELY
    for theirs, ours in zip(stored, new, strict=False):
        found = max(found, here := _match_call(theirs, ours))
        if here is not Match.SAME and len(stored) != len(new):  # as when the call has moved into a helper
            is_apart = here is Match.APART or _match_call(stored[-1], new[-1]) is Match.APART
            return Match.APART if is_apart else Match.LIKELY
    return found


def _match_call(theirs: _Call, ours: _Call) -> Match:
    if theirs.function == ours.function:
        return Match.SAME if theirs.line == ours.line else Match.APART
    counts = _functions[ours.function].counts
    for their_mark, our_mark in ((theirs.text, ours.text), (theirs.pair, ours.pair), (theirs.shape, ours.shape)):
        if their_mark and counts[their_mark] == 1:
            return Match.SAME if their_mark == our_mark else Match.APART
    return Match.LIKELY if theirs.kin == ours.kin else Match.UNSURE


@lru_cache(maxsize=256)
def _calls(site: str) -> tuple[_Call, ...]:
    return tuple(_Call(*call.split(":")) for call in site.partition("|")[0].split())


def _stack(top: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = None if frame is top else frame.f_back


def _site(frames: list[FrameType]) -> str:
    """`frames` begins with the innermost."""
    callers = ((callee, frame) for callee, frame in pairwise(frames) if _is_the_handlers(frame))
    calls = [_describe(frame, callee.f_code.co_name) for callee, frame in islice(callers, _FRAMES)]
    return " ".join(reversed(calls))


def _is_the_handlers(frame: FrameType) -> bool:
    return not (module_of(frame).startswith("postbus._") or is_a_library(frame.f_globals))


def _describe(frame: FrameType, callee: str) -> str:
    code = frame.f_code
    function = _read(code)
    _functions[function.digest] = function
    statement = function.statements[bisect_left(function.ends, frame.f_lasti)]
    marks = ":".join(mark if function.counts[mark] == 1 else "" for mark in statement[:3])
    return f"{function.digest}:{frame.f_lineno - code.co_firstlineno}:{marks}:{function.counts[callee]}"


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> _Function:
    ends: list[int] = []
    statements: list[_Statement] = []
    distinct: dict[object, _Statement] = {}  # the statements of a `finally` are compiled twice
    names: list[str] = []
    literals: list[object] = []
    instructions = list(dis.get_instructions(code))
    for each in instructions:
        if isinstance(each.argval, str) and each.opcode not in dis.hasconst:
            names.append(each.argval)
        elif each.opcode not in dis.hasconst and isinstance(each.argval, tuple):  # two locals at once
            names += [name for name in each.argval if isinstance(name, str)]
        elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(each.argval, str | int | float):
            literals.append(each.argval)
        if each.opname.startswith(_ENDINGS) or each is instructions[-1]:
            ends.append(each.offset)
            text = _digest((names, literals))
            pair = _digest((statements[-1].text if statements else "", text))
            statements.append(_Statement(text, pair, _digest(names), frozenset(names)))
            distinct.setdefault((each.positions and each.positions.lineno, text), statements[-1])
            names, literals = [], []
    counts = Counter(mark for each in distinct.values() for mark in (*each[:3], *each.names))
    lines = [line - code.co_firstlineno for _, _, line in code.co_lines() if line]
    return _Function(_digest((code.co_qualname, lines, code.co_code, code.co_names)), ends, statements, counts)


def _digest(value: object) -> str:
    return format(zlib.crc32(ascii(value).encode()), "x")
