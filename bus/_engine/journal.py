"""Stores one run's steps, holds its short waits in memory, and decides when to suspend it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from time import monotonic
from typing import Protocol

from postbus._db.database import LONG_DEADLINE
from postbus._db.statements import Statements
from postbus._engine.resources import Resources
from postbus._engine.steps import StoredStep, inside_step
from postbus._model.errors import Reject
from postbus._model.outcomes import Effects
from postbus._model.rows import Claimed, MessageRow, Setback, StepState, StepWrite

sql = Statements(__file__)

_LINGER = 1.0  # a wait that may end within this stays in memory
_QUIET = 0.01  # lets the other branches of a gather reach their next step first
_SIGNAL_POLL = 0.25


class _Run(Protocol):
    """What a journal needs of its run."""

    resources: Resources
    claim: Claimed
    effects: Effects
    interrupted: Setback | None

    def interrupt(self, setback: Setback, cause: BaseException | None = None) -> None: ...

    async def intercepted(self, rows: list[MessageRow]) -> list[MessageRow]: ...


class _Busy:
    """While any is open, the handler is not suspended. A class, as a generator would be a fifth of a step's cost."""

    __slots__ = ("_journal", "_task")

    def __init__(self, journal: "Journal") -> None:
        self._journal = journal

    async def __aenter__(self) -> None:
        journal, task = self._journal, asyncio.current_task()
        self._task = None if task in journal._tasks else task  # the outermost removes it again
        journal._tasks.add(task)
        journal._working += 1
        journal._review()

    async def __aexit__(self, *_: object) -> None:
        journal = self._journal
        journal._working -= 1
        journal._tasks.discard(self._task)
        journal._review()


class Journal:
    def __init__(self, run: _Run) -> None:
        self._run = run
        self._is_intercepted = run.resources.declared[run.claim.agent].chain.sees_outgoing
        self._stored: dict[str, StoredStep] | None = None if run.claim.runs > 1 else {}
        self._loading = asyncio.Lock()
        self._working = 0
        self._at_rest = asyncio.Event()
        self._at_rest.set()
        self._waits: dict[str, str] = {}  # the kind of each outstanding wait, by name
        self._reached: set[str] = set()
        self._tasks: set[asyncio.Task[object] | None] = set()
        self._linger_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._waiting_since: float | None = None
        self._waited = 0.0
        self._yielding = False
        self._handler_ended = False
        self._closed = False

    @property
    def waited(self) -> float:
        """Seconds in which the handler did nothing but wait, which do not count towards its timeout."""
        return self._waited + (0 if self._waiting_since is None else monotonic() - self._waiting_since)

    async def stored_steps(self) -> dict[str, StoredStep]:
        if self._stored is None:
            async with _Busy(self), self._loading:
                if self._stored is None:
                    db = self._run.resources.connections.db
                    rows = await db.fetch(sql.stored_steps, self._run.claim.id, deadline=LONG_DEADLINE / 10)
                    self._stored = {row["name"]: StoredStep(*row) for row in rows}
        return self._stored

    def working(self, name: str, once: bool = False) -> AbstractAsyncContextManager[None]:
        # A step that cannot be repeated must not begin when a shutdown may cut it short.
        is_late = self._yielding or self._handler_ended or (once and self._run.resources.draining)
        return self._never() if is_late and inside_step.get() is None else _Busy(self)

    async def store(self, write: StepWrite) -> None:
        if write.messages and self._is_intercepted:
            write = write._replace(messages=await self._run.intercepted(write.messages))
        await self._send(write)

    async def wait(self, write: StepWrite) -> StepState:
        self._reached.add(write.name)
        if write.messages and self._is_intercepted and write.name not in (self._stored or {}):
            async with _Busy(self):
                write = write._replace(messages=await self._run.intercepted(write.messages))
        self._tasks.add(task := asyncio.current_task())
        try:
            if (stored := (self._stored or {}).get(write.name)) and stored.status == "abandoned":
                async with _Busy(self):
                    await asyncio.sleep(_QUIET * 5)  # the wait lost a race in an earlier run, and should again
            return await self._until_resolved(write)
        except asyncio.CancelledError:
            if not self._closed and not self._run.interrupted:
                self._send(write._replace(status="abandoned")).cancel()
            raise
        finally:
            self._tasks.discard(task)
            self._waits.pop(write.name, None)
            self._review()

    def yield_at_rest(self) -> None:
        """Starts no more steps, and hands the delivery back once the running ones are stored."""
        self._yielding = True
        self._review()

    async def finish_steps(self) -> None:
        """A step that fails under gather leaves other steps running. Those steps are paid for, so they may finish."""
        self._handler_ended = True
        self._review()
        while self._working:
            await self._at_rest.wait()

    def close(self) -> None:
        self._closed = True
        self._review()
        for task in self._tasks - {asyncio.current_task()}:
            if task:
                task.cancel()

    def _send(self, write: StepWrite) -> asyncio.Future[StepState | None]:
        # Only a step's result is sure to be written, and so to be charged.
        if self._run.effects.spent and write.status == "done":
            write = write._replace(**self._run.effects.spending(takes=True)._asdict())
        return self._run.resources.store(write)

    @asynccontextmanager
    async def _never(self) -> AsyncIterator[None]:
        self.yield_at_rest()
        self._tasks.add(asyncio.current_task())
        await asyncio.Future()
        yield

    async def _until_resolved(self, write: StepWrite) -> StepState:
        while True:
            async with _Busy(self):
                state = await self._send(write)
                assert state is not None
                ends_soon = write.kind == "ask" or (state.remaining is not None and state.remaining <= _LINGER)
                if ends_soon and (state.status != "waiting" or write.name not in self._waits):
                    self._linger_until = monotonic() + _LINGER + _QUIET * 5
                if state.status != "waiting":
                    return state
                self._waits[write.name] = write.kind
            write = write._replace(messages=None)
            with suppress(TimeoutError):
                async with asyncio.timeout(state.remaining):
                    if write.kind == "ask" and state.awaits:
                        await self._run.resources.connections.answer(state.awaits)
                    else:
                        await asyncio.sleep(_SIGNAL_POLL if write.kind == "signal" else 3600)

    def _review(self) -> None:
        now = monotonic()
        if self._waiting_since is not None:
            self._waited += now - self._waiting_since
        self._waiting_since = now if self._waits and not self._working else None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._working:
            self._at_rest.clear()
            return
        self._at_rest.set()
        if (self._waits or self._yielding) and not (self._closed or self._handler_ended):
            hurry = self._yielding or self._run.resources.is_full() or self._run.resources.draining
            delay = _QUIET if hurry else max(_QUIET, self._linger_until - now)
            self._timer = asyncio.get_running_loop().call_later(delay, self._suspend)

    def _suspend(self) -> None:
        if self._yielding:
            self._run.interrupt("release")
            return
        stored = (self._stored or {}).values()
        skipped = [s for s in stored if s.status in ("waiting", "abandoned") and s.name not in self._reached]
        if name := self._renamed_wait(skipped):
            text = (
                f"The wait {name!r} was begun by an earlier run, and this run began another in its place, so it "
                "would never end. Its arguments differ from run to run: pass name= to ask or sleep."
            )
            self._run.interrupt("dead", Reject(text))
            return
        claim = self._run.claim
        for step in skipped:  # once due, such a wait would wake the handler again and again
            self._send(StepWrite(claim.id, claim.token, step.name, step.kind, "abandoned")).cancel()
        self._run.interrupt("wait")

    def _renamed_wait(self, skipped: list[StoredStep]) -> str | None:
        """A request must not be sent twice, so one look-alike is enough. A skipped sleep is harmless, and
        only a renamed one leaves another behind at each run."""
        for name, kind in self._waits.items():
            if name not in (self._stored or {}) and name.startswith(f"{kind}:"):
                alike = [step for step in skipped if step.name.startswith(name.rpartition(":")[0] + ":")]
                if (kind == "sleep" and len(alike) >= 3) or (
                    kind == "ask" and any(s.status == "waiting" for s in alike)
                ):
                    return alike[0].name
        return None
