"""A run's steps and waits: their names, and their stored results."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pydantic import PydanticUserError

from postbus._engine import tracing
from postbus._model import checks
from postbus._model.annotations import result_type
from postbus._model.codec import Undecodable, codec_for, decode_as, encode_plain
from postbus._model.errors import InvalidInput, Reject
from postbus._model.rows import Claimed, StepState, StepWrite
from postbus._model.threads import call

if TYPE_CHECKING:
    import asyncpg
    from sqlalchemy.ext.asyncio import AsyncSession

# The name of the step whose function is running, in this task or thread.
inside_step: ContextVar[str | None] = ContextVar("postbus_step", default=None)


class StoredStep(NamedTuple):
    name: str
    kind: str
    status: str
    result: str | None
    result_type: str | None
    error: str | None
    message_id: str


class StepStore(Protocol):
    async def stored_steps(self) -> dict[str, StoredStep]: ...

    def working(self, name: str, once: bool = False) -> AbstractAsyncContextManager[None]:
        """Surrounds a step that has to run. The handler is not suspended meanwhile."""

    async def store(self, write: StepWrite) -> None: ...

    async def wait(self, write: StepWrite) -> StepState:
        """Returns the wait's outcome, unless the handler is suspended first."""


class BaseRun(Protocol):
    """What a context runs on: a worker's run of a delivery, or a rebuild's rerun of one."""

    @property
    def agents(self) -> dict[str, Any]: ...

    @property
    def in_session(self) -> bool: ...

    async def session(self) -> "AsyncSession": ...

    async def fetch(self, sql: str, args: tuple[Any, ...], *, may_write: bool) -> list["asyncpg.Record"]: ...

    async def replay(self, message_id: str, agent: str, key: str) -> None: ...

    async def keep_history(self) -> None:
        """Tells prune that this agent reads its history."""

    def stream(self, name: str, text: str) -> None: ...

    @property
    def journal(self) -> StepStore: ...


class UnstorableResult(InvalidInput, Reject):
    """A retry would pay for the step again, only to fail in the same way."""


class WaitTimedOut(TimeoutError):
    """The stored time-out of `ask` or `wait_for`."""


class Steps:
    def __init__(self, claim: Claimed, run: BaseRun) -> None:
        self._claim = claim
        self._run = run
        self._counts: Counter[str] = Counter()
        self._stored: dict[str, StoredStep] = {}
        self.used: set[str] = set()

    def take_name(self, name: str) -> str:
        if checks.text("A step's name", name) in self.used:
            raise Reject(f"The step name {name!r} is used twice in one run. Make it unique, as in f'{name}-{{n}}'.")
        self.used.add(name)
        return name

    def auto_name(self, kind: str, arguments: str) -> str:
        stem = f"{kind}:{arguments}" if arguments else kind
        self._counts[stem] += 1
        return self.take_name(f"{stem}#{self._counts[stem]}")

    def idempotency_key(self, name: str) -> str:
        """The `steps` view computes the same. A step begun before a payload was corrected keeps its key."""
        claim, stored = self._claim, self._stored.get(name)
        parts = (stored.message_id if stored else claim.message_id, claim.agent, claim.key, name)
        return hashlib.sha256("\x1f".join(parts).encode()).hexdigest()[:32]

    def write(self, name: str, kind: str, status: str, **fields: Any) -> StepWrite:
        return StepWrite(self._claim.id, self._claim.token, name, kind, status, **fields)

    async def find(self, name: str, kind: str) -> StoredStep | None:
        self._stored = await self._run.journal.stored_steps()
        stored = self._stored.get(name)
        if stored and stored.kind != kind:
            raise Reject(f"{name!r} was stored as a {stored.kind} and is now a {kind}. {self._drop_hint(name)}")
        return stored

    async def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        returns: Any,
        once: bool,
        check: Callable[..., Any] | None,
    ) -> Any:
        claim, journal = self._claim, self._run.journal
        scope = self._run.agents[claim.agent].options.scope
        returns = _declared_result(name, function, returns, once, check, scope)
        self.take_name(name)
        stored = await self.find(name, "step")
        if stored and stored.result is not None:
            return self.decode(name, returns, stored.result)

        async with journal.working(name, once):
            began = monotonic()
            outer = inside_step.set(name)
            try:
                value = None
                if stored:
                    value = await self._check(name, check, args)
                    if value is False and returns is not bool:
                        raise Reject(f"The check of step {name!r} returned False. Return None to have the step run.")
                elif once:
                    await journal.store(self.write(name, "step", "started"))
                if value is None:
                    with tracing.step(name):
                        value = await call(function, *args)
            finally:
                inside_step.reset(outer)
            text = _encode(f"The result of step {name!r}", returns, value)
            await journal.store(StepWrite(claim.id, claim.token, name, "step", "done", text, monotonic() - began))
        return self.decode(name, returns, text)

    async def _check(self, name: str, check: Callable[..., Any] | None, args: tuple[Any, ...]) -> Any:
        if check is None:
            raise Reject(
                f"Step {name!r} is unsafe to repeat, and was started but never finished: outcome unknown. "
                "Find out whether it took effect, then record that with `postbus settle`."
            )
        return await call(check, *args)

    async def wait(self, name: str, kind: str, check_new: Callable[[], None], **fields: Any) -> StoredStep | StepState:
        stored = await self.find(name, kind)
        if stored is None:  # in a later run, the branches of a gather reach their waits in another order
            check_new()
        if stored and stored.status not in ("waiting", "abandoned"):
            return stored
        return await self._run.journal.wait(self.write(name, kind, "waiting", **fields))

    def decode(self, name: str, returns: Any, text: str) -> Any:
        try:
            return decode_as(returns, text)
        except (Undecodable, json.JSONDecodeError) as error:
            raise Reject(
                f"The stored result of {name!r} does not fit its type: {error}. {self._drop_hint(name)}"
            ) from None

    @staticmethod
    def _drop_hint(name: str) -> str:
        return f"To run it afresh, replay with --from-step {name!r}."


def _declared_result(
    name: str, function: Callable[..., Any], returns: Any, once: bool, check: object, scope: dict[str, Any]
) -> Any:
    if not callable(function):
        if hasattr(function, "close"):
            function.close()  # a coroutine, which would warn that nobody awaited it
        raise Reject(f"Step {name!r} needs a function and its arguments: ctx.step(name, fetch, url), not fetch(url).")
    if check is not None and not once:
        raise Reject(f"Step {name!r} has check= but may be repeated freely. Add once=True.")
    try:
        returns = result_type(function, scope) if returns is None else returns
        if returns is not None:
            codec_for(returns)
    except (NameError, PydanticUserError) as error:
        raise Reject(
            f"The result type of step {name!r} cannot be stored ({str(error).splitlines()[0]}). "
            "Pass returns= with a type that pydantic can read from JSON."
        ) from None
    return returns


def _encode(subject: str, returns: Any, value: Any) -> str:
    try:
        if returns is None:
            return encode_plain(subject, value, remedy="Annotate the function's return type, or pass returns=.")
        codec = codec_for(returns)
        return codec.encode(subject, codec.coerce(subject, value))
    except InvalidInput as error:
        raise UnstorableResult(str(error)) from None
