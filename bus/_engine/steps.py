"""Steps: calling the function, with its attempts and its time limit, and storing what came of it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

from pydantic import PydanticUserError
from pydantic_core import to_json

from postbus._engine import tracing
from postbus._engine.journal import Journal
from postbus._engine.left_threads import CLEAN_UP, FALLBACK, threads_left_by
from postbus._engine.names import Names
from postbus._engine.renaming import Renaming
from postbus._engine.retrace import shelters, sites
from postbus._engine.retrace.branches import Branch, Scope, current_branch
from postbus._engine.retrace.entries import RETRY, Entry
from postbus._engine.retrace.whereabouts import is_in_a_block, is_in_a_fallback
from postbus._engine.visit import Visit
from postbus._engine.waits import Waits, WaitTimedOut
from postbus._model import checks, stored_errors
from postbus._model.annotations import closure_of, result_type, unwrapped
from postbus._model.codec import Undecodable, codec_for, decode_as, encode_plain
from postbus._model.errors import AskFailed, AwaitedTaskFailed, Conflict, InvalidInput, Reject
from postbus._model.plain_data import copied, fingerprint, is_a_value, is_constant
from postbus._model.policies import Retry, rest_after
from postbus._model.retry_after import asked_wait
from postbus._model.rows import MessageRow, Question, StepWrite
from postbus._model.schemas import schema_of
from postbus._model.state_access import StateCopy, state_copy
from postbus._model.threads import call

# A wait's failure or time-out is a stored outcome, so another attempt would only meet it again.
FINAL = (Reject, AskFailed, AwaitedTaskFailed, Conflict, WaitTimedOut)
_PUBLIC_NAMES: dict[type, str] = {WaitTimedOut: "TimeoutError", AwaitedTaskFailed: "TaskFailed"}
_SCALARS = (str, int, bool, type(None))
_NO_ARGUMENTS = fingerprint(())
_LONGEST_ASKED_IN_MEMORY = 10.0  # seconds. A longer Retry-After is left to the retry of the step or handler around.


class UnstorableResult(InvalidInput, Reject):
    """A retry would pay for the step again, only to fail in the same way."""


@dataclass(slots=True)
class Step:
    """The arguments of ctx.step."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    returns: Any = None
    once: bool = False
    check: Callable[..., Any] | None = None
    retry: Retry | None = None
    timeout: float | None = None
    was: tuple[str, ...] = ()
    site: str | None = None  # of a call that an adapter makes a step of
    undo: MessageRow | None = None


class Steps:
    def __init__(
        self,
        journal: Journal,
        names: Names,
        waits: Waits,
        *,
        agent: object,
        scope: dict[str, Any],
        may_wait: Callable[[], bool],
        restart_stream: Callable[[str], None],
    ) -> None:
        """`agent` is the handler's object if it has state, and `scope` the names around its class."""
        self._journal = journal
        self._names = names
        self._waits = waits
        self._agent = agent
        self._scope = scope
        self._may_wait = may_wait
        self._restart_stream = restart_stream
        self.renaming = Renaming(journal, names)
        self.has_given_a_key = False

    async def run(self, branch: Branch, step: Step) -> Any:
        journal = self._journal
        returns = _declared_result(step, self._scope)
        name = self._names.take(step.name, branch.scope.name)
        digest = _digest(step) if step.args or type(step.function) is partial else _NO_ARGUMENTS
        new = Entry(name, "step", _function_name(step.function), digest, step.site, step.once)
        new.within = branch.scope.name
        if getattr(step.function, "__name__", None) == "<lambda>" and (values := _values_in(step.function)):
            new.digest = fingerprint((digest, values), whole=True)
        visit = Visit(journal, branch).open()
        if digest is not _NO_ARGUMENTS and not visit.is_alone:
            # Beside other branches the function gets copies, so that their changes are not taken for its own.
            step = replace(step, args=copied(step.args), function=_with_copied_arguments(step.function))
        try:
            if visit.may_begin_at_once(new) and not (journal.halt or step.was or journal.record.kept_names):
                visit.begin(new)
            elif await self._retrace_or_begin(visit, new, step):
                return await self._stored_outcome(visit, returns)
            if is_in_a_block(branch):
                visit.entry.site = sites.in_a_block(visit.entry.site)
            if journal.run.may_have_left_threads:
                await self._await_threads(visit)
            if step.undo:
                await self._store_undo(visit, step.undo)
            visit.is_live, entry, began = True, visit.entry, monotonic()
            try:
                if step.retry:
                    value = await self._attempts(visit, step, step.retry, returns, digest)
                else:
                    value = await self._attempt(
                        visit, Scope(branch.scope.owner, entry, branch.scope), step, returns, digest
                    )
                text, value = _as_stored(name, returns, value)
            except Exception as error:
                if self.has_given_a_key:
                    entry.site = sites.with_a_key(entry.site)
                await self._hand_over_error(visit, error, monotonic() - began)
                raise
            entry.status, entry.raised, entry.seen = "done", None, visit.number()
            if self.has_given_a_key:
                entry.site = sites.with_a_key(entry.site)
            if entry.within is not None:  # the step around it may be tried again
                entry.result = text
            write = entry.write(journal.claim, "done", result=text, elapsed=monotonic() - began, seen=entry.seen)
            visit.last_write = write = journal.charged(write)
            visit.is_storing = True
            await journal.send(write)
            visit.is_storing = False
            if visit.gate or journal.cuts_short:
                await visit.hand_over()
            return value
        except BaseException as error:
            self.has_given_a_key |= _asks_for_a_key(step.function)  # it may have, in a run that crashed
            if journal.halt and isinstance(error, Exception):
                journal.halt.note_error(visit, error)
            elif journal.halt and not step.undo:  # a step with an undo gives nothing back
                journal.halt.note_cancelled(visit, str(new))
            await visit.fail(error)
            raise
        finally:
            visit.close()

    async def _retrace_or_begin(self, visit: Visit, new: Entry, step: Step) -> bool:
        """Returns whether the step has a stored outcome."""
        journal = self._journal
        formers = self.renaming.formers(new.name, step.was)
        stored = journal.record.named(new, formers)
        if formers:
            uses_a_key = step.undo is not None or _asks_for_a_key(step.function)
            await self.renaming.keep_name(visit, new, stored, formers, uses_a_key=uses_a_key)
        if stored:
            if step.undo and stored.version != journal.version:  # the code that ran it may have had no undo=
                journal.note(await self._undo_write(stored, step.undo, "late"))
            if await visit.retrace(stored):
                return True
        if journal.halt:
            await journal.halt.admit(visit, stored or new)
        await (visit.admit(stored) if stored else visit.prepare(new))
        if journal.halt:  # it may have come meanwhile
            await journal.halt.admit(visit, stored or new)
        if not stored:
            visit.begin(new)
        return False

    async def _await_threads(self, visit: Visit) -> None:
        """What gives something back must not overtake a step that was left running."""
        is_a_clean_up = sites.is_in_a_block(visit.entry.site)
        if is_a_clean_up or is_in_a_fallback(visit.branch):
            visit.is_live, visit.awaits_threads = True, is_a_clean_up
            try:
                await self._journal.run.await_threads(CLEAN_UP if is_a_clean_up else FALLBACK, visit.entry)
            except Reject as refusal:
                await visit.stop(refusal)
            finally:
                visit.awaits_threads = False
            await self._heed_halt(visit)
            visit.is_live = False

    async def _store_undo(self, visit: Visit, undo: MessageRow) -> None:
        journal = self._journal
        if not journal.halt:
            refusal = await journal.send(await self._undo_write(visit.entry, undo, "done"))
            if journal.halt and not refusal:
                return await journal.halt.admit(visit, visit.entry)
        if journal.halt:
            await journal.halt.admit_undo(visit)
        return None

    async def _undo_write(self, entry: Entry, undo: MessageRow, status: str) -> StepWrite:
        claim, messages = self._journal.claim, await self._journal.run.intercepted([undo])
        return StepWrite(claim.id, claim.token, entry.name, "undo", status, messages=messages)

    async def _stored_outcome(self, visit: Visit, returns: Any) -> Any:
        stored = visit.entry
        if stored.result is None:
            error = stored_errors.rebuilt(json.loads(stored.raised or ""))
            self._journal.met(error, stored)
            raise error
        try:
            return decode(stored.name, returns, stored.result, once=stored.once)
        except Reject as misfit:
            await visit.stop(misfit)

    async def _hand_over_error(self, visit: Visit, error: Exception, elapsed: float) -> None:
        """The error is stored only if the handler goes on to something durable."""
        entry, seen = visit.entry, visit.number()
        await visit.hand_over(is_stored=False)
        write = entry.write(
            self._journal.claim,
            "started" if entry.status == "started" else "failed",  # an unsafe step may have had its effect
            elapsed=elapsed,
            seen=seen,
            raised=json.dumps(stored_errors.described(error)),
            error=checks.storable(summary(error), 8000),
        )
        visit.branch.meet(entry)
        shelters.keep(visit.scope, ((entry, write, error),))

    async def _attempts(self, visit: Visit, step: Step, retry: Retry, returns: Any, digest: str | None) -> Any:
        journal, entry = self._journal, visit.entry
        attempt = 0
        while True:
            attempt += 1
            # A rest is a sleep inside the step, so the count of attempts outlives the worker.
            rest = f"{entry.name}:retry:{journal.claim.attempts + 1}.{attempt}"
            failure, asked = None, 0.0
            if rest not in journal.record.by_name:
                scope = Scope(visit.scope.owner, entry, visit.scope)
                try:
                    return await self._attempt(visit, scope, step, returns, digest)
                except Exception as error:
                    is_final = isinstance(error, FINAL) or journal.step_that_stored(error, scope)
                    if journal.halt and not journal.halt.is_a_clean_up(visit):
                        raise
                    asked = asked_wait(error)
                    is_too_long = asked > _LONGEST_ASKED_IN_MEMORY and self._rests_in_memory(visit)
                    if attempt >= retry.attempts or is_final or is_too_long:
                        raise
                    failure = checks.storable(summary(error), 8000)
                await journal.supersede(scope)
                self._names.release_within(entry.name)
                self._restart_stream(entry.name)
            await self._rest(visit, rest, rest_after(retry, attempt, asked), failure)

    def _rests_in_memory(self, visit: Visit) -> bool:
        """A suspension would repeat the step around this one."""
        return bool(visit.scope.step) or not self._may_wait()

    async def _rest(self, visit: Visit, name: str, seconds: float, failure: str | None) -> None:
        if (halt := self._journal.halt) and halt.is_a_clean_up(visit) and not failure:
            return None  # an earlier run began this rest, which may be longer than the clean-up has
        if failure and self._rests_in_memory(visit):
            await asyncio.sleep(seconds)
            return await self._heed_halt(visit)
        scope = Scope(visit.scope.owner, Entry(visit.entry.name, "step"), visit.scope)
        branch = Branch(scope, name, ((visit.entry.name, name),))
        branch.parent = visit.branch
        try:
            await self._waits.wait(branch, Entry(name, "sleep", RETRY), timeout=seconds, error=failure)
        finally:
            self._journal.end_scope(scope)
        return None

    async def _attempt(self, visit: Visit, scope: Scope, step: Step, returns: Any, digest: str | None) -> Any:
        entry, args, is_alone = visit.entry, step.args, visit.is_alone
        if entry.status == "started":
            if step.check is None:
                await visit.stop(
                    Reject(
                        f"Step {entry.name!r} is unsafe to repeat, and was started but never finished: outcome "
                        "unknown. Find out whether it took effect, then record that with `postbus settle`."
                    )
                )
        elif step.once:
            await self._heed_forks(visit)
            await self._mark_started(visit, returns)
            step = replace(step, check=None)

        is_mutable = bool(args and not is_constant(args)) or type(step.function) is partial
        state = StateCopy(self._agent, watches_original=is_alone) if self._agent else None
        if state and not is_alone:
            step = replace(step, function=state.rebound(step.function))
        branch = Branch(scope, entry.name, ((entry.name, ">"),))
        branch.parent, branch.task = visit.branch, visit.task
        outer, outer_state = current_branch.set(branch), state and state_copy.set(state)
        visit.is_calling, visit.has_effect = True, step.once or step.undo is not None
        visit.has_undo = step.undo is not None
        try:
            if step.timeout or step.check or tracing.is_on():
                value = await self._call_in_time(visit, step, returns)
            else:
                value = await call(step.function, *step.args)
        except BaseException as error:
            self._journal.leave_threads(visit, threads_left_by(error))
            if isinstance(error, Exception):
                await self._refuse_changes(visit, state, is_mutable and _digest(step) != digest)
            raise
        finally:
            visit.is_calling = False
            current_branch.reset(outer)
            if outer_state:
                state_copy.reset(outer_state)
            self._journal.end_scope(scope)
        if state or is_mutable:
            await self._refuse_changes(visit, state, is_mutable and _digest(step) != digest)
        return value

    async def _heed_forks(self, visit: Visit) -> None:
        """A clean-up takes back what its own run did, so it is no repeat."""
        journal = self._journal
        if not journal.halt and (refusal := (await journal.run.fork_guard()).refusal(journal.claim.agent, visit.entry)):
            await visit.stop(refusal)

    async def _heed_halt(self, visit: Visit) -> None:
        if self._journal.halt:
            await self._journal.halt.admit(visit, visit.entry)

    async def _mark_started(self, visit: Visit, returns: Any) -> None:
        visit.entry.status = "started"
        visit.last_write = visit.entry.write(
            self._journal.claim, "started", question=Question(schema=schema_of(returns))
        )
        try:
            await self._journal.send(visit.last_write)
            await self._heed_halt(visit)
        except asyncio.CancelledError:
            if self._journal.halt:  # the function was not called, so nobody need find out what it did
                visit.entry.status, visit.last_write = "abandoned", None
                self._journal.note(visit.entry.write(self._journal.claim, "abandoned"))
            raise
        visit.last_write = None

    async def _call_in_time(self, visit: Visit, step: Step, returns: Any) -> Any:
        try:
            async with asyncio.timeout(step.timeout) as timer:
                return await self._call(visit, step, returns)
        except TimeoutError:
            if timer.expired():
                raise TimeoutError(f"Step {step.name!r} timed out after {step.timeout:g} s.") from None
            raise

    async def _call(self, visit: Visit, step: Step, returns: Any) -> Any:
        if step.check and (value := await call(step.check, *step.args)) is not None:
            if value is False and returns is not bool:
                raise Reject(f"The check of step {step.name!r} returned False. Return None to have the step run.")
            return value
        if step.check:
            await self._heed_halt(visit)
        with tracing.step(step.name, self._journal.claim.tenant):
            return await call(step.function, *step.args)

    async def _refuse_changes(self, visit: Visit, state: StateCopy | None, has_changed_arguments: bool) -> None:
        if (has_changed_state := state and state.has_changed) or has_changed_arguments:
            await visit.stop(
                Reject(
                    f"Step {visit.entry.name!r} changed {'self.state' if has_changed_state else 'its arguments'}. A "
                    "later run skips the step, and would lose that change. Return the new value from the step, and "
                    "assign it in the handler."
                )
            )


def decode(
    name: str, returns: Any, text: str, read: Callable[[Any, str], Any] = decode_as, *, once: bool = False
) -> Any:
    try:
        return read(returns, text)
    except (Undecodable, json.JSONDecodeError) as error:
        remedy = (
            "The step is unsafe to repeat: give it a result that fits with `postbus settle --result`."
            if once
            else f"To run it afresh, replay with --from-step {name!r}."
        )
        raise Reject(f"The stored result of {name!r} does not fit its type: {error}. {remedy}") from None


def summary(error: BaseException) -> str:
    text = stored_errors.text_of(error)
    name = _PUBLIC_NAMES.get(type(error)) or type(error).__name__
    return f"{name}: {text}" if text else name


def _digest(step: Step) -> str:
    if type(function := step.function) is partial:
        return fingerprint(((*function.args, *step.args), function.keywords), whole=True)
    return fingerprint(step.args, whole=True)


def _asks_for_a_key(function: Callable[..., Any]) -> bool:
    code = getattr(unwrapped(function), "__code__", None)
    return code is not None and "idempotency_key" in code.co_names


def _values_in(function: Callable[..., Any]) -> list[object]:
    """`lambda: mail(customer)` has no arguments, so the values that it takes from around it count as such."""
    taken = (*closure_of(function).values(), *(getattr(function, "__defaults__", None) or ()))
    return [value for value in taken if is_a_value(value)]


def _with_copied_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    if type(function) is not partial:
        return function
    return partial(function.func, *copied(function.args), **copied(function.keywords))


def _function_name(function: Callable[..., Any]) -> str:
    """Lambdas are told apart by the names that they use."""
    inner = unwrapped(function) if type(function) is partial else function
    name: str = getattr(inner, "__qualname__", None) or type(inner).__qualname__
    if name.endswith("<lambda>"):
        return " ".join((name, *inner.__code__.co_names, *inner.__code__.co_freevars))
    return name


def _declared_result(step: Step, scope: dict[str, Any]) -> Any:
    name, function, returns = step.name, step.function, step.returns
    if not callable(function):
        if hasattr(function, "close"):
            function.close()  # a coroutine, which would warn that nobody awaited it
        raise Reject(f"Step {name!r} needs a function and its arguments: ctx.step(name, fetch, url), not fetch(url).")
    if step.check is not None and not step.once:
        raise Reject(f"Step {name!r} has check= but may be repeated freely. Add once=True.")
    if step.retry is not None:
        if not isinstance(step.retry, Retry):
            raise Reject(f"Step {name!r} has retry={step.retry!r}. Write retry=Retry(attempts=3).")
        if step.once and step.check is None:
            raise Reject(f"Step {name!r} is unsafe to repeat, so its retry= needs a check= that tells whether to.")
    try:
        returns = result_type(function, scope) if returns is None else returns
        if returns is not None and returns not in _SCALARS:
            codec_for(returns)
    except (NameError, PydanticUserError) as error:
        raise Reject(
            f"The result type of step {name!r} cannot be stored ({str(error).splitlines()[0]}). "
            "Pass returns= with a type that pydantic can read from JSON."
        ) from None
    return returns


def _as_stored(name: str, returns: Any, value: Any) -> tuple[str, Any]:
    """The result as JSON, and as a later run will get it."""
    if (kind := type(value)) in _SCALARS and (returns is None or returns is kind):  # these read back as they are
        is_small = kind is not str and not (value and value.bit_length() > 64)
        return to_json(value).decode() if is_small else _encode(f"The result of step {name!r}", None, value), value
    text = _encode(f"The result of step {name!r}", returns, value)
    return text, decode(name, returns, text)


def _encode(subject: str, returns: Any, value: Any) -> str:
    try:
        if returns is None:
            return encode_plain(subject, value, remedy="Annotate the function's return type, or pass returns=.")
        codec = codec_for(returns)
        return codec.encode(subject, codec.coerce(subject, value))
    except InvalidInput as error:
        raise UnstorableResult(str(error)) from None
