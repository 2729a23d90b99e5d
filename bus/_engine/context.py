"""What a handler knows about its delivery, and what it can do."""

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from postbus._db.statements import Statements
from postbus._engine.asks import Ask
from postbus._engine.blocking import BlockingContext, on_loop
from postbus._engine.context_base import ContextBase, time_left
from postbus._engine.history import history_of
from postbus._engine.joins import Join, JoinedTasks, listed_ids
from postbus._engine.names import old_digest, step_key
from postbus._engine.retrace import sites
from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.signals import APPROVE
from postbus._engine.steps import Step, decode
from postbus._engine.undoing import Undoing
from postbus._engine.values import BranchRandom
from postbus._engine.waits import WaitTimedOut
from postbus._model import addressing, charges, checks, origins, outcomes
from postbus._model.addressing import M, Recipient, encoded
from postbus._model.checks import Duration
from postbus._model.codec import decode_untyped, encode_plain
from postbus._model.errors import InvalidInput, Reject, no_such_task
from postbus._model.message import DeliveryFailed, Message
from postbus._model.policies import Budget, Retry
from postbus._model.questions import Approval, Shown

if TYPE_CHECKING:
    import asyncpg
    from sqlalchemy.ext.asyncio import AsyncSession

T = TypeVar("T")
sql = Statements(__file__)


class _StepOptions(TypedDict, total=False):
    once: bool
    check: Callable[..., Any] | None
    retry: Retry | None
    timeout: Duration | None
    was: str | Sequence[str]
    undo: Message | None


class Context(ContextBase):
    """A handler's second argument. The bus makes one for each attempt.

    What a handler publishes, its state, the task's outcome and its SQL commit together when it returns,
    or not at all. Steps and waits commit as they finish.
    """

    @property
    def message_id(self) -> str:
        return self._claim.message_id

    @property
    def task_id(self) -> str | None:
        return self._claim.task_id

    @property
    def tenant(self) -> str | None:
        """Whose work this is. All that the handler publishes or starts inherits it."""
        return self._claim.tenant or None

    @property
    def topic(self) -> str:
        return self._claim.topic

    @property
    def agent(self) -> str:
        return self._claim.agent

    @property
    def key(self) -> str:
        """The key of this agent instance."""
        return self._claim.key

    @property
    def sender(self) -> str | None:
        """The agent that published the message: "postbus" for the bus's own events, None from outside."""
        return self._claim.sender

    @property
    def attempt(self) -> int:
        """Counts from 1. A crash, a deploy or a wait uses none, and a replay starts the count again."""
        return self._claim.attempts + 1

    @property
    def undoing(self) -> Undoing | None:
        """In the handler of an `undo=` message, the step that it makes up for. Elsewhere None."""
        return self._run.undoing

    def publish(
        self,
        message: Message,
        *,
        topic: str | None = None,
        key: str | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        tenant: str | None = None,
    ) -> None:
        """Buffers a message for its subscribers, except this mailbox."""
        self._buffer(self._addressed(message, key, topic=topic, delay=delay, priority=priority, tenant=tenant))

    def send(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        tenant: str | None = None,
    ) -> None:
        """Buffers a message for one agent, whatever its subscriptions."""
        self._buffer(self._addressed(message, key, to=to, delay=delay, priority=priority, tenant=tenant))

    def start(
        self,
        message: Message,
        *,
        to: Recipient | None = None,
        topic: str | None = None,
        key: str | None = None,
        task_id: str | None = None,
        deadline: Duration | datetime | None = None,
        budget: Budget | None = None,
        priority: int | None = None,
        detached: bool = False,
        tenant: str | None = None,
    ) -> str:
        """Buffers the first message of a child task. Returns the task's id, which is the same in every run.

        A child spends from this task's budget, and this task's deadline, pause, cancel and failure reach it.

        to        the one agent that gets the message. The task completes with what its handler returns.
        detached  makes it a task of its own. So is one that is started after this task's end, as on TaskTimedOut.
        tenant    lets a handler that has no tenant start a detached task for one
        """
        content, chosen_id = encoded(message), task_id
        if task_id is None:
            address = topic if to is None else f"to:{addressing.agent_name(to)}"
            if tenant not in (None, self.tenant):
                address = f"{address}:tenant:{tenant}"
            task_id = self._new_task_id(message, content, address, key)
        row = addressing.starting(
            content,
            parent=outcomes.parent_of_new_task(self._claim, self._effects.outcome, detached),
            to=to,
            topic=topic,
            key=self._claim.message_key if key is None else key,
            task_id=task_id,
            deadline=deadline,
            budget=budget,
            priority=priority,
            tenant=tenant,
        )
        row = origins.for_id(chosen_id, row, message, inherits_key=key is None)
        self._buffer(self._descendant(row, message))
        return task_id

    @overload
    async def result(self, task_id: str, *, returns: type[T], timeout: Duration | None = ...) -> T: ...
    @overload
    async def result(self, task_id: str, *, returns: Any = ..., timeout: Duration | None = ...) -> Any: ...
    async def result(self, task_id: str, *, returns: Any = None, timeout: Duration | None = None) -> Any:
        """Flushes, waits for that task, and returns its result. Raises TaskFailed, or TimeoutError."""
        joined = await self._join(Join("result", listed_ids([task_id]), None, time_left("timeout", timeout), returns))
        if joined.pending:
            raise WaitTimedOut(f"Task {task_id!r} did not end in time.")
        if joined.failures:
            raise joined.failures[task_id]
        return joined.results[task_id]

    @overload
    async def join(
        self, task_ids: Iterable[str], *, returns: type[T], timeout: Duration | None = ..., at_least: int | None = ...
    ) -> JoinedTasks[T]: ...
    @overload
    async def join(
        self, task_ids: Iterable[str], *, returns: Any = ..., timeout: Duration | None = ..., at_least: int | None = ...
    ) -> JoinedTasks[Any]: ...
    async def join(
        self,
        task_ids: Iterable[str],
        *,
        returns: Any = None,
        timeout: Duration | None = None,
        at_least: int | None = None,
    ) -> JoinedTasks[Any]:
        """Flushes, and waits until all the tasks have ended, `at_least` have completed, or the time is up.

        Those that are still `pending` run on, unless you cancel them.
        """
        enough = None if at_least is None else checks.whole("at_least", at_least, 0, 2**31 - 1)
        return await self._join(Join("join", listed_ids(task_ids), enough, time_left("timeout", timeout), returns))

    async def cancel(self, task_id: str) -> bool:
        """Flushes, and cancels that task and its descendants, as a step. False if there was nothing to stop."""
        checks.text("task_id", task_id)
        await self._flush_first(await self._enter("cancel", in_step=True))
        return await self.step(self._names.by_order(f"cancel:{task_id[:200]}"), self._cancel_task, task_id)

    def complete(self, result: Any = None) -> None:
        """Ends the task with a result: plain JSON, which may hold pydantic models. The first outcome wins."""
        remedy = "Convert it, or put it in a pydantic model."
        self._end("completed", encode_plain("The task's result", result, remedy=remedy, models=True))

    def fail(self, reason: str) -> None:
        """Ends the task as failed. The handler itself succeeds, and its effects commit."""
        self._end("failed", checks.storable(str(reason), 100_000))

    def spend(
        self,
        *,
        tokens: int = 0,
        cost: Decimal | float | None = None,
        model: str | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
        answered_as: str | None = None,
    ) -> None:
        """Counts against the task's budget, and is a row of `postbus.spending`, even if this attempt fails.

        Call it inside the step that spends: code outside a step runs again after a wait, and counts again.
        A call of a `model` costs what `bus.set_price` states, or else `cost`. With neither, a cost budget pauses.
        `answered_as` is the server's own name for the model. A price that is stated for it goes first.
        """
        if not self._run.interrupted:
            self._open_effects("spend", in_step=True)
        if charge := charges.checked(tokens, cost, model, input_tokens, output_tokens, answered_as):
            step = self._branch().scope.step
            self._run.spend(charge._replace(step=step.name) if step else charge)

    async def session(self) -> "AsyncSession":
        """A session whose work commits with the handler. It holds a connection from now until then."""
        self._open_effects("session")
        return await self._run.session()

    async def fetch(self, sql: str, *args: Any) -> list["asyncpg.Record"]:
        """Runs one statement, with $1 parameters, on a shared connection. Unlike the session, it allows waits.

        It only reads, except inside a step. There a write commits at once, and is repeated if the step is. A run that
        has lost its delivery writes nothing, and is cancelled.
        """
        self._open_effects("fetch", in_step=True)
        return await self._run.fetch(sql, args, may_write=self._branch().scope.step is not None)

    async def history(self, kind: type[M]) -> list[M]:
        """The messages of that class that this mailbox handled before this one, in that order."""
        self._open_effects("history", in_step=True)
        return await history_of(self._claim, self._run, kind)

    async def replay(self, failure: DeliveryFailed, *, out_of_order: bool = False) -> bool:
        """Runs that dead letter again with its stored steps. It acts at once, as a step.

        Returns False if the dead letter stays: its task has ended, or newer messages have gone ahead in its per-key
        mailbox and `out_of_order` is not set.
        """
        self._open_effects("replay")
        if not isinstance(failure, DeliveryFailed):
            raise Reject(f"ctx.replay takes a DeliveryFailed, not a {type(failure).__name__}.")
        delivery = (failure.message_id, failure.agent, failure.key)
        name = f"replay:{old_digest(delivery)}"
        # Revision 0002 stored null.
        return await self.step(name, self._run.replay, *delivery, out_of_order, returns=bool | None) is not False

    def stream(self, text: str, *, name: str | None = None, restart: bool = False) -> None:
        """Shows text to whoever follows `task.stream()`, while the handler runs. It is a preview, and not kept.

        `name` tells one handler's texts apart, and is by default the running step's. With `restart`, the text so far
        is void, and this or the next replaces it.
        """
        if not isinstance(text, str):
            raise InvalidInput(f"ctx.stream takes text, not a {type(text).__name__}. Convert it, as with json.dumps.")
        name = (self._branch().scope.name or "") if name is None else checks.text("A stream's name", name)
        if restart:
            self._run.restart_stream(name)
        if text and self.task_id is not None and not self._effects.closed:
            self._run.stream(name, text)

    def progress(self, value: Any) -> None:
        """Shows how far the task has come, in `tasks.progress` and `task.events()`. It never blocks.

        The value is plain JSON, which may hold pydantic models, of 16 KiB at most. It does not wait for the handler's
        commit. While a handler retraces its stored steps, its calls are passed over.
        """
        self._require_task("progress")
        text = encode_plain("The progress", value, remedy="Convert it, or put it in a pydantic model.", models=True)
        outcomes.check_progress(text)
        if not self._effects.closed:
            self._run.progress(text, self._branch().scope)

    async def flush(self, *, name: str | None = None) -> None:
        """Commits the buffered messages now. A later run does not send them again.

        It knows them by the fields that you set. Pass `name` if those vary between runs.
        """
        branch, old_name = await self._enter("flush"), None
        if name is None and self._run.journal.record.has_old_entries:
            sent = [(r.task_id, r.topic, r.key, r.type, r.payload, r.recipient) for r in self._effects.messages]
            old_name = self._names.by_order("flush" if branch is self._root else f"flush:{old_digest(sent)}")
        await self._flushes.flush(branch, name, self._site(), old_name)

    @overload
    async def step(
        self, name: str, function: Callable[..., Awaitable[T]], *args: Any, **options: Unpack[_StepOptions]
    ) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[..., T], *args: Any, **options: Unpack[_StepOptions]) -> T: ...
    @overload
    async def step(
        self, name: str, function: Callable[..., Any], *args: Any, returns: Any, **options: Unpack[_StepOptions]
    ) -> Any: ...
    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        returns: Any = None,
        once: bool = False,
        check: Callable[..., Any] | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        was: str | Sequence[str] = (),
        undo: Message | None = None,
    ) -> Any:
        """Runs `function(*args)` and stores the result, which any later run of this delivery gets instead.

        An error is stored too, once the handler goes on to anything durable. The function must change neither
        `self.state` nor its arguments.

        once     for a function that is unsafe to repeat. Its start is stored first, and a step that began but has
                 no result is a dead letter, "outcome unknown". Without it, a crash before the commit runs it again.
        check    `check(*args)` settles an unknown outcome: it returns the result, or None to have the function run
        retry    attempts of its own, before the handler sees the error
        timeout  a limit for each attempt, which then raises TimeoutError
        was      the name, or names, that earlier code gave this step. A job under way keeps the old name's key.
        undo     stored before the step begins, and published if the task is cancelled, times out or fails
        """
        branch = self._branch()
        if self._effects.closed or branch.scope.is_superseded:
            await self._enter("step", in_step=True)
        seconds = None if timeout is None else checks.seconds("timeout", timeout) or 1e-9
        formers = (was,) if isinstance(was, str) else tuple(was)
        step = Step(name, function, args, returns, once, check, retry, seconds, formers)
        if undo is not None:
            self._require_task("step(undo=...)")
            if not isinstance(undo, Message):
                raise Reject(
                    f"Step {name!r} has undo={undo!r:.80}. Pass an instance of a postbus.Message subclass, and undo "
                    "the step in that message's handler."
                )
            step.undo = self._addressed(undo, None)
        return await self._steps.run(branch, step)

    def now(self) -> datetime:
        """The time by the database's clock, in UTC. It is stored, so this call gives the same in every run."""
        self._open_effects("now", in_step=True)
        return on_loop(self._loop, lambda: self._values.now(self._branch(), self._site()))

    def uuid(self) -> UUID:
        """A random id. It is stored, so this call gives the same in every run."""
        self._open_effects("uuid", in_step=True)
        return on_loop(self._loop, lambda: self._values.uuid(self._branch(), self._site()))

    @property
    def random(self) -> random.Random:
        """Gives the same numbers in every run: in each asyncio task, each statement that uses it has a stored seed."""
        site = sites.call_site()

        def generator() -> random.Random:
            own = self._branch().generator or self._branch().generators.get(site)
            return own or on_loop(self._loop, lambda: self._values.generator(self._branch(), site))

        return BranchRandom(generator, self._branch)

    def idempotency_key(self, step: str) -> str:
        """A key for outside APIs that is the same in every run of that step of this delivery."""
        # A step begun before a payload was corrected keeps its key.
        claim, name = self._claim, checks.text("A step's name", step)
        self._steps.has_given_a_key = True
        name = self._steps.renaming.for_key(name)
        stored = self._run.journal.record.by_name.get(name)
        return step_key((stored and stored.message_id) or claim.message_id, claim.agent, claim.key, name)

    @overload
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = ...,
        timeout: Duration | None = ...,
        returns: type[T],
        name: str | None = ...,
    ) -> T: ...
    @overload
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = ...,
        timeout: Duration | None = ...,
        returns: Any = ...,
        name: str | None = ...,
    ) -> Any: ...
    async def ask(
        self,
        message: Message,
        *,
        to: Recipient,
        key: str | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        name: str | None = None,
    ) -> Any:
        """Sends a request once, and returns what its handler returned.

        Raises TimeoutError, or AskFailed if the request becomes a dead letter, would wait in a cycle, or names an
        agent that no bus has declared.
        """
        branch, seconds = await self._enter("ask", in_step=True), time_left("timeout", timeout)
        request = self._addressed(message, key, to=to)._replace(wants_reply=True)
        ask = Ask(request, message, to, name, seconds, returns)
        return await ask.reply(self._waits, branch, self._site(), self._why_not_wait("ask"), self._run.agents)

    async def sleep(self, duration: Duration, *, name: str | None = None) -> None:
        """A timer that outlives the worker. Once begun, its end stands, whatever a later run passes."""
        branch, seconds = await self._enter("sleep", in_step=True), time_left("duration", duration)
        if seconds is None:
            raise InvalidInput("duration is None; pass seconds or a timedelta.")
        await self._waits.wait(
            branch,
            Entry(name or "", "sleep", None, f"{seconds:g}", self._site()),
            old_stem=(lambda: f"sleep:{seconds:g}") if name is None else None,
            refusal=self._why_not_wait("sleep"),
            timeout=seconds,
        )

    @overload
    async def wait_for(
        self, name: str, *, timeout: Duration | None = ..., returns: type[T], prompt: str | None = ...
    ) -> T: ...
    @overload
    async def wait_for(
        self, name: str, *, timeout: Duration | None = ..., returns: Any = ..., prompt: str | None = ...
    ) -> Any: ...
    async def wait_for(
        self, name: str, *, timeout: Duration | None = None, returns: Any = None, prompt: str | None = None
    ) -> Any:
        """Takes the answer to this wait, or the task's oldest signal of that name. Raises TimeoutError.

        returns  the value's type. An answer that does not fit is refused, and such a signal is set aside.
        prompt   what to show the person
        """
        wait = await self._signal_wait("wait_for", timeout, has_prompt=prompt is not None)
        signal = await wait.outcome(name, returns, shown=None if prompt is None else Shown.of(prompt))
        if signal.result is None:
            raise WaitTimedOut(f"No signal {name!r} came in time.")
        return decode(signal.name, returns, signal.result, decode_untyped)

    async def approve(self, question: str, *, details: Any = None, timeout: Duration | None = None) -> Approval:
        """Asks a person, who sees `details` as JSON. The result is true only if they approve within `timeout`."""
        if not (isinstance(question, str) and question.strip()):
            raise Reject("ctx.approve needs a question, as text. Put data in details=.")
        wait = await self._signal_wait("approve", timeout)
        shown = Shown.of(question, details)
        return await wait.approval(f"approval:{self.idempotency_key(shown.digest)[:12]}", shown, APPROVE)

    @property
    def blocking(self) -> BlockingContext:
        """The awaitable methods, for a handler that is a plain `def`."""
        return BlockingContext(self)

    async def _join(self, join: Join) -> JoinedTasks[Any]:
        branch = await self._enter(join.method, in_step=True)
        await self._flush_first(branch)
        return await join.outcome(self._waits, branch, self._site(), self._why_not_wait(join.method))

    async def _flush_first(self, branch: Branch) -> None:
        """Another branch may be flushing the start of the task in question."""
        while True:
            if self._effects.messages and branch.scope.name is None:
                await self.flush()
            elif not await self._flushes.wait_for_others():
                return

    async def _cancel_task(self, task_id: str) -> bool:
        arguments = task_id, self.agent, self._claim.tenant
        ((changed,),) = await self._run.fetch(sql.cancel_task, arguments, may_write=True)
        if changed is None and not self._run.is_halted:  # the halt may have kept the task from being started
            raise Reject(str(no_such_task(task_id)))
        return bool(changed)
