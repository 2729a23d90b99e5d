"""One attempt at one delivery, from its claim to its outcome."""

import asyncio
import logging
import sys
import traceback
from contextlib import AbstractAsyncContextManager, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from postbus import _wiring
from postbus._db import user_sql
from postbus._db.database import is_outage, sqlstate
from postbus._engine import logs, tracing
from postbus._engine.context import Context
from postbus._engine.journal import Journal
from postbus._engine.steps import StoredStep, WaitTimedOut
from postbus._model import checks
from postbus._model.declaration import Declaration
from postbus._model.effects import Effects
from postbus._model.errors import AskFailed, DatabaseUnavailable, PostbusError, Reject
from postbus._model.policies import rest_after
from postbus._model.replies import encode_reply
from postbus._model.rows import Claimed, Finished, MessageRow, Setback, StepState, StepWrite, Unfinished

if TYPE_CHECKING:
    import asyncpg
    from sqlalchemy.ext.asyncio import AsyncSession

    from postbus._engine.session import Session
    from postbus._engine.worker import Worker

log = logging.getLogger("postbus")

_LARGE_VALUES = """
SELECT (SELECT payload FROM postbus.outbox WHERE message_id = $1),
    (SELECT state FROM postbus._states WHERE agent = $2 AND key = $3)
"""
_READS_HISTORY = "INSERT INTO postbus._history_readers VALUES ($1) ON CONFLICT DO NOTHING"
# A wait's failure or time-out is a stored outcome, so another attempt would only meet it again.
_FINAL = (Reject, AskFailed, WaitTimedOut)
_GRACE = 5.0  # how long a cancelled handler may take to stop before it is left behind
_LONGEST_TIMER = 86400.0
_NO_EFFECTS = Effects()
_NO_EFFECTS.closed = True

Result: TypeAlias = Finished | Unfinished | BaseException | None


class Run:
    task: asyncio.Task[None] | None = None  # while it runs
    interrupted: Setback | None = None
    is_plain = False  # it ended well, and leaves nothing but an inbox row
    _cause: BaseException | None = None
    _journal: Journal | None = None
    _session: "Session | None" = None
    _timer: asyncio.TimerHandle | None = None
    _has_streamed = False
    _in_handler = False
    _ended = False

    def __init__(self, worker: "Worker", declaration: Declaration, claim: Claimed) -> None:
        self.worker = worker
        self.claim = claim
        self.effects = Effects()
        self.handler = declaration.routing.handler_for(claim.type, claim.topic or "")
        self.chain = declaration.chain
        self.began = monotonic()
        self._declaration = declaration
        self._connection_era = worker.connection_era

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        """Where Python can, it runs at once until it first waits. One that never waits then costs far less."""
        if sys.version_info >= (3, 12) and loop.get_task_factory() is None:
            asyncio.Task(self._main(loop), loop=loop, name=self.handler.name, eager_start=True)
        else:
            self.task = loop.create_task(self._main(loop), name=self.handler.name)

    # What the context needs: the Host protocol.

    @property
    def agents(self) -> dict[str, Any]:
        return self.worker.declared

    @property
    def in_session(self) -> bool:
        return self._session is not None

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self)
        return self._journal

    async def session(self) -> "AsyncSession":
        if self._session is None:
            self._session = self.worker.new_session(self.claim.token)
        return await self._session.open()

    async def fetch(self, sql: str, args: tuple[Any, ...], *, may_write: bool) -> list["asyncpg.Record"]:
        return await user_sql.fetch(self.worker.connections.queries, sql, args, may_write=may_write)

    async def replay(self, message_id: str, agent: str, key: str) -> None:
        await _wiring.replay_one(self.worker.connections.queries, message_id, agent, key)

    async def keep_history(self) -> None:
        if (agent := self.claim.agent) not in self.worker.history_readers:
            await self.worker.connections.db.fetch(_READS_HISTORY, agent)
            self.worker.history_readers.add(agent)

    def stream(self, name: str, text: str) -> None:
        self._has_streamed = True
        self.worker.chunks.add(self.claim, name, text)

    async def stored_steps(self) -> dict[str, StoredStep]:
        return await self.journal.stored_steps()

    def working(self, name: str, once: bool = False) -> AbstractAsyncContextManager[None]:
        return self.journal.working(name, once)

    async def store(self, write: StepWrite) -> None:
        await self.journal.store(write)

    async def wait(self, write: StepWrite) -> StepState:
        return await self.journal.wait(write)

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]:
        return [await self.chain.outgoing(row, self.effects.kinds[row.message_id]) for row in rows]

    # What the worker does to it.

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    def interrupt(self, setback: Setback, cause: BaseException | None = None) -> None:
        """Cancels the handler. Whatever it does from now on, the run ends in `setback`."""
        if self.interrupted or self.effects.closed:
            return
        self.interrupted, self._cause = setback, cause
        self.effects.closed = True
        if self._in_handler and self.task:
            self.task.cancel()
            self._set_timer(_GRACE, self._leave_behind)

    def cut_session(self) -> None:
        if self._session:
            self.interrupt("release")
            self._session.cut()

    def failure(self, error: BaseException) -> Unfinished:
        """Counts the error against the delivery's attempts."""
        retry, attempt = self.handler.options.retry, self.claim.attempts + 1
        cause = _root_cause(error)
        is_final = isinstance(cause, _FINAL) or attempt >= retry.attempts
        delay = None if is_final else rest_after(retry, attempt)
        summary = checks.storable(_summary(cause), 8000)
        log.log(
            logging.ERROR if is_final else logging.WARNING,
            "%s failed on message %r, attempt %d, %s: %r",
            *(self.handler.name, self.claim.message_id, attempt),
            "and it is now a dead letter" if delay is None else f"and runs again in {delay:.1f} s",
            summary[:300],
            extra=logs.ids_of(self.claim),
        )
        trace = checks.storable("".join(traceback.format_exception(error)), 64_000)
        return self._undone("dead" if is_final else "retry", delay, summary, trace)

    # The run itself.

    async def _main(self, loop: asyncio.AbstractEventLoop) -> None:
        self.task = asyncio.current_task(loop)
        result: Result = None
        logs.delivery.set(self.claim)
        if not self.interrupted:
            self._in_handler = True
            self.began = monotonic()  # those claimed with it may have kept the loop busy
            try:
                result = await (self._handle_in_span() if tracing.is_on() else self._handle())
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # SystemExit and a stray CancelledError are failures too
                result = error
            self._in_handler = False
        await self._end(result)

    async def _handle_in_span(self) -> Finished | Unfinished:
        with tracing.processing(self.claim) as span:
            try:
                return await self._handle()
            finally:
                if self._cause:
                    tracing.mark_failed(span, type(self._cause).__name__)

    async def _handle(self) -> Finished | Unfinished:
        claim, declaration = self.claim, self._declaration
        if declaration.has_state and claim.mailbox is None:
            raise Reject(f"This was addressed to {claim.agent} when it had no state. Stop its old workers; replay.")
        payload, stored_state = claim.payload, claim.state
        if payload is None or claim.state_is_large:
            db = self.worker.connections.db
            payload, stored_state = (
                await db.fetch(_LARGE_VALUES, claim.message_id, claim.agent, claim.key, deadline=90)
            )[0]
            if payload is None:
                raise Reject("The message is gone from postbus.outbox. Discard this dead letter.")
        logs.payloads.info("%s got %s %s", self.handler.name, claim.type, payload)
        message, dropped = await declaration.receive(claim, payload)
        if dropped:
            return self._undone("drop", error=dropped)
        if declaration.routing.has_predicates or self.chain.sees_incoming:
            self.handler = declaration.routing.matching_handler(message, claim.topic)
            self.watch_timeout()
        context = Context(claim, self, self.effects, declaration.options.max_depth)
        value, state = await declaration.invoke(self.handler, message, stored_state, context, self._after_handler)
        if self._session and not self.interrupted:
            await self._session.flush()
        if claim.wants_reply and self.chain.sees_replies:
            value, dropped = await self.chain.reply(value, claim)
        reply, reply_type = encode_reply(self.handler, value) if claim.wants_reply and not dropped else (None, None)
        effects = self.effects
        messages = await self._intercepted_outgoing() if self.chain.sees_outgoing else effects.outgoing()
        log.debug("%s finished message %r.", self.handler.name, claim.message_id)
        if not (messages or effects.spent or claim.task_id or claim.wants_reply) and claim.mailbox is None:
            self.is_plain = True
            return Finished(claim.id, claim.token)
        ordinal = None if state is None else (claim.ordinal or 0) + 1
        state = None if state == stored_state else state
        ending = (reply, reply_type, effects.outcome, effects.result, *effects.spending(), dropped)
        return Finished(claim.id, claim.token, claim.mailbox, ordinal, state, messages, *ending)

    async def _intercepted_outgoing(self) -> list[MessageRow] | None:
        """A branch that outlives its handler may buffer more while the hooks run."""
        passed: dict[str, MessageRow] = {}
        while rest := [row for row in self.effects.outgoing() or () if row.message_id not in passed]:
            passed |= {row.message_id: row for row in await self.intercepted(rest)}
        return [passed[row.message_id] for row in self.effects.outgoing() or ()] or None

    async def _after_handler(self) -> None:
        if self._journal and not self.interrupted:
            await self._journal.finish_steps()
        if self._has_streamed and not self.interrupted:
            await self.worker.chunks.flush()

    async def _end(self, result: Result) -> None:
        if self._ended:
            return
        self._ended = self.effects.closed = True
        if self._timer:
            self._timer.cancel()
        if self._journal:
            self._journal.close()
        outcome: Finished | Unfinished | None
        if self._session:
            outcome = await self._end_session(self._session, result)
        else:
            outcome = self._outcome(result)
        # It stays until its commit, among hundreds. The less they hold, the less often the garbage collector runs.
        self.task = None
        if not (self._journal or self.interrupted or self.effects.spent):
            self.effects = _NO_EFFECTS
        self.worker.finish(self, outcome)

    def _outcome(self, result: Result) -> Finished | Unfinished:
        if self._cause:
            if isinstance(result, BaseException):  # shows where the handler was
                self._cause.__traceback__ = result.__traceback__
            return self.failure(self._cause)
        if self.interrupted or result is None:
            return self._undone(self.interrupted or "release")
        if isinstance(result, (Finished, Unfinished)):
            return result
        if isinstance(result, DatabaseUnavailable):
            return self._lost(result)
        return self.failure(result)

    async def _end_session(self, session: "Session", result: Result) -> Finished | Unfinished | None:
        """Returns None once the delivery is committed."""
        committed = False
        if isinstance(result, Finished) and not self.interrupted:
            try:
                committed, result = await session.commit(result), None
            except Exception as error:
                result = None if sqlstate(error) in ("40P01", "55P03") else error
        is_lost = isinstance(result, BaseException) and (session.is_lost or is_outage(result))
        if not await session.close(reuse=not (self.interrupted or is_lost)):
            with suppress(PostbusError):
                await self.worker.end_transactions(self.claim.token)
        if committed:
            return None
        if is_lost and isinstance(result, BaseException) and not self.interrupted:
            # It may have committed all the same. Then its token is gone, and this outcome does nothing.
            return self._lost(result)
        return self._outcome(result)

    def _lost(self, error: BaseException) -> Unfinished:
        """An outage costs a delivery nothing. But one that keeps losing connections while the worker
        loses none is at fault itself, so that counts as a crash: see `blames_outage`."""
        log.warning(
            "%s lost the database on message %r, and will run again.",
            self.handler.name,
            self.claim.message_id,
        )
        return self._undone("crash", 0.2, checks.storable(f"Lost its connection: {_summary(error)}", 8000))

    def blames_outage(self) -> bool:
        return self._connection_era != self.worker.connection_era

    def _undone(
        self, kind: Setback, delay: float | None = None, error: str | None = None, trace: str | None = None
    ) -> Unfinished:
        claim, effects = self.claim, self.effects
        return Unfinished(claim.id, claim.token, claim.mailbox, kind, delay, error, trace, *effects.spending())

    def _set_timer(self, delay: float, callback: Any) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, callback)

    def time_left(self) -> float:
        timeout = self.handler.options.timeout or float("inf")
        return timeout - (monotonic() - self.began - (self._journal.waited if self._journal else 0))

    def watch_timeout(self) -> None:
        if self._in_handler and self.handler.options.timeout and not self.interrupted:
            self._set_timer(min(max(self.time_left(), 0), _LONGEST_TIMER), self._time_out)

    def _time_out(self) -> None:
        if (left := self.time_left()) > 0:
            self._set_timer(min(max(left, 0.01), _LONGEST_TIMER), self._time_out)
            return
        if self.blames_outage() and (self._journal or self._session):  # it may have been waiting for Postgres
            self.interrupt("release")
            return
        limit = self.handler.options.timeout
        text = f"{self.handler.name} timed out after {limit:g} s. If it needs longer, raise @handler(timeout=...)."
        self.interrupt("retry", TimeoutError(text))

    def _leave_behind(self) -> None:
        log.warning("%s ignores its cancellation. It runs on, but can commit nothing.", self.handler.name)
        self.worker.spawn(self._end(None))


def _root_cause(error: BaseException) -> BaseException:
    """A TaskGroup wraps what its tasks raise."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(_FINAL) or error).exceptions[0]
    return error


def _summary(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    name = "TimeoutError" if isinstance(error, WaitTimedOut) else type(error).__name__
    return f"{name}: {text}" if text else name
