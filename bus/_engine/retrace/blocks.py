"""Whether running code is in a `finally` or an `except` block.

It is read from the bytecode, since a `finally` that no exception led to leaves no other trace.
"""

import asyncio
import dis
import inspect
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

from postbus._engine.retrace.fallbacks import CANCELLATIONS, MATCHES, fallback_offsets
from postbus._model.libraries import is_a_library

# A frame as it stood: its code, its instruction and its globals.
Spot: TypeAlias = tuple[CodeType, int, dict[str, Any]]

STAND_INS = ("as_the_thread", "as_the_caller")  # the tops of tasks that make a call for other code
_OURS = ("postbus._engine", "postbus._model", "postbus._db", "postbus.agents")
_EXITS = ("__aexit__", "__exit__")
_MOST_SPOTS = 10_000

# By a code's id, as its hash is slow. The code is kept, so that no other gets that id.
_known_spots: dict[tuple[int, int], tuple[bool, CodeType]] = {}
_known_codes: dict[int, tuple[bool, CodeType]] = {}


class Block(IntEnum):
    NONE = 0
    EXCEPT = 1  # but not a fallback: see fallbacks.py
    FINALLY = 2  # or the exit of a context manager, or an `except` that has caught a cancellation


class _Code(NamedTuple):
    """Each list has an item for each instruction."""

    instructions: list[dis.Instruction]
    offsets: list[int]
    blocks: list[Block]
    guarded: list[bool]
    fallbacks: list[int | None]  # the line where the `except` clauses begin, in a fallback
    clean_ups: list[set[int]]  # the blocks that a cancellation there would lead to, and that could run a step


def spot(frame: FrameType) -> Spot:
    return frame.f_code, frame.f_lasti, frame.f_globals


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The running frame and those that called it, as far as the top of its task or thread."""
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    top = getattr(task.get_coro(), "cr_frame", None) if task else None
    while frame:
        yield frame
        frame = None if frame is top else frame.f_back


def spots(frame: FrameType) -> list[Spot]:
    """From the outermost call to that frame."""
    return [(each.f_code, each.f_lasti, each.f_globals) for each in callers(frame)][::-1]


def may_be_in_one(frame: FrameType | None) -> bool:
    """False if no frame of the running task is in a block. Every step asks, so this reads each spot only once."""
    task = asyncio.current_task()
    top = getattr(task.get_coro(), "cr_frame", None) if task else None
    while frame:
        code = frame.f_code
        known = _known_spots.get(key := (id(code), frame.f_lasti))
        if known is None:
            if len(_known_spots) >= _MOST_SPOTS:
                _known_spots.clear()
            known = _known_spots[key] = _may_count(*spot(frame)), code
        if known[0]:
            return True
        frame = None if frame is top else frame.f_back
    return False


def _may_count(code: CodeType, offset: int, names: dict[str, Any]) -> bool:
    if code.co_name in (*_EXITS, "aclose", *STAND_INS):
        return True
    if str(names.get("__name__")).startswith(_OURS):
        return False
    read = _read(code)
    return read.blocks[bisect_right(read.offsets, offset) - 1] is not Block.NONE


def block_of(spots: Iterable[Spot]) -> Block:
    """The strongest block of the program's own that the calls are in. They begin with the outermost.

    A library's blocks do not count: it may do the whole job in one, as pydantic-ai runs tools in an __aexit__.
    """
    found, caller_is_own, in_contextlib = Block.NONE, False, False
    for code, offset, names in spots:
        module = str(names.get("__name__"))
        is_own = _is_own(names)
        if is_own:
            read = _read(code)
            is_exit = code.co_name in _EXITS
            found = max(found, Block.FINALLY if is_exit else read.blocks[bisect_right(read.offsets, offset) - 1])
        elif module == "contextlib":
            in_contextlib |= caller_is_own and code.co_name in (*_EXITS, "aclose")
        elif code.co_name in _EXITS or not (module.startswith(("asyncio.", "threading", *_OURS))):
            in_contextlib = False  # it leads into a library, or waits for a TaskGroup
        caller_is_own = is_own
    return Block.FINALLY if in_contextlib else found


def is_guarded(spots: Iterable[Spot]) -> bool:
    """Whether a cancellation there would lead to a clean-up in the program's own code."""
    for code, offset, names in spots:
        if not str(names.get("__name__")).startswith(_OURS):
            read = _read(code)
            if read.guarded[bisect_right(read.offsets, offset) - 1] and not is_a_library(names):
                return True
    return False


def has_a_try(spots: Iterable[Spot]) -> bool:
    """Whether one of those functions is the program's own, and has a `try` or a `with` anywhere in it."""
    for code, _, names in spots:
        known = _known_codes.get(id(code))
        if known is None:
            if len(_known_codes) >= _MOST_SPOTS:
                _known_codes.clear()
            has_one = _is_own(names) and any(each.opname == "PUSH_EXC_INFO" for each in dis.get_instructions(code))
            known = _known_codes[id(code)] = has_one, code
        if known[0]:
            return True
    return False


def fallback_of(spots: Iterable[Spot]) -> str | None:
    """Names the outermost fallback of the program's own that the calls are in: see fallbacks.py."""
    for code, offset, names in spots:
        if _is_own(names):
            read = _read(code)
            if line := read.fallbacks[bisect_right(read.offsets, offset) - 1]:
                return f"the `except` of {code.co_qualname} ({Path(code.co_filename).name}, line {line})"
    return None


def leads_into_clean_up(spots: list[Spot]) -> bool | None:
    """Whether what those calls await is the last thing before a `try` with a clean-up, as when something is rented.

    None if all of them return first, so that it is up to the task that waits for theirs.
    """
    for code, offset, names in reversed(spots):
        if _is_own(names) and (found := _next_is_guarded(code, offset)) is not None:
            return found
    return None


def _next_is_guarded(code: CodeType, offset: int) -> bool | None:
    read = _read(code)
    here = bisect_right(read.offsets, offset) - 1
    for each, guards in zip(read.instructions[here + 1 :], read.clean_ups[here + 1 :], strict=True):
        if guards - read.clean_ups[here] or each.argval == "push_async_callback":
            return True
        if each.opname.startswith("RETURN_"):
            break
        if each.opname in ("SEND", "RAISE_VARARGS", "RERAISE"):
            return False
    return True if code.co_name in ("__aenter__", "__enter__") else None


def _is_own(names: dict[str, Any]) -> bool:
    return not (str(names.get("__name__")).startswith(_OURS) or is_a_library(names))


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> _Code:
    """The code that runs with an exception in hand begins with PUSH_EXC_INFO, and has one handler of its own."""
    bytecode: Any = dis.Bytecode(code)
    instructions: list[dis.Instruction] = list(bytecode)
    handlers = {at: entry.target for entry in bytecode.exception_entries for at in range(entry.start, entry.end, 2)}
    covered: defaultdict[int | None, list[dis.Instruction]] = defaultdict(list)
    for each in instructions:
        covered[handlers.get(each.offset)].append(each)
    kinds: dict[int, Block] = {}  # by the handler of the block's own code
    guards: set[int] = set()
    own_handlers: dict[int, int] = {}  # by the block's first instruction
    for first, second in pairwise(instructions):
        if first.opname == "PUSH_EXC_INFO":
            handler = own_handlers[first.offset] = handlers[first.offset]
            own = covered[handler]
            is_typed = any(each.opname in MATCHES for each in own)
            if second.opname != "WITH_EXCEPT_START":
                kinds[handler] = Block.EXCEPT if is_typed or second.opname == "POP_TOP" else Block.FINALLY
            if not is_typed or any(each.argval in CANCELLATIONS for each in own):
                guards.add(first.offset)

    def around(offset: int) -> list[int]:
        found: list[int] = []
        while offset in handlers and handlers[offset] not in found:
            found.append(offset := handlers[offset])
            offset = own_handlers.get(offset, offset)  # what a block guards is not in that block
        return found

    chains = [around(each.offset) for each in instructions]
    fallbacks: defaultdict[int, set[int]] = defaultdict(set)
    for start, handler in own_handlers.items():
        if kinds.get(handler) is Block.EXCEPT:
            inside = {each.offset for each, chain in zip(instructions, chains, strict=True) if handler in chain}
            fallbacks[handler] = fallback_offsets(instructions, handlers, start, inside)
    blocks = [
        max((kinds.get(at, Block.NONE) for at in chain if each.offset not in fallbacks[at]), default=Block.NONE)
        for each, chain in zip(instructions, chains, strict=True)
    ]
    # A `finally` is compiled again for each other way into it. Those copies have the same places in the source.
    copied = {
        each.positions
        for each, block in zip(instructions, blocks, strict=True)
        if block is Block.FINALLY and each.opname.startswith(("CALL", "SEND"))
    }
    lines = {
        own_handlers[first.offset]: second.positions and second.positions.lineno
        for first, second in pairwise(instructions)
        if first.offset in own_handlers
    }
    way = "SEND" if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) else "CALL"
    at_work = {at for each, chain in zip(instructions, chains, strict=True) if each.opname == way for at in chain}
    clean_ups = {start for start in guards if own_handlers[start] in at_work & kinds.keys()}
    return _Code(
        instructions,
        [each.offset for each in instructions],
        [
            Block.FINALLY if each.positions in copied else block
            for each, block in zip(instructions, blocks, strict=True)
        ],
        [not guards.isdisjoint(chain) for chain in chains],
        [
            next((lines[at] for at in reversed(chain) if each.offset in fallbacks[at]), None)
            for each, chain in zip(instructions, chains, strict=True)
        ],
        [clean_ups.intersection(chain) for chain in chains],
    )
