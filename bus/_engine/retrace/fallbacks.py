"""Tells, by the bytecode, the `except` blocks in which the job goes on in another way from those that clean up.

A block cleans up if it can only end by raising, or if it catches a cancellation. Any other is a fallback, although it
may be giving something back. So a halt that cuts one short leaves a dead letter: see clean_ups.py.
"""

import dis
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

MATCHES = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}
CANCELLATIONS = ("CancelledError", "BaseException", "get_cancelled_exc_class")

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RAISE_VARARGS", "RERAISE", "RETURN_", "JUMP_FORWARD", "JUMP_BACKWARD")


def fallback_offsets(
    instructions: list[dis.Instruction], handlers: Mapping[int, int], start: int, inside: set[int]
) -> set[int]:
    """Of the `except` blocks of one `try`. They begin at `start`, and their instructions are `inside`."""
    at = {each.offset: each for each in instructions}
    following = {first.offset: second.offset for first, second in pairwise(instructions)}
    exits = {each.offset for each in instructions if each.opname == "POP_EXCEPT" and each.offset not in inside}
    onward, back = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for offset in at.keys() - exits:
        each, handler = at[offset], handlers.get(offset)
        if offset in following and not each.opname.startswith(_ENDS):
            onward[offset].append(following[offset])
        if each.opcode in _JUMPS:
            onward[offset].append(each.argval)
        if handler is not None and at[handler].opname in ("PUSH_EXC_INFO", "END_ASYNC_FOR"):
            onward[offset].append(handler)
        for target in onward[offset]:
            back[target].append(offset)

    catching: list[int] = []  # where the blocks begin that catch a cancellation
    offset, is_named, is_matched = following[start], False, False
    while not (each := at[offset]).opname.startswith(_ENDS):
        if each.opname == "POP_TOP":  # a bare `except`
            catching.append(offset)
            break
        is_named, is_matched = is_named or each.argval in CANCELLATIONS, is_matched or each.opname in MATCHES
        offset = following[offset]
        if is_matched and each.opcode in _JUMPS:  # to the next clause
            catching += [offset] if is_named else []
            offset, is_named, is_matched = each.argval, False, False
            offset = following[offset] if each.opname.endswith("NONE") and at[offset].opname == "POP_TOP" else offset
    return (_reached(exits, back) - _reached(catching, onward)) & inside


def _reached(starts: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found = set(left := list(starts))
    while left:
        new = set(edges.get(left.pop(), ())) - found
        found |= new
        left += new
    return found
