"""One run of a framework's handler, as the adapter writes through it."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from postbus._db.database import LONG_DEADLINE
from postbus._db.statements import Statements
from postbus._db.watcher import Watcher
from postbus._engine import tracing
from postbus._engine.context import Context
from postbus._engine.hosting.sections import Call, Sections
from postbus._engine.retrace import blocks
from postbus._engine.run import Run
from postbus._engine.worker import Worker
from postbus._model import addressing, outcomes
from postbus._model.addressing import start_id
from postbus._model.errors import AskFailed
from postbus._model.rows import NOT_STORED, MessageRow, StepState, StepWrite

sql = Statements(__file__)

_FLUSH_DELAY = 0.1  # how long a handler's messages wait for it to end, and so to commit with its state


class RecordedMessage(NamedTuple):
    """A message that a handler passed around in memory. One with a recipient is a request."""

    id: str
    type: str
    topic: str
    recipient: str | None
    caused_by: str
    sender: str
    payload: str


class RecordedHandling(NamedTuple):
    message_id: str
    agent: str
    elapsed: float


class HostedRun:
    """Unlike `ctx`, it waits in memory and never suspends: a framework's handlers are not written to run twice."""

    sections: Sections

    def __init__(self, ctx: Context, worker: Worker, signals: Watcher) -> None:
        self._run = cast(Run, ctx._run)
        self._claim = claim = self._run.claim
        if claim.mailbox is None:  # a team, whose later runs leave out its finished turns
            self._run.forgo_clean_up()
        self.ctx = ctx
        self.delivery_id = claim.id
        self.number = claim.runs  # counts the delivery's runs from 1
        self.message_type = claim.type
        self.wants_reply = claim.wants_reply
        self.opens_task = claim.message_id == start_id(claim.task_id)
        self.replays = 0  # how often the message has failed and been replayed, as the adapter counts it
        self.lending_slot = worker.lending_slot  # a handler that waits for another must leave room for it
        self._connections = worker.connections
        self._db = worker.connections.db
        self._signals = signals
        self._unsent: list[MessageRow] = []
        self._publishes: list[StepWrite] = []  # the entries of those messages
        self._size = 0
        self._flushes: list[asyncio.Future[Any]] = []
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, version: str) -> None:
        """Comes before any section, and after `inherit_steps` and any change to `replays`.

        The code version is that of the one agent, so that it does not depend on what else a process hosts.
        """
        journal = self._run.journal
        journal.version = journal.record.version = version
        for entry in journal.record.within(None):  # the run's own writes, which no section retraces
            entry.is_forgone = True
        self.sections = Sections(self.ctx, self.replays)

    @property
    def is_rerun(self) -> bool:
        return self.number > 1 or self.replays > 0

    @property
    def is_interrupted(self) -> bool:
        """Whether the run has lost its claim or is being handed back, and so can commit nothing more."""
        return self._run.interrupted is not None

    @property
    def is_halted(self) -> bool:
        return self._run.is_halted

    async def cleans_up_unstored(self) -> bool:
        """Whether the caller is in a clean-up of a team that a halt has withdrawn. No later run will make its call."""
        if self._claim.mailbox is not None or not self.is_interrupted:
            return False
        is_in_one = blocks.block_of(blocks.spots(sys._getframe()))
        return bool(is_in_one and await self._run.task_is_stopped())

    @property
    def has_ended(self) -> bool:
        return self._run.effects.closed

    async def failures(self) -> int:
        """Counts the delivery's failed runs, leaving crashes out."""
        return int(await self._db.value(sql.count_failures, self.delivery_id)) if self.number > 1 else 0

    def claim_check(self) -> Callable[[], Awaitable[bool]]:
        """Tells later whether the run has yet to commit or give up its claim. It keeps no hold on the run."""
        return partial(self._db.value, sql.is_claimed, self.delivery_id, self._claim.token)

    def hand_back(self) -> None:
        self._run.interrupt("release")

    def complete(self, result: str) -> None:
        self.ctx._end("completed", result)

    def propose_outcome(self, outcome: Literal["completed", "failed"], result: str | None) -> None:
        """The task takes this outcome, with its result or reason, once it has nothing left to handle."""
        self._run.effects.outcome, self._run.effects.result = f"idle:{outcome}", result

    async def wait_unless_ended(self, work: asyncio.Task[Any]) -> None:
        """Waits, with its slot lent, until the work is done or the handler has ended."""
        if self._run.task:
            with self.lending_slot():
                await asyncio.wait([work, self._run.task], return_when=asyncio.FIRST_COMPLETED)

    # Messages.

    def descendant(self, type_name: str, payload: str, topic: str, **address: Any) -> MessageRow:
        """A message that this run's message caused. The address has its `key`, and may have `to` and `id`."""
        row = addressing.addressed((type_name, payload), task_id=self._claim.task_id, topic=topic, **address)
        return outcomes.descendant(row, self._claim, None, tracing.created(row, self._claim))

    def send(self, row: MessageRow) -> None:
        """The message commits with the handler or, if the handler runs on, a moment later."""
        self._size = addressing.grown(self._size, row)
        self._unsent.append(row)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_DELAY, self._begin_flush)

    async def publish(self, call: Call, make: Callable[[str], list[MessageRow]]) -> list[MessageRow]:
        """Sends the rows of a section's message. `make` derives their ids from the text that it is given."""
        identity, write = await self.sections.publish(call)
        for row in (rows := make(identity)):
            self.send(row)
        if write:
            self._publishes.append(write)
        return rows

    async def flush(self) -> None:
        """Commits what was sent. Give a message the same id in every run, and a repeat sends nothing twice."""
        self._begin_flush()
        await self._flushed()

    async def finish(self) -> None:
        """The host calls this after the handler. What is unsent goes to the handler's own commit."""
        rows = self._take_unsent()
        await self._flushed()
        self._run.effects.messages += rows

    async def ask(self, request: MessageRow, callers: Collection[int] = ()) -> str:
        """Sends the request once, and returns its reply. Raises AskFailed.

        `callers` are the deliveries that wait for this one. If this one is among them, it is serving a call back.
        """
        id, name = request.message_id, f"ask:{request.type}:{request.message_id}"
        messages: list[MessageRow] | None = [request]
        pause = 0.5
        try:
            # Each write looks for the answer, and for a cycle.
            while state := await self._write(name, "ask", "waiting", awaits=id, messages=messages, seen=self._seen()):
                if state.status != "waiting":
                    break
                try:
                    async with asyncio.timeout(pause):
                        await self._connections.answer(id)
                except TimeoutError:
                    if self.delivery_id in callers:
                        await self._db.fetch(sql.break_cycle, callers, id)
                messages, pause = None, min(pause * 2, 10)
        except asyncio.CancelledError:
            if not self.has_ended:
                self._write(name, "ask", "abandoned", awaits=id).cancel()
            raise
        if state and state.status == NOT_STORED and (reply := (await self.replies([id])).get(id)):
            return reply  # its task is halted, and the handler is on its way to a clean-up
        if state is None or state.result is None:
            raise AskFailed(state and state.error)
        return state.result

    async def replies(self, request_ids: list[str]) -> dict[str, str]:
        """The replies that those requests have, by id."""
        return {row["message_id"]: row["reply"] for row in await self._db.fetch(sql.replies, request_ids)}

    # Signals of the task, between running handlers in any processes. They are read, and never taken.

    async def signal(self, name: str, value: str, *, id: str) -> None:
        """Sends nothing once the run has lost its claim."""
        await self._db.fetch(sql.send_signal_if_claimed, self.delivery_id, self._claim.token, name, value, id)

    async def signals(self, name: str, *, at_least: int) -> list[str]:
        """All the values of that name, once there are that many."""
        return list((await self._signals.wait(json.dumps([self._claim.task_id, name, at_least])))["found"])

    async def has_ended_without_signal(self, delivery_id: int, name: str) -> bool:
        """Whether another delivery is finished or dead, while the task has no signal of that name."""
        return bool(await self._db.value(sql.has_ended_without_signal, delivery_id, self._claim.task_id, name))

    # Steps.

    async def step_results(self, kind: str) -> list[str]:
        """The results that earlier runs stored in steps of that kind, in order."""
        if not self.is_rerun:
            return []
        rows = await self._db.fetch(sql.step_results, self.delivery_id, kind, deadline=LONG_DEADLINE)
        return [row["result"] for row in rows]

    async def store_step(self, name: str, result: str) -> None:
        """A step that an earlier run stored keeps its result."""
        if name not in self._run.journal.record.by_name:
            await self._write(name, "step", "done", result=result)

    async def record(
        self,
        name: str,
        kind: str,
        result: str,
        elapsed: float,
        messages: list[RecordedMessage],
        handlings: list[RecordedHandling],
    ) -> None:
        """Stores a step, and in its commit puts the messages in the outbox and the handlings in the inbox.

        The messages are there for people to read, and are delivered to nobody. `kind` is the adapter's own word.
        """
        rows = [
            MessageRow(m.id, None, m.topic, self._claim.key, m.type, m.payload, m.recipient)._replace(
                sender=m.sender, caused_by=m.caused_by, wants_reply=m.recipient is not None
            )
            for m in messages
        ]
        handled = json.dumps([handling._asdict() for handling in handlings])
        fields = {"result": result, "elapsed": elapsed, "messages": rows, "awaits": handled}
        await self._write(name, kind, "recorded", seen=self._seen(), **fields)

    async def inherit_steps(self, delivery_id: int, *, excused: bool) -> None:
        """Takes over the stored calls of a finished delivery that this one repeats. `excused` ones stop no run."""
        await self._db.fetch(sql.inherit_steps, delivery_id, self.delivery_id, self._claim.message_id, excused)
        await self._run.load_journal()

    def _seen(self) -> int:
        """A place in the run's order, by which a replay from a step knows what came after it."""
        return next(self._run.journal.record.numbers)

    def _write(self, name: str, kind: str, status: str, **fields: Any) -> asyncio.Future[StepState | None]:
        """Writes commit in the order of these calls."""
        own = self.delivery_id, self._claim.token, name, kind, status
        return self._run.store(StepWrite(*own, version=self._run.journal.version, **fields))

    def _begin_flush(self) -> None:
        if (rows := self._take_unsent()) and not self.is_interrupted:
            self._flushes += map(self._run.store, self._publishes)
            self._publishes = []
            digest = hashlib.sha256("".join(row.message_id for row in rows).encode()).hexdigest()[:12]
            self._flushes.append(self._write(f"flush:{digest}", "flush", "done", messages=rows))

    async def _flushed(self) -> None:
        while self._flushes:
            flush = self._flushes[0]
            await asyncio.shield(flush)
            with suppress(ValueError):  # another branch was first
                self._flushes.remove(flush)

    def _take_unsent(self) -> list[MessageRow]:
        if self._timer:
            self._timer.cancel()
        rows, self._unsent, self._size, self._timer = self._unsent, [], 0, None
        return rows
