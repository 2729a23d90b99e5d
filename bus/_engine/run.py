"""One run of a handler for one delivery, from its claim to its ending."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING, Any

from postbus._db import user_sql
from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine import endings, left_threads, logs, tracing
from postbus._engine.clean_ups import CUT_SHORT
from postbus._engine.context import Context
from postbus._engine.endings import Result
from postbus._engine.forked import NO_GUARD, Guard
from postbus._engine.halt import Halt
from postbus._engine.journal import Journal
from postbus._engine.late_checks import GONE
from postbus._engine.resources import Resources
from postbus._engine.retrace import sites, trail
from postbus._engine.retrace.alarms import follow_timers
from postbus._engine.retrace.branches import Branch, Scope, current_branch, follow_tasks
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.record import Record
from postbus._engine.streams import Streams
from postbus._engine.undoing import Undoing, undoing_of
from postbus._model import outcomes
from postbus._model.error_logs import payloads
from postbus._model.errors import Reject
from postbus._model.outcomes import Effects
from postbus._model.replies import encode_reply
from postbus._model.rows import (
    NO_REPLY,
    Charge,
    Claimed,
    Finished,
    MessageRow,
    Reply,
    Setback,
    StepState,
    StepWrite,
    Unfinished,
)

if TYPE_CHECKING:
    import asyncpg
    from sqlalchemy.ext.asyncio import AsyncSession

    from postbus._engine.session import Session

log = logging.getLogger("postbus")
sql = Statements(__file__)

_GRACE = 5.0  # how long a cancelled handler may take to stop before it is left behind
_LONGEST_TIMER = 86400.0
_NO_EFFECTS = Effects()
_NO_EFFECTS.closed = True


class _ClaimLost(Exception):
    """Rolls back the write of a run whose delivery is another's, or gone."""


class Run:
    task: asyncio.Task[None] | None = None  # while it runs
    interrupted: Setback | None = None
    cause: BaseException | None = None  # the error for which it was interrupted
    is_halted = is_a_rehearsal = False
    cleans_up = True  # after a halt. A framework's team cannot.
    undoing: Undoing | None = None
    _root: Branch | None = None  # while the handler's own code may run
    _journal: Journal | None = None
    _session: "Session | None" = None
    _timer: asyncio.TimerHandle | None = None
    _left_threads: tuple[asyncio.Future[None], ...] = ()  # each is done once its thread is announced
    _streams: Streams | None = None
    _has_progress = False
    _in_handler = False
    _ended = False
    _is_yielding = False
    _finishes_fallbacks = False

    def __init__(
        self, resources: Resources, claim: Claimed, on_end: "Callable[[Run, Finished | Unfinished | None], None]"
    ) -> None:
        declaration = resources.declared[claim.agent]
        self.resources = resources
        self.claim = claim
        self.effects = Effects()
        self.handler = declaration.routing.handler_for(claim.type, claim.topic or "")
        self.chain = declaration.chain
        self.began = monotonic()
        self._declaration = declaration
        self._outages = resources.outages
        self._on_end = on_end
        self._fork_guard: Guard | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        """Where Python can, the handler runs at once until it first waits. One that never waits costs far less."""
        follow_timers(loop)
        if follow_tasks(loop):  # the program has a task factory of its own
            self.task = loop.create_task(self._main(loop), name=self.handler.name)
        elif sys.version_info >= (3, 12):
            asyncio.Task(self._main(loop), loop=loop, name=self.handler.name, eager_start=True)
        else:
            self.task = asyncio.Task(self._main(loop), loop=loop, name=self.handler.name)

    # What the context needs: the BaseRun protocol.

    @property
    def agents(self) -> dict[str, Any]:
        return self.resources.declared

    @property
    def in_session(self) -> bool:
        return self._session is not None

    @property
    def journal(self) -> Journal:
        return self._journal or self._open_journal([])

    def _open_journal(self, entries: list[Entry]) -> Journal:
        self._journal = Journal(self, Record(self.resources.version, entries))
        if self._is_yielding:
            self._journal.yield_at_rest()
        return self._journal

    async def load_journal(self) -> None:
        """Comes before the handler has used its journal."""
        if rows := await self.resources.connections.db.fetch(
            sql.stored_entries, self.claim.id, deadline=LONG_DEADLINE / 10
        ):
            self.resources.clock.set(rows[-1]["now"])
            halt = self._journal and self._journal.halt
            self._open_journal([Entry.of(row) for row in rows])
            if halt and self._root:  # a framework's handler has inherited steps
                halt.close()
                self._begin_halt(self._root)

    def now(self) -> datetime:
        return self.resources.clock.now()

    async def session(self) -> "AsyncSession":
        if self._session is None:
            self._session = self.resources.new_session(self.claim.token)
        return await self._session.open()

    async def fetch(self, statement: str, args: tuple[Any, ...], *, may_write: bool) -> list["asyncpg.Record"]:
        db = self.resources.connections.queries
        try:
            return await user_sql.fetch(db, statement, args, may_write=may_write, before_commit=self._hold_claim)
        except _ClaimLost:
            self.interrupt("release")
            raise asyncio.CancelledError from None

    async def _hold_claim(self, connection: Connection) -> None:
        """After the statement, so that a slow one holds up no halt or takeover."""
        if not await connection.fetch(sql.hold_claim, self.claim.id, self.claim.token):
            raise _ClaimLost

    async def replay(self, message_id: str, agent: str, key: str, out_of_order: bool = False) -> bool:
        db = self.resources.connections.queries
        return await self.resources.replay(db, self.claim.agent, (message_id, agent, key), out_of_order)

    async def keep_history(self) -> None:
        if (agent := self.claim.agent) not in self.resources.history_readers:
            await self.resources.connections.db.fetch(sql.note_history_reader, agent)
            self.resources.history_readers.add(agent)

    def stream(self, name: str, text: str) -> None:
        """For `Context.stream`, in any thread."""
        if task := self.task:
            streams = self._streams or vars(self).setdefault("_streams", Streams(task.get_loop(), self._add_chunk))
            branch = current_branch.get()
            streams.add(name, text, branch.scope.name if branch else None, sys._getframe(2))

    def restart_stream(self, name: str) -> None:
        """The next chunk of that name replaces its text. So it does for what a step of that name gave other names."""
        if streams := self._streams:
            streams.restart(name)

    def progress(self, value: str, scope: Scope) -> None:
        """For `Context.progress`, in any thread."""
        if (task := self.task) and not (self._journal and self._journal.is_retracing(scope)):
            self._has_progress = True
            self.resources.progress.add(self.claim, value, task.get_loop())

    def spend(self, charge: Charge) -> None:
        """For `Context.spend`, in any thread."""
        self.effects.spent.append(charge._replace(at=self.now()))

    def _add_chunk(self, name: str, restarts: int, text: str) -> None:
        self.resources.chunks.add(self.claim, name, restarts, text)

    # What the journal needs: the JournalRun protocol.

    @property
    def is_draining(self) -> bool:
        return self.resources.draining

    @property
    def is_crowded(self) -> bool:
        return self.resources.is_full()

    @property
    def cuts_short(self) -> bool:
        return self.resources.cuts_short

    def may_begin(self, entry: Entry) -> bool:
        return True

    def store(self, write: StepWrite) -> asyncio.Future[StepState | None]:
        return self.resources.store(write)

    async def fork_guard(self) -> Guard:
        if self._fork_guard is None:
            claim, db = self.claim, self.resources.connections.db
            rows = await db.fetch(sql.fork_guard, claim.task_id) if claim.task_id and not claim.after_end else ()
            found = ((Guard.of(result), line) for result, line in rows if result)
            self._fork_guard = next((guard for guard, line in found if guard.binds(claim.id, line)), NO_GUARD)
        return self._fork_guard

    @property
    def may_have_left_threads(self) -> bool:
        return bool(self._left_threads) or self.claim.runs > 1

    def leave_threads(self, waiters: list[str], threads: list[left_threads.Thread]) -> None:
        dsn, locks = self.resources.connections.dsn, [left_threads.lock(self.claim.id, each) for each in waiters]
        self._left_threads += tuple(left_threads.announce(dsn, locks, each) for each in threads)

    async def await_threads(self, waiter: str, step: Entry) -> None:
        if not await self.was_replayed_after(left_threads.STILL_RUNNING):
            await left_threads.announced(self._left_threads)
            lock = left_threads.lock(self.claim.id, waiter)
            if not await left_threads.have_ended(self.resources.connections.db, lock):
                raise Reject(left_threads.overtaking("An earlier step", f"the {waiter}'s {step}"))

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]:
        if not self.chain.sees_outgoing:
            return rows
        return [await self.chain.outgoing(row, type(self.effects.sources[row.message_id])) for row in rows]

    async def answer(self, request_id: str) -> object:
        return await self.resources.connections.answer(request_id)

    def lending_slot(self) -> AbstractContextManager[None]:
        return self.resources.lending_slot()

    # What the worker does to it.

    def yield_at_rest(self) -> None:
        self._is_yielding = True
        self.journal.yield_at_rest()

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    def interrupt(self, setback: Setback, cause: BaseException | None = None) -> None:
        """Cancels the handler. Whatever it does from now on, the run ends in `setback`."""
        if self.interrupted or self.effects.closed:
            return
        self.interrupted, self.cause = setback, cause
        self.effects.closed = True
        if self._in_handler and self.task:
            self.task.cancel()
            self._set_timer(_GRACE, self._leave_behind)

    def halt(self) -> None:
        """Its task was cancelled, has timed out, or is to be undone. See halt.py."""
        was_halted, self.is_halted = self.is_halted, True
        if not self.cleans_up or (self._root is None and self.claim.runs == 1):
            self.interrupt("stop")
        elif self._root and not (was_halted or self.effects.closed):
            self._begin_halt(self._root)

    def _begin_halt(self, root: Branch) -> None:
        self.journal.begin_halt(Halt(self.journal, root, self.handler.name, self._finishes_fallbacks))

    def may_clean_up(self) -> bool:
        return self._journal is not None and self._journal.record.may_clean_up

    async def was_replayed_after(self, words: str) -> bool:
        """Whether the delivery has been a dead letter with those words, since its task's end if it has one."""
        claim, db = self.claim, self.resources.connections.db
        return claim.runs > 1 and bool(await db.value(sql.has_failed_with, claim.id, claim.task_id, words))

    def forgo_clean_up(self) -> None:
        self.cleans_up = False
        if self.is_halted:
            self.interrupt("stop")

    def cut_session(self) -> None:
        if self._session:
            self.interrupt("release")
            self._session.cut()

    def failure(self, error: BaseException) -> Unfinished:
        return endings.failure(self, error)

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
                if self.cause:
                    tracing.mark_failed(span, type(self.cause).__name__)

    async def _handle(self) -> Finished | Unfinished:
        claim, declaration = self.claim, self._declaration
        if claim.runs > 1:  # first, as a failure to read the message must know whether there is a clean-up
            await self.load_journal()
        if declaration.has_state and claim.mailbox is None:
            raise Reject(f"This was addressed to {claim.agent} when it had no state. Stop its old workers; replay.")
        if claim.payload is None or claim.state_is_large:
            claim = await with_large_values(self.resources.connections.db, claim)
        payload, stored_state = claim.payload, claim.state
        if payload is None:
            raise Reject(GONE)
        if claim.unchecked in self.chain.outgoing_kinds:
            payload, dropped = await self.resources.late_checks.passed(declaration, claim)
            if dropped:
                return endings.unfinished(self, "drop", error=dropped)
        payloads.info("%s got %s %s", self.handler.name, claim.type, payload)
        message, dropped = await declaration.receive(claim, payload)
        if dropped:
            return endings.unfinished(self, "drop", error=dropped)
        if declaration.routing.has_predicates or self.chain.sees_incoming:
            self.handler = declaration.routing.matching_handler(message, claim.topic)
            self.watch_timeout()
        if claim.runs > 1:
            await self._heed_stored_clean_up()
        if self.is_halted and self.may_clean_up():
            self._finishes_fallbacks = await self.was_replayed_after(CUT_SHORT)
        if claim.after_end:
            is_forced = await self.was_replayed_after(left_threads.STILL_RUNNING)
            self.undoing = await undoing_of(self.resources.connections.db, claim, awaits_thread=not is_forced)
        context = Context(claim, self, self.effects, declaration.options.max_depth)
        self._root = context._root
        if self.is_halted:
            self._begin_halt(self._root)
        value, state = await declaration.invoke(self.handler, message, stored_state, context, self._after_handler)
        if self.is_halted:
            return endings.unfinished(self, "stop")
        if self._journal and not self.interrupted:
            await context._finish()
        if self._session and not self.interrupted:
            await self._session.flush()
        reply = await self._reply(value) if claim.wants_reply else NO_REPLY
        effects = self.effects
        messages = await self._intercepted_outgoing() if self.chain.sees_outgoing else effects.outgoing()
        log.debug("%s finished message %r.", self.handler.name, claim.message_id)
        if not (messages or effects.spent or claim.task_id or claim.wants_reply) and claim.mailbox is None:
            return Finished(claim.id, claim.token)  # nothing but an inbox row
        return outcomes.finished(
            claim,
            has_state=state is not None,
            new_state=None if state == stored_state else state,
            messages=messages,
            reply=reply,
            outcome=effects.outcome,
            result=effects.result,
            spent=effects.spending(),
            keeps_task_open=effects.keeps_task_open,
        )

    async def task_is_stopped(self) -> bool:
        return bool(await self.resources.connections.db.value(sql.task_is_stopped, self.claim.task_id))

    async def _heed_stored_clean_up(self) -> None:
        """A task that has failed stops a handler without marking its delivery, which a crash then leaves as it was."""
        entries = self._journal.record.by_name.values() if self._journal and not self.is_halted else ()
        if any(sites.follows_a_halt(entry.site) for entry in entries):
            if await self.task_is_stopped():
                self.is_halted = True
            elif refusal := trail.cleaned_up(entries):
                raise refusal

    async def _reply(self, value: Any) -> Reply:
        value, dropped = await self.chain.reply(value, self.claim) if self.chain.sees_replies else (value, None)
        return Reply(dropped=dropped) if dropped else encode_reply(self.handler, value)

    async def _intercepted_outgoing(self) -> list[MessageRow] | None:
        """A branch that outlives its handler may buffer more while the hooks run."""
        passed: dict[str, MessageRow] = {}
        while rest := [row for row in self.effects.outgoing() or () if row.message_id not in passed]:
            passed |= {row.message_id: row for row in await self.intercepted(rest)}
        return [passed[row.message_id] for row in self.effects.outgoing() or ()] or None

    async def _after_handler(self) -> None:
        if self._journal and not self.interrupted:
            await self._journal.finish_steps()
        self._root, self.cleans_up = None, False
        if self._streams and not self.interrupted:
            self._streams.send_all()
            await self.resources.chunks.flush()

    async def _end(self, result: Result) -> None:
        if self._ended:
            return
        self._ended = self.effects.closed = True
        if self._timer:
            self._timer.cancel()
        if self._journal:
            self._journal.close()
            await left_threads.announced(self._left_threads)
        if self._has_progress:
            await self.resources.progress.flush()
        ending: Finished | Unfinished | None
        if self._session:
            ending = await endings.end_session(self, self._session, result)
        else:
            ending = endings.ending_of(self, result)
        # Hundreds of runs stay until their commit. The less they hold, the less often the garbage collector works.
        self.task = self._root = None
        if self._streams:
            self._streams = None
        if not (self._journal or self.interrupted or self.effects.spent):
            self.effects = _NO_EFFECTS
        self._on_end(self, ending)

    def met_outage(self) -> bool:
        return self._outages != self.resources.outages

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
        if self._journal and self._journal.halt and self._journal.halt.is_due:  # a clean-up has its own limit
            return
        if (left := self.time_left()) > 0:
            self._set_timer(min(max(left, 0.01), _LONGEST_TIMER), self._time_out)
            return
        if self.met_outage() and (self._journal or self._session):  # the handler may have waited for Postgres
            self.interrupt("release")
            return
        limit = self.handler.options.timeout
        text = f"{self.handler.name} timed out after {limit:g} s. If it needs longer, raise @handler(timeout=...)."
        self.interrupt("retry", TimeoutError(text))

    def _leave_behind(self) -> None:
        log.warning("%s ignores its cancellation. It runs on, but can commit nothing.", self.handler.name)
        self.resources.background.spawn(self._end(None))


async def with_large_values(db: Database, claim: Claimed) -> Claimed:
    """Fetches the payload and the state, which a claim leaves out when they are large."""
    mailbox = claim.agent, claim.tenant, claim.key
    ((payload, state),) = await db.fetch(sql.large_values, claim.message_id, *mailbox, deadline=90)
    return claim._replace(payload=payload, state=state, state_is_large=False)
