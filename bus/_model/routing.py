"""An agent's handlers: which types and topics each takes, and which one a message goes to."""

import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from postbus._model.agent import Agent, HandlerOptions
from postbus._model.annotations import annotation_of, result_type
from postbus._model.errors import DeclarationError, Reject
from postbus._model.message import Message, family

log = logging.getLogger("postbus")


@dataclass(frozen=True)
class Handler:
    name: str
    function: Callable[..., Any]
    is_async: bool
    options: HandlerOptions
    scope: dict[str, Any]

    def reply_type(self) -> Any:
        try:
            return result_type(self.function, self.scope)
        except NameError:  # imported for type checkers only
            return None


@dataclass(frozen=True)
class _Route:
    handler: Handler
    topic: str
    distance: int  # from the message's class up to the annotated one

    @property
    def rank(self) -> tuple[int, bool, int, bool]:
        return self.distance, self.topic.endswith("*"), -len(self.topic), self.handler.options.match is None

    def takes(self, topic: str) -> bool:
        return topic.startswith(self.topic[:-1]) if self.topic.endswith("*") else topic == self.topic


class Routing:
    def __init__(self, agent: type[Agent[Any]]) -> None:
        self.types: dict[str, type[Message]] = {}
        self._routes: dict[str, list[_Route]] = {}
        self._agent = agent.__agent__.name
        declared = [(handler, kind) for handler in _handlers(agent) for kind in _message_types(handler)]
        if not declared:
            raise DeclarationError(f"Agent {self._agent} has no handlers. Put @handler on a method.")
        self._name_types([kind for _, kind in declared])
        for handler, base in declared:
            for name, kind in self.types.items():
                if issubclass(kind, base):
                    for topic in handler.options.topics or [name]:
                        self._add(name, _Route(handler, topic, kind.__mro__.index(base)))
        for routes in self._routes.values():
            routes.sort(key=lambda route: route.rank)
        self.has_predicates = any(handler.options.match for handler, _ in declared)

    def subscriptions(self) -> list[tuple[str, str]]:
        return sorted({(route.topic, name) for name, routes in self._routes.items() for route in routes})

    def handler_for(self, type_name: str, topic: str) -> Handler:
        """The nearest type wins, then the narrowest topic. Mail that was sent, or subscribed to at run
        time, may have a topic that no handler names; then the type alone decides."""
        routes = self._routes[type_name]
        if len(routes) == 1:
            return routes[0].handler
        return next((route for route in routes if route.takes(topic)), routes[0]).handler

    def matching_handler(self, message: Message, topic: str) -> Handler:
        """Like `handler_for`, but passes over the handlers whose `match` refuses the message."""
        type_name = message.__wire_name__
        if type_name not in self._routes:
            raise Reject(f"An intervention turned this into a {type_name}, for which {self._agent} has no handler.")
        routes = self._routes[type_name]
        candidates = [route.handler for route in [route for route in routes if route.takes(topic)] or routes]
        for handler in candidates:
            if handler.options.match is None or handler.options.match(message):
                return handler
        raise Reject(
            f"No handler of {self._agent} matches this {type_name}; the match= of "
            f"{', '.join(dict.fromkeys(handler.name for handler in candidates))} refused it. "
            "Add a handler that takes it and replay, or replay with a corrected payload."
        )

    def _name_types(self, annotated: list[type[Message]]) -> None:
        for base in sorted(annotated, key=lambda kind: kind is Message):
            for kind in family(base):
                other = self.types.setdefault(kind.__wire_name__, kind)
                if other is kind:
                    continue
                # Where a notebook defined a class again, the annotated one counts, else the later.
                redefined = (kind.__module__, kind.__qualname__) == (other.__module__, other.__qualname__)
                clash = (
                    f"Agent {self._agent} handles two message classes with the wire name {kind.__wire_name__!r}: "
                    f"{_path(other)} and {_path(kind)}. Give one a name of its own: class X(Message, name='...')."
                )
                if base is Message:  # Message stands for every message class in the process, related or not
                    log.log(logging.DEBUG if redefined else logging.WARNING, clash)
                elif not redefined or (kind in annotated and other in annotated):
                    raise DeclarationError(clash)
                if other not in annotated and (base is not Message or not issubclass(other, _others(annotated))):
                    self.types[kind.__wire_name__] = kind

    def _add(self, name: str, route: _Route) -> None:
        for other in self._routes.setdefault(name, []):
            is_alike = (other.topic, other.distance) == (route.topic, route.distance) and other.handler != route.handler
            if is_alike and other.handler.options.match is route.handler.options.match is None:
                raise DeclarationError(
                    f"{other.handler.name} and {route.handler.name} both take {name} on the topic "
                    f"{route.topic!r}. Merge them, or give one another topic or a match=."
                )
        self._routes[name].append(route)


def _others(annotated: list[type[Message]]) -> tuple[type[Message], ...]:
    return tuple(kind for kind in annotated if kind is not Message)


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _handlers(agent: type[Agent[Any]]) -> Iterator[Handler]:
    members = {name: value for base in reversed(agent.__mro__) for name, value in vars(base).items()}
    for name, function in members.items():
        subject = f"{agent.__agent__.name}.{name}"
        options = getattr(getattr(function, "__func__", function), "__handler__", None)
        if not isinstance(options, HandlerOptions):
            if any(hasattr(vars(base).get(name), "__handler__") for base in agent.__mro__) and callable(function):
                raise DeclarationError(
                    f"{subject} overrides a handler. Put @handler on it too, or set it to None to drop the handler."
                )
            continue
        if isinstance(function, staticmethod | classmethod):
            raise DeclarationError(f"Handler {subject} is a static or class method. Make it a plain method.")
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise DeclarationError(f"Handler {subject} uses yield. Use ctx.publish to send messages on.")
        try:
            inspect.signature(function).bind("self", "message", "ctx")
        except TypeError:
            raise DeclarationError(f"Handler {subject} must take (self, message: SomeMessage, ctx: Context).") from None
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
        yield Handler(subject, function, is_async, options, agent.__agent__.scope | dict(vars(agent)))


def _message_types(handler: Handler) -> list[type[Message]]:
    parameter = [*inspect.signature(handler.function).parameters, "message"][1]
    try:
        annotation = annotation_of(handler.function, parameter, handler.scope)
    except NameError as error:
        raise DeclarationError(
            f"Handler {handler.name}: {error}. Import the message class at run time, not only for type checkers."
        ) from None
    kinds = list(_members(annotation))
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Message)):
            has = "no annotation" if annotation is None else f"the annotation {getattr(kind, '__name__', kind)}"
            raise DeclarationError(
                f"Handler {handler.name} has {has} on `{parameter}`. Messages are routed by it: "
                "annotate it with a subclass of postbus.Message, or a union of them."
            )
    return kinds


def _members(annotation: Any) -> Iterator[Any]:
    if hasattr(annotation, "__value__"):  # a `type` statement
        yield from _members(annotation.__value__)
    elif get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation
