"""Runs a handler again on its stored entries alone: for a rebuild, and as the base of verify's trial."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from time import monotonic
from typing import Any, NoReturn

import asyncpg
from sqlalchemy import Result, event, false, inspect, literal, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import ORMExecuteState, Session

from postbus._db import user_sql
from postbus._db.database import Database, sqlstate
from postbus._engine.context import Context
from postbus._engine.forked import NO_GUARD, Guard
from postbus._engine.journal import Journal
from postbus._engine.retrace.alarms import follow_timers
from postbus._engine.retrace.branches import Scope, follow_tasks
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.record import Record
from postbus._engine.undoing import Undoing, undoing_of
from postbus._model.declaration import Declaration
from postbus._model.errors import Diverged
from postbus._model.message import Message
from postbus._model.outcomes import Effects
from postbus._model.routing import Handler
from postbus._model.rows import Charge, Claimed, MessageRow, Setback, StepState, StepWrite

_RACE_TIME = 5.0
_REMEDIES = re.compile(r"\. (Whatever|If|Give|Pass|To) .*", re.DOTALL)


class CannotRerun(BaseException):
    """This is no Exception, or the handler might catch it and go on to a wrong state."""


def stop_reason(stop: BaseException) -> str:
    """Without the remedies, which are for a dead letter."""
    if isinstance(stop, Diverged):
        return f"it strays from its stored steps ({_REMEDIES.sub('', str(stop))})"
    return f"it stopped with {stop!r}"


class _Generated:
    """Stands for a value that the database would have made, such as a serial id. Any use of it refuses."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse

    def _use(self, *_: object) -> NoReturn:
        self._refuse("it uses a value that a SQL insert generates, and this run inserts nothing")

    __bool__ = __eq__ = __hash__ = __index__ = __repr__ = _use


class _ReadOnlySession(Session):
    """Reads the database as it is today, and skips writes: repeating an insert would break its own key."""

    def flush(self, objects: Any = None) -> None:
        for row in self.new:
            for name, column in inspect(type(row)).columns.items():
                is_generated = column.primary_key or column.default is not None or column.server_default is not None
                if is_generated and name not in vars(row):
                    vars(row)[name] = _Generated(self.info["refuse"])
        self.expunge_all()


@event.listens_for(_ReadOnlySession, "do_orm_execute")
def _skip_writes(execution: ORMExecuteState) -> Result[Any]:
    connection = execution.session.connection()
    try:
        with connection.begin_nested():
            return execution.invoke_statement()
    except DBAPIError as error:
        if sqlstate(error) != "25006":
            raise
        statement = " ".join(str(error.statement).upper().split())
        if " RETURNING " in statement or statement.startswith("SELECT"):
            execution.session.info["refuse"]("it uses the result of a SQL statement that writes or locks")
        # A frozen result has no rowcount, so a handler that reads one fails and does not go on with 0.
        return connection.execute(select(literal(1)).where(false())).freeze()()


class StoredRun:
    """A run whose steps are all stored already. It is the BaseRun of its context, and the JournalRun of its journal."""

    has_journal = True
    interrupted: Setback | None = None
    is_draining = is_crowded = cuts_short = is_halted = may_have_left_threads = False
    is_a_rehearsal = True
    undoing: Undoing | None = None
    _task: "asyncio.Task[str | None] | None" = None

    def __init__(
        self, agents: dict[str, Declaration], db: Database, engine: AsyncEngine, claim: Claimed, record: Record
    ) -> None:
        self._db = db
        self.agents, self.claim = agents, claim
        self.effects = Effects()
        self.began = monotonic()
        self.journal = Journal(self, record)
        self._engine = engine
        self._session: AsyncSession | None = None
        self.refusal: CannotRerun | None = None  # kept, as gather(return_exceptions=True) can swallow it

    async def handle(self, handler: Handler, message: Message, state: str | None) -> str | None:
        """Returns the state that the handler leaves."""

        async def invoke() -> str | None:
            context = Context(self.claim, self, self.effects, max_depth=None)
            declaration = self.agents[self.claim.agent]
            _, new_state = await declaration.invoke(handler, message, state, context, self._after_handler)
            try:
                if not self.interrupted:
                    await context._finish()
            except Diverged as stop:
                self.interrupt("dead", stop)
            return new_state

        self.undoing = await undoing_of(self._db, self.claim)
        follow_tasks(asyncio.get_running_loop())
        follow_timers(asyncio.get_running_loop())
        self._task = asyncio.create_task(invoke())
        try:
            async with asyncio.timeout(handler.options.timeout):
                return await self._task
        finally:
            self.effects.closed = True
            self.journal.close()
            if self._session:
                await self._session.close()
            if self.refusal:
                raise self.refusal

    async def _after_handler(self) -> None:
        if not self.interrupted:
            await self.journal.finish_steps()

    def _refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or CannotRerun(reason)
        raise self.refusal

    @property
    def in_session(self) -> bool:
        return self._session is not None

    async def session(self) -> AsyncSession:
        if self._session is None:
            engine = self._engine.execution_options(postgresql_readonly=True)
            self._session = AsyncSession(
                engine, sync_session_class=_ReadOnlySession, expire_on_commit=False, info={"refuse": self._refuse}
            )
        return self._session

    async def fetch(self, sql: str, args: tuple[Any, ...], *, may_write: bool) -> list[asyncpg.Record]:
        return await user_sql.fetch(self._db, sql, args, may_write=False)

    async def replay(self, message_id: str, agent: str, key: str, out_of_order: bool = False) -> bool:
        self._refuse("a rebuild replays nothing")

    async def keep_history(self) -> None:
        """The message's first run has already marked the history as needed."""

    def stream(self, name: str, text: str) -> None:
        """Nobody watches a rebuild."""

    def restart_stream(self, name: str) -> None:
        """Nobody watches a rebuild."""

    def progress(self, value: str, scope: Scope) -> None:
        """Nobody watches a rebuild."""

    def spend(self, charge: Charge) -> None:
        """The handler's real run was charged."""

    def leave_threads(self, waiters: list[str], threads: list[Any]) -> None:
        """A rebuild runs no step."""

    async def await_threads(self, waiter: str, step: Entry) -> None:
        """A rebuild runs no step."""

    def now(self) -> datetime:
        self._refuse("its ctx.now() has no stored value")

    def may_begin(self, entry: Entry) -> bool:
        if entry.kind == "step":
            self._give_up(f"its step {entry.name!r} has no stored result, and a rebuild runs no step")
        return entry.kind != "step"

    def interrupt(self, setback: Setback, cause: BaseException | None = None) -> None:
        self._give_up(stop_reason(cause) if cause else "it waits for something that was not stored")

    def store(self, write: StepWrite) -> asyncio.Future[StepState | None]:
        """Nothing is written. A new sleep ends at once, and a flush's messages go nowhere."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[StepState | None] = loop.create_future()
        is_stored = write.name in self.journal.record.by_name
        if write.status == "waiting" and (is_stored or write.kind != "sleep"):
            # One that is stored lost a race to another, whose end cancels it again.
            reason = f"its wait {write.name!r} has no stored outcome"
            timer = loop.call_later(_RACE_TIME if is_stored else 0, self._give_up, reason)
            answer.add_done_callback(lambda _: timer.cancel())
        else:
            answer.set_result(StepState(write.token, write.name, "done", None, None, None, None, None))
        return answer

    async def fork_guard(self) -> Guard:
        return NO_GUARD

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]:
        return rows

    async def answer(self, request_id: str) -> NoReturn:
        self._refuse("it waits for a reply")

    def lending_slot(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _give_up(self, reason: str) -> None:
        if not self.effects.closed:
            self.refusal = self.refusal or CannotRerun(reason)
            self.interrupted, self.effects.closed = "dead", True
            if self._task:
                self._task.cancel()
