"""`ctx.blocking`: a context's awaitable methods, for code that runs in a thread."""

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from postbus._engine.joins import Joined
from postbus._engine.retrace import sites
from postbus._engine.retrace.branches import current_branch
from postbus._model.addressing import M, Recipient
from postbus._model.checks import Duration
from postbus._model.errors import Reject
from postbus._model.message import DeliveryFailed, Message
from postbus._model.questions import Approval
from postbus._model.threads import THREAD_NAME

if TYPE_CHECKING:
    from sqlalchemy import Executable, Result
    from sqlalchemy.ext.asyncio import AsyncSession

T = TypeVar("T")

# Where the thread made the call that this task carries out.
blocking_site: ContextVar[str | None] = ContextVar("postbus_blocking_site", default=None)


class BlockingContext:
    """`ctx.blocking`, for a handler that is a plain `def` and so runs in a thread.

    Each method takes the arguments of its namesake on Context.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def step(self, name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._call(self._context.step(name, function, *args, **options))

    def flush(self, *, name: str | None = None) -> None:
        self._call(self._context.flush(name=name))

    def ask(self, message: Message, *, to: Recipient, **options: Any) -> Any:
        return self._call(self._context.ask(message, to=to, **options))

    def sleep(self, duration: Duration, *, name: str | None = None) -> None:
        self._call(self._context.sleep(duration, name=name))

    def wait_for(self, name: str, **options: Any) -> Any:
        return self._call(self._context.wait_for(name, **options))

    def approve(self, question: str, *, details: Any = None, timeout: Duration | None = None) -> Approval:
        approval: Approval = self._call(self._context.approve(question, details=details, timeout=timeout))
        return approval

    def result(self, task_id: str, **options: Any) -> Any:
        return self._call(self._context.result(task_id, **options))

    def join(self, task_ids: Iterable[str], **options: Any) -> Joined[Any]:
        joined: Joined[Any] = self._call(self._context.join(task_ids, **options))
        return joined

    def cancel(self, task_id: str) -> bool:
        return bool(self._call(self._context.cancel(task_id)))

    def fetch(self, sql: str, *args: Any) -> list[Any]:
        return list(self._call(self._context.fetch(sql, *args)))

    def history(self, kind: type[M]) -> list[M]:
        return list(self._call(self._context.history(kind)))

    def replay(self, failure: DeliveryFailed, *, out_of_order: bool = False) -> bool:
        return bool(self._call(self._context.replay(failure, out_of_order=out_of_order)))

    def execute(self, statement: "str | Executable", parameters: Mapping[str, Any] | None = None) -> "Result[Any]":
        """Runs SQL, with :name parameters, or a SQLAlchemy statement in the session that commits with the handler."""
        from sqlalchemy import text

        async def execute() -> "Result[Any]":
            session: AsyncSession = await self._context.session()
            return await session.execute(text(statement) if isinstance(statement, str) else statement, parameters)

        return self._call(execute())

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._context._loop
        if asyncio._get_running_loop() is loop:
            work.close()
            raise Reject("ctx.blocking would stop the event loop in an async handler. Await the method on ctx itself.")
        return _carry_out(loop, work)


def on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], T]) -> T:
    """Calls it in the loop's thread, from any."""
    if asyncio._get_running_loop() is loop:
        return function()

    async def work() -> T:
        return function()

    return _carry_out(loop, work())


def _carry_out(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """The task that does the work stands for the thread, and is no branch of its own."""
    branch, site = current_branch.get(), sites.call_site()
    if branch and threading.current_thread().name != THREAD_NAME:  # several of the user's may share one context
        branch = branch.scope.unplaced

    async def as_the_thread(thread: int, handled: BaseException | None) -> T:
        """retrace/whereabouts.py reads the arguments from its frame."""
        current_branch.set(branch)
        blocking_site.set(site)
        return await work

    context = copy_context()
    context.run(current_branch.set, None)
    call = as_the_thread(threading.get_ident(), sys.exception())
    try:
        return context.run(asyncio.run_coroutine_threadsafe, call, loop).result()
    except concurrent.futures.CancelledError:
        raise asyncio.CancelledError from None  # `except Exception` must not catch a suspension
