"""A handle on one task."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar, overload

from postbus._db import callers
from postbus._db.database import Database
from postbus._engine.connections import Connections
from postbus._model import checks, origins
from postbus._model.addressing import encoded
from postbus._model.checks import Duration
from postbus._model.codec import Undecodable, decode_untyped, encode_plain
from postbus._model.declaration import Declaration
from postbus._model.errors import InvalidInput, TaskFailed, no_such_task
from postbus._model.message import Message
from postbus._model.policies import Budget
from postbus._operations import answers, control, ownership
from postbus._operations.reading.live_text import Chunk, Follower
from postbus.events import Event
from postbus.recovery import Explanation, Replay
from postbus.recovery.explain.findings import explain
from postbus.recovery.fork.forks import fork
from postbus.recovery.replay.deliveries import replay

T = TypeVar("T")
log = logging.getLogger("postbus")


class Task:
    """Get one from `bus.start` or `bus.task`. It holds no state, and works in any process.

    With a `tenant`, each call raises NotFound unless the task is that tenant's, and no worker is named.
    """

    def __init__(
        self,
        id: str,
        connections: Callable[[], Awaitable[Connections]],
        agents: Mapping[str, Declaration],
        tenant: str | None = None,
    ) -> None:
        self.id = checks.text("task_id", id)
        self._connections = connections
        self._agents = agents
        self._tenant = tenant

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def status(self) -> str:
        """running, waiting, stalled, failed, paused, completed, cancelled or timed_out."""
        return await control.status(await self._db(), self.id)

    @overload
    async def result(self, timeout: Duration | None = ..., *, returns: type[T]) -> T: ...
    @overload
    async def result(self, timeout: Duration | None = ..., *, returns: Any = ...) -> Any: ...
    async def result(self, timeout: Duration | None = None, *, returns: Any = None) -> Any:
        """Waits for the task to complete, and returns its result as plain JSON or decoded as `returns`.

        Raises TaskFailed if it failed, was cancelled or timed out, and TimeoutError after `timeout`.
        A stalled or paused task may yet go on, so the wait goes on too.
        """
        seconds = checks.optional_seconds("timeout", timeout)
        connections = await self._connections()
        await self._db()
        try:
            ending = await asyncio.wait_for(connections.endings.wait(self.id), seconds)
        except TimeoutError:
            if (status := await self.status()) in ("running", "waiting", "stalled", "paused"):
                raise TimeoutError(
                    f"Task {self.id!r} is still {status} after {seconds:g} s. `postbus explain` says why."
                ) from None
            ending = await connections.endings.wait(self.id)
        if ending["status"] is None or not await ownership.reaches_task(connections.db, self.id, self._tenant):
            raise no_such_task(self.id)
        if ending["status"] != "completed":
            raise TaskFailed(self.id, ending["status"], ending["error"])
        try:
            return decode_untyped(returns, ending["result"])
        except Undecodable as error:
            raise InvalidInput(f"The result of task {self.id!r} does not fit returns=: {error}.") from None

    async def stream(self) -> AsyncIterator[Chunk]:
        """Yields what the task's handlers pass to `ctx.stream`, until it ends. A late watcher catches up."""
        async for chunk in Follower(await self._db(), self.id, self._tenant).until_ended():
            yield chunk

    async def events(self, *, after: int | None = None, follow: bool = False) -> AsyncIterator[Event]:
        """Yields what happens in the task, from its start until it has ended. The classes are in `postbus.events`.

        after   the `id` of the last event that you have
        follow  goes on after the end, as for a replay
        """
        from postbus._feed import feed  # SQLAlchemy is slow to import

        after = None if after is None else checks.whole("after", after, 0, 2**53)
        async for event in feed(await self._db(), self.id, after, follow, self._tenant):
            yield event

    async def signal(self, name: str, value: Any = None, *, id: str | None = None, session: Any = None) -> None:
        """Queues a value for `ctx.wait_for(name)`. The same `id` twice is one signal, or raises Conflict.

        To an approval or a Person, it answers the question that is open now, and is refused if that has ended.
        """
        signal = encoded_signal(self.id, name, value, id, self._tenant)
        if session is None:
            await answers.send_signal(await self._db(), signal)
        else:
            signal.require_sent(await callers.run_in(session, answers.sql.send_signal, *signal))

    async def cancel(self, *, if_status: str | None = None) -> bool:
        """Ends the task and its descendants. Their handlers are cancelled, and their undo messages published.

        Of a task that has ended, it stops what is outstanding. False if there was nothing to stop, or if
        its status is no longer `if_status`.
        """
        return (await control.cancel(await self._db(), self.id, if_status=if_status, may_have_ended=True)).changed

    async def pause(self) -> bool:
        """Starts nothing more, here or in its descendants. Running handlers stop once their steps are stored.

        False if it has ended and nothing of it is outstanding.
        """
        _, is_paused = await control.try_to_pause(await self._db(), self.id)
        return is_paused

    async def resume(self) -> bool:
        """Undoes `pause`. False if the task was not paused; a spent budget needs `set_budget`.

        It also lifts a pause for a loop that branches, and the tree is not paused for that again.
        """
        return (await control.resume(await self._db(), self.id)).changed

    async def set_budget(self, budget: Budget) -> bool:
        """Sets the limits that `budget` names and keeps the others. With room again, the task goes on.

        False if the task is paused under the new limits. The reason is then logged as a warning.
        """
        because = (await control.set_budget(await self._db(), self.id, budget))["paused_because"]
        if because:
            log.warning("The budget of task %r is set, but the task is paused. %s", self.id, because)
        return not because

    async def replay(
        self,
        *,
        from_step: str | None = None,
        keep_steps: bool = False,
        repeat: Sequence[str] = (),
        out_of_order: bool | Sequence[str] = False,
        only: Sequence[str] | None = None,
        deadline: Duration | datetime | None = None,
        dry_run: bool = False,
    ) -> Replay:
        """Runs the dead letters of the task and its descendants again, with their stored steps, and reopens it.

        from_step     drops that step and all later ones, but for finished steps that are unsafe to repeat
        keep_steps    goes on with the stored steps although the run differs from them
        repeat        names finished steps that may run again although they are unsafe to repeat, or a clean-up's
        out_of_order  also runs dead letters that are older than their agent's state: all, or a dry run's `overtaken`
        only          the `ref` of each delivery that a dry run listed; no other is touched
        deadline      a timed-out task needs a new one
        """
        return await replay(
            await self._db(),
            task_ids=[self.id],
            tenant=self._tenant,
            from_step=from_step,
            keep_steps=keep_steps,
            repeat=repeat,
            out_of_order=out_of_order,
            only=only,
            deadline=deadline,
            dry_run=dry_run,
        )

    async def fork(
        self,
        *,
        from_step: str | None = None,
        message: Message | None = None,
        task_id: str | None = None,
        repeat: Sequence[str] = (),
    ) -> "Task":
        """Starts a new task that reuses the work before `from_step`, or none, and leaves this one as it is.

        message  takes the place of the first message
        task_id  the same id twice is one fork
        repeat   names the steps that may run a second time although they are unsafe to repeat, or a clean-up's
        """
        type, payload = (None, None) if message is None else encoded(message)
        forked = await fork(
            await self._db(),
            self.id,
            from_step=from_step,
            payload=payload,
            type=type,
            task_id=task_id,
            repeat=repeat,
            agents=self._agents,
        )
        for note in forked.notes:
            log.warning("Task %r is a fork of %r. %s", forked.task_id, self.id, note)
        return Task(forked.task_id, self._connections, self._agents, self._tenant)

    async def explain(self) -> Explanation:
        """Why the task has not completed, and the commands that would mend it."""
        return await explain(await self._db(), self.id, self._tenant)

    async def _db(self) -> Database:
        """Raises NotFound if the task is not the tenant's."""
        db = (await self._connections()).db
        await ownership.require_task(db, self.id, self._tenant)
        return db


def encoded_signal(task_id: str, name: str, value: Any, id: str | None, tenant: str | None) -> answers.Signal:
    text = encoded_value(f"The signal {name!r}", value)
    return answers.Signal.checked(task_id, name, text, id, None if id is None else origins.unset_parts(value), tenant)


def encoded_value(subject: str, value: Any) -> str:
    return encode_plain(subject, value, remedy="Convert it, or put it in a model.", models=True)
