"""What users write to declare an agent."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from postbus._model import checks
from postbus._model.checks import Duration
from postbus._model.codec import Upgrade
from postbus._model.errors import DeclarationError, InvalidInput
from postbus._model.policies import Rate, Retry
from postbus._model.state_access import StateAttribute

StateT = TypeVar("StateT", default=None)
F = TypeVar("F", bound=Callable[..., Any])


class _Keywords(TypedDict, total=False):
    per: Literal["key", "task"]
    on_dead_letter: Literal["continue", "hold"]
    max_depth: int | None
    concurrency: int | None
    rate: Rate | None
    tenant_concurrency: int | None
    tenant_rate: Rate | None
    upgrade: Upgrade | None


@dataclass(frozen=True)
class AgentOptions:
    name: str
    per: str | None = None
    on_dead_letter: str = "continue"
    max_depth: int | None = 1000
    concurrency: int | None = None
    rate: Rate | None = None
    tenant_concurrency: int | None = None
    tenant_rate: Rate | None = None
    upgrade: Upgrade | None = None
    # The names around a class declared inside a function, for annotations written as strings.
    scope: dict[str, Any] = field(default_factory=dict, repr=False)


class Agent(Generic[StateT]):
    """A class of handlers. `Agent[Model]` has state, and so one mailbox per key; a plain `Agent` has neither.

    Each delivery gets a new object, so only `self.state` lasts. Class keywords, which subclasses
    inherit but for `name`:

    name            what is stored and addressed; by default the class's name
    per             "task" gives each task an instance, whatever the messages' keys
    on_dead_letter  "hold" stops a mailbox at a dead letter until it is replayed or discarded
    max_depth       the longest causal chain that it may extend; None lifts the bound
    concurrency     how many of its handlers may run at once, across all workers
    rate            how many may start in a period, across all workers
    tenant_concurrency, tenant_rate
                    the same for each tenant
    upgrade         a function from stored state of any earlier shape, as JSON, to the current one
    """

    state: StateT
    agent_name: ClassVar[str]
    __agent__: ClassVar[AgentOptions] = AgentOptions("Agent")

    def __init_subclass__(cls, *, name: str | None = None, **keywords: Unpack[_Keywords]) -> None:
        super().__init_subclass__()
        if unknown := keywords.keys() - _Keywords.__annotations__:
            known = ", ".join(f.name for f in fields(AgentOptions) if f.repr)
            raise DeclarationError(f"Agent {cls.__name__} has the unknown keyword {min(unknown)}=. Use: {known}.")
        frame = sys._getframe(1)
        scope = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        cls.__agent__ = replace(
            cls.__agent__,
            name=cls.__name__ if name is None else name,
            scope=cls.__agent__.scope | scope,
            **keywords,
        )
        cls.agent_name = cls.__agent__.name

    if not TYPE_CHECKING:
        state = StateAttribute()

        def __getattr__(self, name):
            hint = ""
            if name == "state":
                hint = f". It is set for handlers, not in __init__, in a `class {type(self).__name__}(Agent[Model])`"
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")


@dataclass(frozen=True)
class HandlerOptions:
    topics: tuple[str, ...]
    retry: Retry
    timeout: float | None
    match: Callable[[Any], object] | None = None


@overload
def handler(function: F, /) -> F: ...
@overload
def handler(
    *,
    topic: str | Sequence[str] | None = ...,
    match: Callable[[Any], object] | None = ...,
    retry: Retry = ...,
    timeout: Duration | None = ...,
) -> Callable[[F], F]: ...
def handler(
    function: F | None = None,
    /,
    *,
    topic: str | Sequence[str] | None = None,
    match: Callable[[Any], object] | None = None,
    retry: Retry = Retry(),  # noqa: B008 - it is frozen
    timeout: Duration | None = 3600,
) -> F | Callable[[F], F]:
    """Marks a method `(self, message: SomeMessage, ctx: Context)` as the handler of that type.

    `topic` is a name, a prefix ending in `*`, or several; by default the type's wire name. An attempt
    that outlasts `timeout`, waits excluded, is cancelled and counts as failed.

    With `match`, a plain function of the message, several handlers may take one type. The first that matches
    gets it, else the one with no `match`. A message that none takes becomes a dead letter.
    """

    def mark(method: F) -> F:
        if not callable(method) or isinstance(method, staticmethod | type):
            raise DeclarationError(
                "@handler goes on a plain method, and takes keywords only: write @handler(topic='name')."
            )
        subject = f"Handler {method.__qualname__}"
        if hasattr(method, "__handler__"):
            raise DeclarationError(f"{subject} has @handler twice. Use one, with topic=[first, second].")
        if not isinstance(retry, Retry):
            raise DeclarationError(f"{subject} has retry={retry!r}. Write retry=Retry(attempts=...).")
        if match is not None and not _is_predicate(match):
            raise DeclarationError(
                f"{subject} has match={match!r}. Pass a plain function of the message alone, "
                "as in match=lambda message: message.action == 'draft'."
            )
        try:
            topics = () if topic is None else topic if isinstance(topic, list | tuple) and topic else [topic]
            seconds = checks.optional_seconds("timeout", timeout)
            options = HandlerOptions(tuple(map(checks.topic_pattern, topics)), retry, seconds, match)
        except InvalidInput as error:
            raise DeclarationError(f"{subject}: {error}") from None
        if seconds == 0:
            raise DeclarationError(f"{subject} has timeout=0. Pass a longer one, or None for no limit.")
        method.__handler__ = options  # type: ignore[attr-defined]
        return method

    return mark if function is None else mark(function)


def _is_predicate(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("message")
    except TypeError:
        return False
    except ValueError:  # some built-in callables have no signature
        pass
    return not inspect.iscoroutinefunction(function)
