"""Forwards messages to sub-topics by their content."""

import inspect
from collections.abc import Awaitable, Iterable
from typing import Any, ClassVar, Generic, TypeAlias

from pydantic import BaseModel
from typing_extensions import TypeVar

from postbus import Agent, Context, DeclarationError, Message, Reject, handler
from postbus.agents._reflection import message_type

__all__ = ["Router"]

_Routes: TypeAlias = str | Iterable[str] | None


class _InOrder(BaseModel):
    """State that holds nothing. It gives the router mailboxes, and so keeps each key's order."""


_M = TypeVar("_M", bound=Message)
_State = TypeVar("_State", default=_InOrder)


class Router(Agent[_State], Generic[_M, _State]):
    """Publishes each message again on `<its topic>.<name>`, for each name that `route` returns.

        class Triage(Router[Ticket], topic="tickets"):
            def route(self, message: Ticket, ctx: Context) -> str | None:
                return "billing" if "invoice" in message.text else None

    A message with no route is a dead letter. `Router[Ticket, None]` routes in parallel, in no promised order.
    """

    _kind: ClassVar[Any] = None
    _topic: ClassVar[str | None] = None

    def __init_subclass__(cls, *, topic: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._kind = message_type(cls, Router) or cls._kind
        cls._topic = cls._topic if topic is None else topic
        if cls.route is Router.route:
            return  # a base for other routers
        if cls._kind is None:
            raise DeclarationError(
                f"Router {cls.__name__} names no message. Write {cls.__name__}(Router[YourMessage])."
            )
        if not isinstance(cls._topic, str | None) or (cls._topic or "").endswith("*"):
            raise DeclarationError(
                f"Router {cls.__name__} has topic={cls._topic!r}. Name one topic with no *, "
                "or it would get what it forwards."
            )

        # Only a plain def runs in a thread, and so may block.
        def forward(self: Any, message: Any, ctx: Context) -> None:
            _publish(self.route(message, ctx), message, ctx)

        async def forward_async(self: Any, message: Any, ctx: Context) -> None:
            _publish(await self.route(message, ctx), message, ctx)

        method = forward_async if inspect.iscoroutinefunction(cls.route) else forward
        method.__annotations__["message"] = cls._kind
        cls.forward = handler(topic=cls._topic)(method)  # type: ignore[attr-defined]

    def route(self, message: _M, ctx: Context) -> _Routes | Awaitable[_Routes]:
        """The name of a sub-topic, several, or None. It may be async, and use steps."""
        raise NotImplementedError


def _publish(routes: _Routes, message: Message, ctx: Context) -> None:
    names = [routes] if isinstance(routes, str) or not isinstance(routes, Iterable | None) else list(routes or ())
    if not names:
        raise Reject(
            f"{ctx.agent} has no route for this {type(message).__name__}. "
            "Make its route() return a sub-topic for it and replay, or discard it."
        )
    for name in names:
        if not isinstance(name, str) or not name or name.endswith("*"):
            raise Reject(f"{ctx.agent}.route returned {name!r}. Return a sub-topic's name, a list of them, or None.")
    for name in dict.fromkeys(names):
        ctx.publish(message, topic=".".join([ctx.topic, name]))
