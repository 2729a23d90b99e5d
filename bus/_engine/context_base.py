"""What the methods of a context share: its run, its journal's parts, and the checks before a call."""

import asyncio
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from postbus._engine import tracing
from postbus._engine.blocking import blocking_site
from postbus._engine.flushes import Flushes
from postbus._engine.journal import Journal
from postbus._engine.names import Names, old_digest
from postbus._engine.retrace import sites
from postbus._engine.retrace.branches import Branch, Scope, current_branch
from postbus._engine.signals import SignalWait
from postbus._engine.steps import Steps
from postbus._engine.task_ids import TaskIds
from postbus._engine.undoing import Undoing
from postbus._engine.values import Values
from postbus._engine.waits import Waits
from postbus._model import addressing, checks, outcomes
from postbus._model.addressing import encoded
from postbus._model.checks import Duration
from postbus._model.errors import PostbusError, Reject
from postbus._model.message import Message
from postbus._model.outcomes import Effects
from postbus._model.plain_data import fingerprint
from postbus._model.rows import Charge, Claimed, MessageRow, Setback

if TYPE_CHECKING:
    import asyncpg
    from sqlalchemy.ext.asyncio import AsyncSession

_MOST_CANCELS = 1000  # of calls by a suspended handler. After that many it must be catching them in a loop.


class BaseRun(Protocol):
    """What a context runs on: a worker's run of a delivery, or a rerun on its stored entries alone."""

    interrupted: Setback | None
    is_halted: bool
    undoing: Undoing | None

    @property
    def agents(self) -> dict[str, Any]: ...

    @property
    def journal(self) -> Journal: ...

    @property
    def has_journal(self) -> bool: ...

    @property
    def in_session(self) -> bool: ...

    async def session(self) -> "AsyncSession": ...

    async def fetch(self, sql: str, args: tuple[Any, ...], *, may_write: bool) -> list["asyncpg.Record"]: ...

    async def replay(self, message_id: str, agent: str, key: str, out_of_order: bool = False) -> bool: ...

    async def keep_history(self) -> None:
        """Tells prune that this agent reads its history."""

    def stream(self, name: str, text: str) -> None: ...

    def restart_stream(self, name: str) -> None: ...

    def progress(self, value: str, scope: Scope) -> None: ...

    def spend(self, charge: Charge) -> None: ...

    def now(self) -> datetime: ...


class ContextBase:
    _stateful_agent: object = None
    _cancels = 0

    def __init__(self, claim: Claimed, run: BaseRun, effects: Effects, max_depth: int | None) -> None:
        self._claim = claim
        self._run = run
        self._effects = effects
        self._max_depth = max_depth
        self._loop = asyncio.get_running_loop()
        self._root = root = Branch(Scope(effects), "", ((None, ""),))
        root.task, root.scope.run = asyncio.current_task(), run
        current_branch.set(root)

    @cached_property
    def _names(self) -> Names:
        return Names(self._run.journal.record)

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self._run.journal, self._names)

    @cached_property
    def _flushes(self) -> Flushes:
        return Flushes(self._run.journal, self._names)

    @cached_property
    def _task_ids(self) -> TaskIds:
        return TaskIds(self._claim, self._run.journal.record)

    @cached_property
    def _values(self) -> Values:
        return Values(self._run.journal, self._names, self._run.now)

    @cached_property
    def _steps(self) -> Steps:
        effects, run = self._effects, self._run
        return Steps(
            run.journal,
            self._names,
            self._waits,
            agent=self._stateful_agent,
            scope=run.agents[self._claim.agent].options.scope,
            may_wait=lambda: not (effects.messages or run.in_session),
            restart_stream=run.restart_stream,
        )

    async def _finish(self) -> None:
        """After the handler has returned. Raises Diverged."""
        effects, journal = self._effects, self._run.journal
        await journal.finish()
        if journal.record.by_name:
            effects.messages = self._flushes.unsent(effects.messages) or []

    def _branch(self) -> Branch:
        branch = current_branch.get()
        return branch if branch and branch.scope.owner is self._effects else self._root.scope.unplaced

    def _site(self) -> str:
        return blocking_site.get() or sites.call_site()

    async def _enter(self, method: str, *, in_step: bool = False) -> Branch:
        if self._cancels > _MOST_CANCELS:
            await asyncio.sleep(1)
        self._open_effects(method, in_step=in_step)
        if (branch := self._branch()).scope.is_superseded:
            raise asyncio.CancelledError
        return branch

    async def _signal_wait(self, method: str, timeout: Duration | None, *, has_prompt: bool = True) -> SignalWait:
        branch = await self._enter(method, in_step=True)
        self._require_task(method)
        site = self._site() if has_prompt else None
        return SignalWait(self._waits, branch, site, self._why_not_wait(method), time_left("timeout", timeout))

    def _open_effects(self, method: str, *, in_step: bool = False) -> Effects:
        if self._effects.closed:
            if self._run.interrupted:  # as from a `finally`, which must not turn the suspension into an error
                self._cancels += 1
                raise asyncio.CancelledError
            raise PostbusError(
                f"ctx.{method} was called after its handler ended, so it would commit nothing. "
                "Await background work before the handler returns."
            )
        if not in_step and (step := self._branch().scope.name) is not None:
            raise Reject(
                f"ctx.{method} was called inside step {step!r}, which a later run skips. "
                "Return a value from the step, and make the call after it."
            )
        if self._run.is_halted and not in_step and method != "replay" and (halt := self._run.journal.halt):
            halt.warn_of(method)
        return self._effects

    def _addressed(self, message: Message, key: str | None, **address: Any) -> MessageRow:
        claim = self._claim
        key = claim.message_key if key is None else key
        row = addressing.addressed(encoded(message), key=key, task_id=claim.task_id, **address)
        return self._descendant(row, message)

    def _descendant(self, row: MessageRow, message: Message) -> MessageRow:
        claim = self._claim
        self._effects.sources[row.message_id] = message
        outcomes.check_depth(row.type, claim, self._max_depth, "declare {agent} with max_depth=None")
        return outcomes.descendant(row, claim, self._max_depth, tracing.created(row, claim))

    def _buffer(self, row: MessageRow) -> None:
        effects = self._open_effects("send" if row.recipient else "publish")
        effects.size = addressing.grown(effects.size, row)
        effects.messages.append(row)

    def _new_task_id(self, message: Message, content: tuple[str, str], topic: str | None, key: str | None) -> str:
        """Branches start their tasks in no fixed order, so there a task is known by its first message."""
        is_first, is_old = self._branch() is self._root, self._run.journal.record.has_old_entries
        if is_old:
            stem = "start" if is_first else f"start:{old_digest([*content, topic, key])}"
        else:
            stem = f"start:{fingerprint((content[0], topic, key, None if is_first else message))}"
        return self._task_ids.of(self._names.by_order(stem), is_in_order=is_first)

    def _require_task(self, method: str) -> None:
        if self._claim.task_id is None:
            raise Reject(f"ctx.{method} needs a task, and this message has none. Begin the job with bus.start.")

    def _end(self, outcome: str, result: str) -> None:
        method = "complete" if outcome == "completed" else "fail"
        effects = self._open_effects(method)
        self._require_task(method)
        if effects.outcome is None:
            effects.outcome, effects.result = outcome, result

    def _why_not_wait(self, method: str) -> str | None:
        if self._effects.messages:
            return (
                f"ctx.{method} was called with messages buffered, which nobody would get during the wait. "
                "Call `await ctx.flush()` first, or publish after the wait."
            )
        if self._run.in_session:
            return (
                f"ctx.{method} was called with the SQL session open, which would hold its transaction during "
                "the wait. Call ctx.session() after the last wait."
            )
        return None


def time_left(what: str, duration: Duration | None) -> float | None:
    """`until - now` is negative in a run that comes after `until`."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return 0.0 if isinstance(seconds, int | float) and seconds < 0 else checks.optional_seconds(what, duration)
