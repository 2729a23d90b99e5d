"""Steps, waits and SQL for a handler that is a plain `def`, and so runs in a thread."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from postbus._model.addressing import M, Recipient
from postbus._model.checks import Duration
from postbus._model.errors import Reject
from postbus._model.message import DeliveryFailed, Message

if TYPE_CHECKING:
    from sqlalchemy import Executable, Result

    from postbus._engine.context import Context

T = TypeVar("T")


class BlockingContext:
    """`ctx.blocking`. Each method takes the arguments of its namesake on Context."""

    def __init__(self, context: "Context") -> None:
        self._context = context

    def step(self, name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._run(self._context.step(name, function, *args, **options))

    def flush(self, *, name: str | None = None) -> None:
        self._run(self._context._flush(self._context._flush_name(name)))

    def ask(self, message: Message, *, to: Recipient, **options: Any) -> Any:
        return self._run(self._context.ask(message, to=to, **options))

    def sleep(self, duration: Duration, *, name: str | None = None) -> None:
        self._run(self._context.sleep(duration, name=name))

    def wait_for(self, name: str, *, timeout: Duration | None = None, returns: Any = None) -> Any:
        return self._run(self._context.wait_for(name, timeout=timeout, returns=returns))

    def fetch(self, sql: str, *args: Any) -> list[Any]:
        return self._run(self._context.fetch(sql, *args))

    def history(self, kind: type[M]) -> list[M]:
        return self._run(self._context.history(kind))

    def replay(self, failure: DeliveryFailed) -> None:
        self._run(self._context.replay(failure))

    def execute(self, statement: "str | Executable", parameters: Mapping[str, Any] | None = None) -> "Result[Any]":
        """Runs SQL, with :name parameters, or a SQLAlchemy statement in the session that commits with the handler."""
        from sqlalchemy import text

        async def execute() -> "Result[Any]":
            session = await self._context.session()
            return await session.execute(text(statement) if isinstance(statement, str) else statement, parameters)

        return self._run(execute())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._context._loop
        if asyncio._get_running_loop() is loop:
            work.close()
            raise Reject("ctx.blocking would stop the event loop in an async handler. Await the method on ctx itself.")
        try:
            return asyncio.run_coroutine_threadsafe(work, loop).result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # `except Exception` must not catch a suspension
