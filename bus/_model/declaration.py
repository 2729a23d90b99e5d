"""An agent as the bus sees it: checked at start-up, stored, and built anew for each delivery."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

from typing_extensions import NoDefault

from postbus._model import checks
from postbus._model.agent import Agent
from postbus._model.annotations import result_type
from postbus._model.codec import Codec, Undecodable
from postbus._model.error_logs import log_unstored
from postbus._model.errors import DeclarationError, InvalidInput, Reject
from postbus._model.interventions import Chain
from postbus._model.message import Message, codec_of
from postbus._model.policies import Rate
from postbus._model.routing import Handler, Routing
from postbus._model.rows import Claimed, Registration
from postbus._model.threads import call, in_thread

# An agent class, a functools.partial of one, or a function annotated as returning one.
Factory: TypeAlias = Callable[[], Agent[Any] | Awaitable[Agent[Any]]]


class Declaration:
    def __init__(self, factory: Factory, chain: Chain | None = None) -> None:
        self.chain = chain or Chain()
        self.cls = _class_made_by(factory)
        self.options = self.cls.__agent__
        self.name = self.options.name
        self._factory = factory
        self._state_type = _state_type(self.cls)
        self.has_state = self._state_type is not None
        try:
            self._check_options()
            self._state_codec = self._make_state_codec()
        except InvalidInput as error:
            raise DeclarationError(f"Agent {self.cls.__name__}: {error}") from None
        self.routing = Routing(self.cls)
        options = self.options
        self.is_limited = any((options.concurrency, options.rate, options.tenant_concurrency, options.tenant_rate))
        close = getattr(self.cls, "close", None)
        self._closes = callable(close) and not hasattr(close, "__handler__")
        self._containers = _class_containers(self.cls)

    def _check_options(self) -> None:
        options = self.options
        if checks.text("name=", options.name, checks.MAX_NAME_BYTES) == "postbus":
            raise InvalidInput("the name 'postbus' marks the bus's own events; choose another.")
        if options.per not in (None, "key", "task"):
            raise InvalidInput(f"per={options.per!r} is unknown; use 'key' or 'task'.")
        if options.on_dead_letter not in ("continue", "hold"):
            raise InvalidInput(f"on_dead_letter={options.on_dead_letter!r} is unknown; use 'continue' or 'hold'.")
        if not self.has_state and (options.per or options.upgrade or options.on_dead_letter == "hold"):
            raise InvalidInput(
                "per=, upgrade= and on_dead_letter= need state and its mailboxes; declare it as Agent[YourModel]."
            )
        for keyword in ("max_depth", "concurrency", "tenant_concurrency"):
            if (value := getattr(options, keyword)) is not None:
                checks.whole(f"{keyword}=", value)
        for keyword in ("rate", "tenant_rate"):
            if not isinstance(value := getattr(options, keyword), Rate | None):
                raise InvalidInput(f"{keyword}={value!r} is no Rate; write {keyword}=Rate(100, per=60).")

    def _make_state_codec(self) -> Codec:
        if not self.has_state:
            return Codec(None)
        try:
            codec, first = Codec(self._state_type, self.options.upgrade, is_state=True), self._state_type()
        except Exception as error:
            raise InvalidInput(
                f"its first state cannot be made by calling {getattr(self._state_type, '__name__', '')}(). "
                f"Use a pydantic model, and give every field a default. ({error})"
            ) from None
        codec.encode("its first state", first)
        return codec

    def registration(self) -> Registration:
        return Registration(
            self.name,
            (self.options.per or "key") if self.has_state else None,
            list(self.routing.types),
            self.routing.subscriptions(),
            self.options.on_dead_letter == "hold",
            self.options.concurrency,
            *_count_and_period(self.options.rate),
            self.options.tenant_concurrency,
            *_count_and_period(self.options.tenant_rate),
        )

    def decode_message(self, type_name: str, payload: str, untyped: bool, was_handled: bool = False) -> Message:
        """An `untyped` payload may leave out fields and have others, so only a near miss can be told from it.

        One that `was_handled` can no longer be corrected, and reads as it did then.
        """
        codec = codec_of(self.routing.types[type_name])
        decode = codec.decode_whole if not untyped else codec.decode if was_handled else codec.decode_handwritten
        try:
            message: Message = decode(payload)
        except Undecodable as error:
            raise Reject(
                f"The payload is no valid {type_name}: {error}. Replay it with a corrected payload, "
                "or give the message class an upgrade= function."
            ) from error
        return message

    async def receive(self, claim: Claimed, payload: str, *, was_handled: bool = False) -> tuple[Message, str | None]:
        """The message as the interventions leave it, and why it was dropped, if it was."""
        message = self.decode_message(claim.type, payload, claim.untyped, was_handled)
        return await self.chain.incoming(message, claim) if self.chain.sees_incoming else (message, None)

    def decode_state(self, text: str | None) -> tuple[Any, dict[str, Any]]:
        """Also returns the fields that only another version declares. `encode_state` keeps them."""
        try:
            return (self._state_type(), {}) if text is None else self._state_codec.decode_keeping(text)
        except Undecodable as error:
            raise Reject(
                f"The stored state of {self.name} does not fit its model: {error}. "
                "Give the agent an upgrade= function, or run `postbus rebuild`; then replay."
            ) from error

    def encode_state(self, state: Any, others: dict[str, Any]) -> str:
        text = self._state_codec.encode(f"The state of {self.name}", state)
        return json.dumps(json.loads(text) | others) if others else text

    async def invoke(
        self,
        handler: Handler,
        message: Message,
        stored_state: str | None,
        context: Any,
        before_close: Callable[[], Awaitable[None]] | None = None,
    ) -> tuple[Any, str | None]:
        """Runs the handler on a new object. Returns what it returned, and its state afterwards as JSON."""
        state, others = self.decode_state(stored_state) if self.has_state else (None, {})
        agent = await self._build()
        try:
            if self.has_state:
                agent.state = state
                context._stateful_agent = agent
            try:
                if handler.is_async:
                    value = await handler.function(agent, message, context)
                else:
                    value = await in_thread(handler.function, agent, message, context)
            finally:
                if before_close:
                    await before_close()
            return value, self.encode_state(agent.state, others) if self.has_state else None
        finally:
            if self._closes:
                try:
                    await call(agent.close)  # type: ignore[attr-defined]
                except Exception as error:
                    log_unstored(f"{self.name}.close() failed. The handler's outcome stands.", error)

    async def _build(self) -> Agent[Any]:
        made = self._factory()
        agent = made if isinstance(made, Agent) or not inspect.isawaitable(made) else await made
        if not isinstance(agent, self.cls) or "__postbus_used__" in vars(agent):
            raise Reject(f"The factory of {self.name} must return a new {self.cls.__name__} at every call.")
        attributes = vars(agent)
        attributes["__postbus_used__"] = True
        for name in self._containers:
            if name not in attributes:
                attributes[name] = _copied(getattr(self.cls, name))
        return agent


def declare(factories: Iterable[Factory], chain: Chain | None = None) -> dict[str, Declaration]:
    declared: dict[str, Declaration] = {}
    for declaration in (Declaration(factory, chain) for factory in factories):
        if declared.setdefault(declaration.name, declaration) is not declaration:
            raise DeclarationError(
                f"Two agents are named {declaration.name!r}. List each once, or rename one: class X(Agent, name='...')."
            )
    return declared


def _class_made_by(factory: object) -> type[Agent[Any]]:
    if isinstance(factory, Agent):
        name = type(factory).__name__
        raise DeclarationError(
            f"agents= has an instance of {name}. Each delivery gets its own, so pass the class, "
            f"or functools.partial({name}, ...) to give it clients and settings."
        )
    try:
        made = result_type(factory) if callable(factory) else None
    except NameError:
        made = None
    if not (callable(factory) and isinstance(made, type) and issubclass(made, Agent)):
        raise DeclarationError(
            f"agents= has {factory!r}. Pass a subclass of postbus.Agent, a functools.partial of one, "
            "or a function annotated as returning one: def make() -> Writer."
        )
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise DeclarationError(
            f"Agent {made.__name__} cannot be built without arguments ({error}). "
            f"Pass functools.partial({made.__name__}, ...) in agents=."
        ) from None
    return made


def _state_type(cls: type, arguments: tuple[Any, ...] = ()) -> Any:
    """The X of Agent[X], followed through generic base classes. None for an agent with no state."""
    if cls is Agent:
        given = arguments[0] if arguments else None
        if isinstance(given, TypeVar):
            given = getattr(given, "__default__", None)
        return None if given is NoDefault or given is type(None) else given
    bound = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, Agent):
            found = _state_type(origin, tuple(bound.get(a, a) for a in get_args(base)))
            if found is not None:
                return found
    return None


def _count_and_period(rate: Rate | None) -> tuple[int | None, float | None]:
    return (rate.count, checks.seconds("per", rate.per)) if rate else (None, None)


def _class_containers(cls: type) -> list[str]:
    """Lists, dicts and sets on the class. Each object gets copies, or they would leak between keys."""
    shared = {n for base in cls.__mro__ for n, a in inspect.get_annotations(base).items() if "ClassVar" in str(a)}
    names = (name for name in dir(cls) if not name.startswith("__") and name not in shared)
    return [name for name in names if isinstance(getattr(cls, name, None), list | dict | set)]


def _copied(value: Any) -> Any:
    """Copies the containers, but not the clients or locks that they may hold."""
    if not isinstance(value, list | dict | set):
        return value
    copy = value.copy()
    if not isinstance(copy, set):
        for index in range(len(copy)) if isinstance(copy, list) else list(copy):
            copy[index] = _copied(copy[index])
    return copy
