"""Where a task of a handler stands, with the thread that it waits for or stands for."""

import asyncio
import gc
import sys
from types import FrameType
from typing import Any

from postbus._engine.retrace import blocks
from postbus._engine.retrace.blocks import Block
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.stacks import awaited_by
from postbus._model.libraries import module_of
from postbus._model.threads import in_thread

_TO_THREAD = asyncio.to_thread.__code__


class Whereabouts:
    """Of one task, at one moment. `frames` begins with the outermost."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self.frames: list[FrameType]
        if task is asyncio.current_task():
            self.frames, held = list(blocks.callers(sys._getframe()))[::-1], [sys.exception()]
        else:
            links = list(awaited_by(task))
            self.frames = [frame for _, frame in links]
            held = [
                each
                for link, frame in links
                if blocks.block_of([blocks.spot(frame)])
                for each in gc.get_referents(link)
            ]
        self.awaits_thread = bool(self.frames) and self.frames[-1].f_code is in_thread.__code__
        self.cannot_be_stopped = self.awaits_thread or any(each.f_code is _TO_THREAD for each in self.frames[-1:])
        if self.awaits_thread:
            self.frames += _stack(frame_of(self.frames[-1].f_locals["thread"].ident))
        if self.frames and self.frames[0].f_code.co_name == "as_the_thread":  # see blocking.py
            names = self.frames[0].f_locals
            self.frames = _stack(frame_of(names["thread"])) + self.frames
            held.append(names["handled"])
        self.handles_cancellation: bool = any(isinstance(each, asyncio.CancelledError) for each in held)
        if self.frames and (caller := _caller_of(self.frames[0])):
            outer = Whereabouts(caller)
            self.frames = outer.frames + self.frames
            self.handles_cancellation |= outer.handles_cancellation

    @property
    def is_guarded(self) -> bool:
        return blocks.is_guarded(self.spots)

    @property
    def own_block(self) -> Block:
        """As far as the program's own code goes."""
        block = blocks.block_of(self.spots)
        return Block.FINALLY if block and self.handles_cancellation else block

    @property
    def spots(self) -> list[blocks.Spot]:
        return list(map(blocks.spot, self.frames))

    def spots_around(self, visit: object) -> list[blocks.Spot]:
        """The calls that led to that step or wait. What the step's function does is no part of them."""
        for index, frame in enumerate(self.frames):
            if module_of(frame).startswith("postbus._engine.") and frame.f_locals.get("visit") is visit:
                return self.spots[:index]
        return []


def is_in_a_block(branch: Branch) -> bool:
    """Whether the running code is in a block, or the thread that it stands for, or the code that started its task."""
    if not blocks.may_be_in_one(sys._getframe(2)):
        return bool(branch.parent and block_at_birth(branch))
    return bool(blocks.block_of(_spots_here()) or block_at_birth(branch))


def is_in_a_fallback(branch: Branch) -> bool:
    return blocks.fallback_of([*spots_at_birth(branch), *_spots_here()]) is not None


def is_near_a_try(branch: Branch) -> bool:
    """Whether a function with a `try` or a `with` led to the running code, or started its task."""
    return blocks.has_a_try(_spots_here()) or bool(branch.parent and blocks.has_a_try(spots_at_birth(branch)))


def _spots_here() -> list[blocks.Spot]:
    spots = blocks.spots(sys._getframe(3))
    if spots[0][0].co_name in blocks.STAND_INS:
        *_, top = blocks.callers(sys._getframe())
        if caller := _caller_of(top):
            return Whereabouts(caller).spots + spots
        return [*map(blocks.spot, _stack(frame_of(top.f_locals.get("thread", 0)))), *spots]
    return spots


def _caller_of(top: FrameType) -> asyncio.Task[Any] | None:
    """The task that one stands for: see hosting/sections.py."""
    return top.f_locals["caller"] if top.f_code.co_name == "as_the_caller" else None


def spots_at_birth(branch: Branch | None) -> list[blocks.Spot]:
    """The calls that started its task, after those for each task that it descends from."""
    spots: list[blocks.Spot] = []
    while branch:
        spots[:0] = branch.born_at
        branch = branch.parent
    return spots


def block_at_birth(branch: Branch | None) -> Block:
    """The block that started its task, or one that it descends from."""
    found = Block.NONE
    while branch:
        found = max(found, Block.FINALLY if branch.born_cancelled else blocks.block_of(branch.born_at))
        branch = branch.parent
    return found


def frame_of(thread: int) -> FrameType | None:
    """Python 3.11 may collect garbage in this call, under a lock that finalizers need: the process would hang."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
