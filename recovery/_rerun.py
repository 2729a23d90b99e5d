"""Runs a handler again on a message that it has handled, for its effect on the state alone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import Result, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import ORMExecuteState, Session

from postbus._declaration import Declaration
from postbus._steps import StoredStep
from postbus._storage.database import sqlstate
from postbus._storage.rows import StepState, StepWrite

_RACE_TIME = 5.0


class CannotRerun(BaseException):
    """Not an Exception, or the handler might catch it and go on to a wrong state."""


class _ReadOnlySession(Session):
    """Reads the database as it is today, and skips writes: repeating an insert would break its own key."""

    def flush(self, objects: Any = None) -> None:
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
            raise CannotRerun("it uses the result of a SQL statement that writes or locks, which cannot run") from None
        return connection.execute(text("SELECT WHERE false"))


class Rerun:
    """The Host of a context whose steps are all stored already."""

    def __init__(self, agents: dict[str, Declaration], engine: AsyncEngine, steps: list[StoredStep]) -> None:
        self.agents = agents
        self._engine = engine
        self._steps = {step.name: step for step in steps}
        self._session: AsyncSession | None = None

    @property
    def in_session(self) -> bool:
        return self._session is not None

    async def session(self) -> AsyncSession:
        if self._session is None:
            engine = self._engine.execution_options(postgresql_readonly=True)
            self._session = AsyncSession(engine, sync_session_class=_ReadOnlySession, expire_on_commit=False)
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def stored_steps(self) -> dict[str, StoredStep]:
        return self._steps

    @asynccontextmanager
    async def working(self, name: str, once: bool = False) -> AsyncIterator[None]:
        if not name.startswith(("flush#", "flush:")):
            raise CannotRerun(f"its step {name!r} has no stored result, and a rebuild runs no step")
        yield

    async def store(self, write: StepWrite) -> None:
        """Only a flush gets here, and its messages go nowhere."""

    async def wait(self, write: StepWrite) -> StepState:
        if write.name in self._steps:  # it lost a race to another wait, whose end now cancels it again
            await asyncio.sleep(_RACE_TIME)
        elif write.kind == "sleep":
            return StepState(write.token, write.name, "done", None, None, None, None, None)
        raise CannotRerun(f"its wait {write.name!r} has no stored outcome")
