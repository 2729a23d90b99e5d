"""The turn loop. One call commits all that was finished since the last one, and claims new work."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

import asyncpg

from postbus._db.database import Database, Evicted, NoAnswer, is_transient, retrying_transient
from postbus._engine.chunks import ChunkWriter
from postbus._engine.claims import NO_CLAIM, POLL, Claims
from postbus._engine.commits import MAX_BATCH, WORTH_A_COMMIT, Batch, Ending, Write, count_stepless_endings, take_batch
from postbus._engine.connections import Connections
from postbus._engine.heartbeat import Heartbeat
from postbus._engine.run import Run
from postbus._engine.tuning.sharing import Lots
from postbus._engine.tuning.split_batches import Overlap
from postbus._model.declaration import Declaration
from postbus._model.errors import DatabaseUnavailable, PostbusError
from postbus._model.rows import Claimed, CommitNotes, Finished, StepState, StepWrite, Unfinished, deadline_for

if TYPE_CHECKING:
    from postbus._engine.session import Session, Sessions

log = logging.getLogger("postbus")

# A row for each claim, and a last one with the notes.
_TURN = "SELECT * FROM postbus._commit_and_claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
_FINISH_PLAIN = "SELECT postbus._finish_plain($1, $2, $3)"
_HELD = """
SELECT token, (SELECT postbus._is_paused(t) FROM postbus._tasks t WHERE t.task_id = d.task_id)
FROM postbus._deliveries d WHERE state = 'running' AND worker = $1
"""
_AT_ONCE = -1.0  # before the new handlers start
_SUSPECT_CRASHES = 3  # as in postbus._claim


class Worker:
    def __init__(
        self,
        connections: Connections,
        declared: dict[str, Declaration],
        hosted: dict[str, Declaration],
        *,
        concurrency: int,
        max_sessions: int,
    ) -> None:
        self.connections = connections
        self.declared = declared
        self.handles = {name: list(declaration.routing.types) for name, declaration in hosted.items()}
        self.declares = {name: declaration.routing.subscriptions() for name, declaration in hosted.items()}
        self.history_readers: set[str] = set()
        self.lots = Lots(hosted, self.look)
        self.draining = False
        self.connection_era = 0  # counts the outages that this worker has met
        self.quiet = asyncio.Event()  # set while it holds nothing
        self._concurrency = concurrency
        # Half at a time, so that under a backlog one half runs while the database works on the other.
        self._claim_size = min(max(concurrency // 2, 16), MAX_BATCH)
        self._max_sessions = max_sessions
        self._sessions: Sessions | None = None
        self._line = Database(connections.dsn, 1, reports_loss=True)
        self._claims = Claims(hosted)
        self._heartbeat = Heartbeat(self)
        self._epoch = 0
        self._active: dict[int, Run] = {}  # by token
        self._starting = 0  # claimed, and about to be active
        self._suspects: set[int] = set()
        self._unacknowledged: set[int] = set()  # tokens of ended runs whose outcome is not yet committed
        self._queue: deque[Write | Ending] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()
        self._overlap = Overlap()
        self._commits_aside = False
        self._aside_rests_until = 0.0
        self._recalled = False
        self._out_of_step = False

    @property
    def name(self) -> str:
        return self._heartbeat.name

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    @property
    def _room(self) -> int:
        return self._concurrency - len(self._active) - self._starting

    @property
    def _holds_nothing(self) -> bool:
        return not (self._active or self._starting or self._unacknowledged)

    # Called by runs and by the heartbeat.

    @cached_property
    def chunks(self) -> ChunkWriter:
        writer = ChunkWriter(self.connections.db)
        self.spawn(writer.run())
        return writer

    def store(self, write: StepWrite) -> asyncio.Future[StepState | None]:
        """Cancelling the future does not take the write back."""
        stored: asyncio.Future[StepState | None] = asyncio.get_running_loop().create_future()
        self._queue.append(Write(write, stored))
        self._wake.set()
        return stored

    def finish(self, run: Run, outcome: Finished | Unfinished | None) -> None:
        token = run.claim.token
        del self._active[token]
        self._suspects.discard(token)
        if outcome:
            self._unacknowledged.add(token)
            self._queue.append(Ending(outcome, run))
        self._wake.set()

    def recall(self, evicted: bool) -> None:
        self._recalled = True
        self._out_of_step |= evicted
        self._wake.set()

    def run_of(self, task: asyncio.Task[Any] | None) -> Run | None:
        return next((run for run in list(self._active.values()) if task and run.task is task), None)

    def new_session(self, token: int) -> "Session":
        from postbus._engine.session import Session, Sessions  # SQLAlchemy is slow to import

        if self._sessions is None:
            self._sessions = Sessions(self.connections.dsn, self._max_sessions)
        return Session(self._sessions, token, lambda: self.connection_era)

    async def end_transactions(self, token: int) -> None:
        await self.connections.db.fetch("SELECT postbus._end_transactions(NULL, $1)", [token])

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=contextvars.Context())  # not that of the handler at hand
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Called by the service around it.

    def look(self, share: int | None = None) -> None:
        if not self.is_full:
            self._claims.hear(share)
            self._wake.set()

    def drain(self) -> None:
        self.draining = True
        self._wake.set()

    def hand_back(self) -> None:
        self.drain()
        for run in list(self._active.values()):
            run.interrupt("release")

    async def take_turns(self) -> None:
        """Returns once it is draining and holds nothing."""
        await self._heartbeat.start()
        log.info("Worker %s hosts %s.", self.name, ", ".join(self.handles) or "no agents")
        self.connections.listener.add(self.lots.hear)
        loop = asyncio.get_running_loop()
        while not (self.draining and self._holds_nothing):
            self._wake.clear()
            pause = await self._step()
            if self._holds_nothing:
                self.quiet.set()
                if self.draining:
                    break
            else:
                self.quiet.clear()
            if pause == _AT_ONCE:
                continue
            if self._queue or pause <= 0:
                await asyncio.sleep(0)  # lets the new handlers start, and the quick ones join this commit
            else:
                timer = loop.call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    async def close(self) -> None:
        self.hand_back()
        self.connections.listener.remove(self.lots.hear)
        self.lots.close()
        for task in self._tasks:
            task.cancel()
        self._line.close()
        try:
            await self.connections.db.fetch_once("SELECT postbus._remove_worker($1, NULL)", self.name, deadline=3)
        except (PostbusError, asyncpg.PostgresError) as error:
            log.warning("Worker %s could not sign off, so a sweeper will evict it. %s", self.name, error)
        finally:
            self._heartbeat.stop()
        if self._sessions:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sessions.engine.dispose(), 2)

    # The loop's parts.

    async def _step(self) -> float:
        """Returns how long the loop may rest."""
        try:
            if self._out_of_step:
                await retrying_transient(None)(self._resync)
            if self._recalled:
                await self._check_held()
            return await self._turn()
        except (DatabaseUnavailable, Evicted) as error:
            log.warning("%s Reconnecting.", error)
            self._out_of_step = True
            self.connection_era += 1
            if isinstance(error, NoAnswer):  # their connections are likely as silent, and have no deadline
                for run in list(self._active.values()):
                    run.cut_session()
            return 0.05
        except asyncpg.PostgresError as error:
            if not is_transient(error):
                raise
            self._recalled = True
            return 0.05

    async def _turn(self) -> float:
        want = 0 if self.draining else max(min(self._room, self._claim_size), 0)
        is_left = want and self._claims.has_backlog and self._leaves_endings_aside()
        batch = take_batch(self._queue, self._overlap.sending(0 if is_left else len(self._queue)))
        share = self._claims.take_share()
        if batch.items:  # a worker that has just finished something takes what it can
            share = None
        want = min(want, share or want)
        if not batch.items and not want:
            return POLL
        claim = self._claims.arguments(want, bool(self._suspects))
        try:
            rows = await self._line.fetch_once(
                _TURN, self.name, self._epoch, *batch.arguments(), *claim, deadline=deadline_for(batch.weight)
            )
        except (DatabaseUnavailable, Evicted):
            self._queue.extendleft(reversed(batch.items))
            raise
        except (asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            if not batch.items and not is_transient(error):
                raise
            for item in batch.items:
                self.spawn(self._commit_alone(item))
            return 0.01

        notes = CommitNotes.of(rows.pop())
        self._acknowledge(batch, notes)
        claimed = [Claimed._make(row[:-1]) for row in rows]
        self._starting += len(claimed)
        self._suspects.update([claim.token for claim in claimed if claim.crashes >= _SUSPECT_CRASHES])
        pause = self._claims.note(claimed, want, share, notes) if want else POLL
        has_room = not self.is_full
        has_more = self._overlap.answered(len(self._queue)) or (has_room and want and self._claims.has_backlog)
        # Only a turn may come before the new runs exist: the loop's other parts must know all that it holds.
        if has_more and not (self._recalled or self._out_of_step or self.draining):
            asyncio.get_running_loop().call_soon(self._start, claimed)
            return _AT_ONCE
        self._start(claimed)
        return pause if has_room else POLL

    def _start(self, claimed: list[Claimed]) -> None:
        loop = asyncio.get_running_loop()
        for claim in claimed:
            run = self._active[claim.token] = Run(self, self.declared[claim.agent], claim)
            self._starting -= 1
            if self.draining:
                run.interrupt("release")
            run.start(loop)
        if claimed and self._active:
            loop.call_soon(self._watch_timeouts, [claim.token for claim in claimed])

    def _watch_timeouts(self, tokens: list[int]) -> None:
        """After their first stretch, so that a handler that never has to wait costs no timer."""
        for token in tokens:
            if run := self._active.get(token):
                run.watch_timeout()

    def _acknowledge(self, batch: Batch, notes: CommitNotes | None) -> None:
        if notes:
            for token in notes.refused or ():
                if run := self._active.get(token):
                    run.interrupt("release")
            if notes.paused:  # before their next step can begin
                for run in self._active.values():
                    if run.claim.task_id in notes.paused:
                        run.journal.yield_at_rest()
        batch.acknowledge_writes(notes)
        self._unacknowledged.difference_update(batch.ended)

    def _leaves_endings_aside(self) -> bool:
        """Under a backlog a second connection commits, so that claims need not wait for it, unless it falls behind."""
        if monotonic() < self._aside_rests_until:
            return False
        if not self._commits_aside:
            self._commits_aside = True
            self.spawn(self._keep_committing_aside())
        return WORTH_A_COMMIT <= len(self._queue) == count_stepless_endings(self._queue) <= self._concurrency

    async def _keep_committing_aside(self) -> None:
        while self._claims.has_backlog and (count := count_stepless_endings(self._queue)) >= WORTH_A_COMMIT:
            batch = take_batch(self._queue, count)
            try:
                self._acknowledge(batch, await self._commit_aside(batch))
            except Exception:  # the turns meet the same trouble, and deal with it
                self._queue.extendleft(reversed(batch.items))
                self._aside_rests_until = monotonic() + POLL
                break
            finally:
                self._wake.set()
        self._commits_aside = False

    async def _commit_aside(self, batch: Batch) -> CommitNotes:
        db = self.connections.db
        if len(batch.plain_ids) == len(batch.items):
            await db.fetch_once(_FINISH_PLAIN, self.name, batch.plain_ids, batch.ended)
            return CommitNotes()
        arguments = (self.name, self._epoch, *batch.arguments(), *NO_CLAIM)
        return CommitNotes.of((await db.fetch_once(_TURN, *arguments, deadline=deadline_for(batch.weight)))[0])

    async def _commit_alone(self, item: Write | Ending) -> None:
        """After its batch failed. An item that is blocked waits here, and one that is bad fails here."""
        name = self.name

        async def attempt() -> CommitNotes:
            batch = Batch([item])
            arguments = (name, None, *batch.arguments(), *NO_CLAIM)
            rows = await self.connections.db.fetch_once(_TURN, *arguments, deadline=deadline_for(batch.weight))
            return CommitNotes.of(rows[0])

        notes: CommitNotes | None = None
        while notes is None:
            try:
                notes = await retrying_transient(None)(attempt)
            except Evicted:
                if run := self._active.get(item.row.token):
                    run.interrupt("release")
                break
            except Exception as error:
                if isinstance(item, Write):
                    if not item.stored.done():
                        item.stored.set_exception(error)
                    return
                if isinstance(item.row, Finished):
                    item = Ending(item.run.failure(error), item.run)
                else:
                    log.error("The failure of message %r cannot be stored: %s", item.run.claim.message_id, error)
                    await asyncio.sleep(5)
        self._acknowledge(Batch([item]), notes)
        self._wake.set()

    async def _resync(self) -> None:
        known = [*self._active, *self._unacknowledged]
        self._epoch += 1
        ((alive,),) = await self._line.fetch_once(
            "SELECT postbus._reconnect_worker($1, $2, $3)", self.name, self._epoch, known
        )
        if not alive:
            log.warning("Worker %s was evicted, and others have its deliveries. It joins again.", self.name)
            for run in list(self._active.values()):
                run.interrupt("release")
            self._heartbeat.stop()
            self._heartbeat = Heartbeat(self)
            await self._heartbeat.start()
            self._epoch = 0
        self._out_of_step, self._recalled = False, True

    async def _check_held(self) -> None:
        """Between turns, so that no claim of ours is in flight and missing from the answer."""
        self._recalled = False
        if not self._active:
            return
        held = {token: paused for token, paused in await self._line.fetch_once(_HELD, self.name)}  # noqa: C416
        for token, run in list(self._active.items()):
            if token not in held:
                run.interrupt("release")
            elif held[token]:
                run.journal.yield_at_rest()
