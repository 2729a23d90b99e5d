"""Finds the timers of asyncio and anyio around a wait. They live in memory, so a suspension would end them."""

import asyncio
import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from types import FrameType, GeneratorType, MethodType
from typing import Any, NamedTuple

from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.stacks import awaited_by
from postbus._model.libraries import module_of


class Timer(NamedTuple):
    when: float  # by the loop's clock
    fire: Callable[[], None] | None = None
    is_sole_cause: bool = False  # it has run out, and nothing else has cancelled its task
    manager: object = None  # of its block
    has_run_out: bool = False


def tasks_around(branch: Branch, task: asyncio.Task[Any] | None) -> list[asyncio.Task[Any]]:
    """The task, then those that it descends from."""
    tasks = [task, *(link.task for link in branch.lineage())]
    return [each for each in dict.fromkeys(tasks) if each]


def timers_of(tasks: Iterable[asyncio.Task[Any]]) -> list[Timer]:
    """None of the tasks may be running."""
    return [timer for task in tasks for timer in _timers(task)]


def _timers(task: asyncio.Task[Any]) -> Iterator[Timer]:
    for coroutine, frame in awaited_by(task):
        if module_of(frame) in ("postbus._engine.waits", "postbus._engine.visit"):
            return  # the wait's own
        yield from _held_by(coroutine, task)
        if module_of(frame) == "asyncio.tasks":
            yield from _of_wait(coroutine, frame)


def _held_by(coroutine: Any, task: asyncio.Task[Any]) -> Iterator[Timer]:
    """`with` keeps the bound __exit__ on the coroutine's stack, and `for` its iterator."""
    for held in gc.get_referents(coroutine):
        if type(held) is MethodType and held.__name__ in ("__exit__", "__aexit__"):
            yield from _entered(held.__self__, task)
        elif type(held) is GeneratorType and held.gi_frame and module_of(held.gi_frame) == "asyncio.tasks":
            yield from _due(held.gi_frame.f_locals.get("timeout_handle"))  # as_completed, up to Python 3.12
        elif type(held).__name__ == "_AsCompletedIterator":
            yield from _due(held._timeout_handle)


def _entered(manager: Any, task: asyncio.Task[Any]) -> Iterator[Timer]:
    kind = type(manager)
    if kind is asyncio.Timeout:
        if (when := manager.when()) is not None:
            is_sole_cause = manager.expired() and task.cancelling() == getattr(manager, "_cancelling", 0) + 1
            fire = None if manager.expired() else partial(manager.reschedule, 0)
            yield Timer(when, fire, is_sole_cause, manager, manager.expired())
    elif kind.__name__ == "CancelScope" and kind.__module__.startswith("anyio"):
        if math.isfinite(manager.deadline):
            has_run_out = manager.cancel_called and manager.deadline <= task.get_loop().time()
            yield Timer(manager.deadline, partial(setattr, manager, "deadline", 0), False, manager, has_run_out)
    elif isinstance(manager, ExitStack | AsyncExitStack):
        for _, callback in vars(manager).get("_exit_callbacks", ()):
            yield from _entered(getattr(callback, "__self__", None), task)
    elif kind.__module__ == "contextlib" and hasattr(manager, "gen"):
        yield from _held_by(manager.gen, task)


def _of_wait(coroutine: Any, frame: FrameType) -> Iterator[Timer]:
    """Of asyncio.wait, and of wait_for on Python 3.11."""
    names = frame.f_locals
    if frame.f_code.co_name == "wait_for" and "waiter" not in names and _is_past(frame):
        yield Timer(0, manager=coroutine, has_run_out=True)
    waiter = names.get("waiter")
    fire = partial(waiter.set_result, None) if waiter and not waiter.done() else None
    is_sole_cause = frame.f_code.co_name == "wait_for" and not (fire or _was_cancelled(coroutine, waiter))
    yield from _due(names.get("timeout_handle"), fire, is_sole_cause)
    if names.get("return_when") == asyncio.FIRST_COMPLETED:
        for rival in names.get("fs", ()):
            nap = getattr(rival.get_coro(), "cr_frame", None) if isinstance(rival, asyncio.Task) else None
            if nap and nap.f_code is asyncio.sleep.__code__:
                yield from _due(nap.f_locals.get("h"))


def _is_past(wait_for: FrameType) -> bool:
    timeout = wait_for.f_locals.get("timeout")
    return timeout is not None and timeout <= 0


def _was_cancelled(coroutine: Any, waiter: asyncio.Future[None] | None) -> bool:
    """Of one call of wait_for. Its task's count would also have a cancellation from before it, as in a `finally`."""
    is_unwinding = any(isinstance(held, asyncio.CancelledError) for held in gc.get_referents(coroutine))
    return is_unwinding or bool(waiter and waiter.cancelled())


def _due(handle: Any, fire: Callable[[], None] | None = None, is_sole_cause: bool = False) -> Iterator[Timer]:
    if hasattr(handle, "when") and not handle.cancelled():
        yield Timer(handle.when(), fire, is_sole_cause)
