"""Finds the primary among several hosts. asyncpg tries one after another, and is stuck at a silent one."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from postbus._db.pooler import Connection
from postbus._model.errors import DatabaseUnavailable

_HEAD_START = 1.0


async def first_to_connect(
    urls: Sequence[str], connect: Callable[[str], Coroutine[Any, Any, Connection]]
) -> Connection:
    """Tries the next when one fails or has had its head start. If all fail, raises with each one's reason."""
    waiting = list(urls)
    tries: list[asyncio.Task[Connection]] = []
    pending: set[asyncio.Task[Connection]] = set()
    winner = None
    try:
        while waiting or pending:
            if waiting:
                tries.append(asyncio.create_task(connect(waiting.pop(0))))
                pending.add(tries[-1])
            done, pending = await asyncio.wait(
                pending, timeout=_HEAD_START if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            if winner := next((task for task in done if not task.exception()), None):
                return winner.result()
        for task in tries:
            if not isinstance(task.exception(), DatabaseUnavailable):
                task.result()
        raise DatabaseUnavailable("; ".join(f"host {n}: {task.exception()}" for n, task in enumerate(tries, 1)))
    finally:
        for task in tries:
            if task is not winner:
                task.cancel()
                task.add_done_callback(_hang_up)


def _hang_up(task: asyncio.Task[Connection]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().terminate()
