"""Teams' jobs on the bus. A job is one task with one delivery, which is what lets one process hold it at a time.

A job's message has a type of its own. So a process may claim just the jobs that it waits for, or all jobs of a name.
"""

import asyncio
import hashlib
import inspect
import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from autogen_agentchat.base import TaskResult, Team
from autogen_agentchat.messages import BaseChatMessage, ModelClientStreamingChunkEvent
from autogen_core import CancellationToken

from postbus import Conflict, DatabaseUnavailable, InvalidInput, NotFound, Task, TaskFailed
from postbus._engine.hosting import Handled, Host, HostedRun, checks, opening_message
from postbus.agents.autogen._base import BaseRuntime
from postbus.agents.autogen._identity import are_alike
from postbus.agents.autogen._objects import existing
from postbus.agents.autogen._outcomes import error_of, raised
from postbus.agents.autogen._scope import current_scope
from postbus.agents.autogen._team_feed import relay, stream_item
from postbus.agents.autogen._team_runtime import TeamRuntime
from postbus.agents.autogen._tenants import for_tenant, taken_by_another
from postbus.agents.autogen._values import dumps

TeamFactory = Callable[[Any], Team | Awaitable[Team]]
TeamTask = str | BaseChatMessage | Sequence[BaseChatMessage] | None

_UNNAMED = "(unnamed)"


@dataclass(eq=False)
class _Caller:
    """A call of run_team that is waiting."""

    run_id: str
    feed: asyncio.Queue[Any] | None  # None unless the call streams
    agent: str = ""
    factory: TeamFactory | None = None  # None if the call only waits
    built: TeamRuntime | None = None
    errors: dict[str, Exception] = field(default_factory=dict)  # raised in this process, by their steps' names


class Teams:
    def __init__(
        self,
        namespace: str,
        runtime: BaseRuntime,
        host: Host,
        task: Callable[[str], Task],
        version: Callable[[object], str],
    ) -> None:
        self.prefix = f"{namespace}:"
        self._runtime = runtime
        self._host = host
        self._task = task
        self._version = version
        self._codec = runtime._codec
        self._factories: dict[str, TeamFactory] = {}  # by agent
        self._callers: list[_Caller] = []
        self._held: dict[str, list[Any]] = {}  # the events so far of each job that runs in this process
        self._serves_all = False

    @property
    def has_local_job(self) -> bool:
        """Whether a call of run_team would have its job run in this process."""
        return any(caller.factory for caller in self._callers)

    def wanted(self, serves_all: bool) -> dict[str, list[str]]:
        self._serves_all = serves_all
        wanted: dict[str, list[str]] = {}
        for caller in self._callers:
            if caller.factory:
                wanted.setdefault(caller.agent, []).append(_type_of(caller.run_id))
        return wanted | {agent: ["*"] for agent in self._factories if serves_all}

    async def register(self, name: str, factory: TeamFactory) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
            raise InvalidInput(f"The team's name is {name!r}; pass up to 100 letters, digits, and any of _ - and .")
        _check_factory(factory)
        if (agent := self.prefix + name) in self._factories:
            raise InvalidInput(f"A team named {name!r} is already registered. Give this one another name.")
        await self._host.declare(agent, self._run_job, has_state=False)
        self._factories[agent] = factory
        self._version(factory)  # reads the source now, before a deploy replaces it
        await self._host.update()

    async def release(self, *, drain: bool = True) -> None:
        """Hands back the jobs that this process does not want."""

        def is_unwanted(agent: str, run_id: str | None) -> bool:
            is_served = self._serves_all and agent in self._factories
            return agent.startswith(self.prefix) and not is_served and not self._factory_for(run_id)

        await self._host.hand_back(is_unwanted, drain=drain, at_rest=True)

    async def close(self) -> None:
        self._callers.clear()
        await self._host.update()
        await self.release()

    async def final_state(self, run_id: str, tenant: str) -> Mapping[str, Any]:
        stored = await self._host.step_result(checks.text("run_id", run_id), "state")
        if stored and (not tenant or ((first := await self._host.first_message(run_id)) and first.tenant == tenant)):
            return dict(self._codec.decode(json.loads(stored)))
        raise NotFound(f"No team's run with the id {run_id!r} has completed. Await run_team first.")

    # Calling.

    async def follow(
        self,
        team: TeamFactory | str,
        run_id: str,
        tenant: str,
        start: dict[str, Any],
        token: CancellationToken | None,
        *,
        streams: bool,
    ) -> AsyncGenerator[Any, None]:
        """Yields the job's messages if it `streams`, and last its TaskResult."""
        caller = _Caller(checks.text("run_id", run_id, checks.MAX_NAME_BYTES), asyncio.Queue() if streams else None)
        seen: set[str] = set()
        tasks: list[asyncio.Task[Any]] = []  # not a TaskGroup, which must not surround a yield
        if feed := caller.feed:
            for item in self._held.get(run_id, ()):
                feed.put_nowait(item)
        self._callers.append(caller)
        try:
            with for_tenant(tenant or None):
                await self._begin(caller, team, tenant, start)
            await self._host.update()
            tasks.append(ending := asyncio.create_task(self._result(caller, token)))
            if feed:
                remote = relay(self._host, self._task(run_id), self._codec, lambda: run_id in self._held, feed)
                tasks.append(relaying := asyncio.create_task(remote))
                for task in tasks:
                    task.add_done_callback(lambda _: feed.put_nowait(None))
                while (item := await feed.get()) is not None:
                    if isinstance(item, ModelClientStreamingChunkEvent) or item.id not in seen:
                        seen.add(item.id)
                        yield item
                if relaying.done() and not ending.done():
                    relaying.result()
            result = await ending
        finally:
            await self._leave(caller, tasks)
        for message in result.messages if streams else ():
            if message.id not in seen:
                yield message
        yield result

    async def _leave(self, caller: _Caller, tasks: list[asyncio.Task[Any]]) -> None:
        try:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            if caller in self._callers:
                self._callers.remove(caller)
                await self._host.update()
                await self.release(drain=False)

    async def _begin(self, caller: _Caller, team: TeamFactory | str, tenant: str, start: dict[str, Any]) -> None:
        """Builds the team first, so that a fault in make_team stores nothing."""
        run_id, (agent, factory) = caller.run_id, await self._resolve(team)
        payload = dumps({"$team": self._codec.encode(_checked(start), "The task or state")})
        if len(payload.encode()) > checks.MAX_VALUE_BYTES:
            raise InvalidInput(f"The task and state are over {checks.MAX_VALUE_BYTES >> 20} MiB. Send a reference.")
        built = None
        if (first := await self._host.first_message(run_id)) is None:
            built = await self._build(factory, run_id, json.loads(payload)) if factory else None
            await self._host.declare(agent, self._run_job, has_state=False)
            await self._host.publish(
                opening_message(run_id, _type_of(run_id), payload, agent, to=agent, tenant=tenant or None)
            )
            first = await self._host.first_message(run_id)
        assert first
        if first.tenant != tenant:
            raise taken_by_another("run_id", run_id)
        owner = first.recipient or ""
        if not owner.startswith(self.prefix) or (isinstance(team, str) and owner != agent):
            raise Conflict(f"The run_id {run_id!r} is taken by a job of {owner or 'another kind'}. Pick another.")
        if first.payload != payload:
            built, began = None, self._codec.decode(json.loads(first.payload)["$team"])
            for name, given in _checked(start).items():
                if name in ("task", "state") and given is not None and not are_alike(self._codec, began[name], given):
                    raise Conflict(
                        f"The run_id {run_id!r} was used before, with another {name}. Pass a new run_id or, to go on "
                        f"with that run, leave {name}= out."
                    )
        if first.task_status in ("completed", "cancelled", "timed_out"):
            factory = None
        elif factory:
            if built is None and first.task_status != "failed":
                built = await self._build(factory, run_id, json.loads(first.payload))
            await self._host.declare(owner, self._run_job, has_state=False)
        caller.agent, caller.factory, caller.built = owner, factory, built

    async def _resolve(self, team: TeamFactory | str) -> tuple[str, TeamFactory | None]:
        if not isinstance(team, str):
            _check_factory(team)
            named = (agent for agent, factory in self._factories.items() if factory == team)
            return next(named, self.prefix + _UNNAMED), team
        if (agent := self.prefix + team) not in self._factories:
            known = [name.removeprefix(self.prefix) for name in await self._host.agents(self.prefix)]
            if team not in (known := [name for name in known if name != _UNNAMED]):
                raise NotFound(
                    f"No team is registered as {team!r}. This namespace has: {', '.join(known) or 'none'}. "
                    "Call register_team, here or in a worker."
                )
        return agent, self._factories.get(agent)

    async def _result(self, caller: _Caller, token: CancellationToken | None) -> TaskResult:
        task, token = self._task(caller.run_id), token or CancellationToken()
        scope = current_scope()

        async def ending() -> Any:  # a function, as it may be cancelled before it begins
            return await self._host.watching(task.result())

        try:
            with scope.run.lending_slot() if scope else nullcontext():
                stored = await token.link_future(asyncio.ensure_future(ending()))
        except asyncio.CancelledError:
            if token.is_cancelled():
                await task.cancel()
            raise
        except TaskFailed as failed:
            error = await self._error(caller) or failed
        else:
            result: TaskResult = self._codec.decode(stored)
            return result
        raise error

    async def _error(self, caller: _Caller) -> BaseException | None:
        if (summary := await self._host.dead_letter_error(caller.run_id)) is None:
            return None
        error: BaseException | None = caller.errors.get(name := _failure_name(summary))
        if error is None and (stored := await self._host.step_result(caller.run_id, name)):
            error = error_of(self._codec, json.loads(stored))
        if error:
            error.add_note(f"To go on from the turn that failed: postbus replay {caller.run_id}")
        return error

    # Running.

    def _factory_for(self, run_id: str | None) -> TeamFactory | None:
        return next((caller.factory for caller in self._callers if caller.run_id == run_id and caller.factory), None)

    async def _build(self, factory: TeamFactory, run_id: str, payload: dict[str, Any]) -> TeamRuntime:
        outside = existing(factory)
        made = factory(self._runtime)
        runtime = TeamRuntime(self._runtime, f"{self.prefix}team", run_id)
        state = self._codec.decode(payload["$team"])["state"]
        await runtime.take_over(await made if inspect.isawaitable(made) else made, state, outside)
        return runtime

    async def _run_job(self, run: HostedRun, payload: dict[str, Any], _: str | None) -> Handled:
        agent, run_id = run.ctx.agent, str(run.ctx.task_id)
        if "$team" not in payload:
            raise InvalidInput(f"{agent} is an AutoGen team. Start it with DurableRuntime.run_team.")
        if (factory := self._factory_for(run_id) or self._factories.get(agent)) is None:
            run.hand_back()  # the job's caller left during the claim
            raise asyncio.CancelledError
        callers = partial(filter, lambda caller: caller.run_id == run_id, self._callers)

        def show(item: Any) -> None:
            stream_item(run.ctx, self._codec, events, item)
            for caller in callers():
                if caller.feed:
                    caller.feed.put_nowait(item)

        built = None
        for caller in callers():
            built, caller.built = built or caller.built, None
        events = self._held[run_id] = []
        try:
            run.replays = await run.failures()
            run.begin(self._version(factory))
            runtime = built or await self._build(factory, run_id, payload)
            start = self._codec.decode(payload["$team"])
            options = {name: start[name] for name in ("task", "output_task_messages")}
            result = self._codec.encode(await runtime.run(run, show, **options), "The result")
            state = self._codec.encode(await runtime.save_state(), "The team's state")
            await run.store_step("state", dumps(state))
        except DatabaseUnavailable:
            raise
        except Exception as error:
            name = _failure_name((outcome := raised(self._codec, error))["error"]["summary"])
            for caller in callers():
                caller.errors[name] = error
            await run.store_step(name, dumps(outcome))
            raise
        finally:
            if self._held.get(run_id) is events:
                del self._held[run_id]
        run.complete(dumps(result))
        return Handled(None, None)


def _type_of(run_id: str) -> str:
    return f"TeamRun:{run_id}"


def _failure_name(summary: str) -> str:
    """Names a failure's step, from as much of the dead letter's error as is the same whenever it is raised."""
    return f"error:{hashlib.sha256(summary.rstrip(': ').partition(chr(10))[0][:500].encode()).hexdigest()[:12]}"


def _check_factory(factory: object) -> None:
    if not callable(factory):
        raise InvalidInput(
            f"make_team is a {type(factory).__name__}. Pass a function that takes the runtime and builds the team, "
            "so that it can be built again after a crash."
        )


def _checked(start: dict[str, Any]) -> dict[str, Any]:
    task, state = start["task"], start["state"]
    if isinstance(task, Sequence) and not isinstance(task, str):
        is_valid = bool(task := list(task)) and all(isinstance(each, BaseChatMessage) for each in task)
    else:
        is_valid = isinstance(task, str | BaseChatMessage | None)
    if not is_valid:
        raise InvalidInput("task must be a string, a chat message, or a list of one or more chat messages.")
    if not isinstance(state, Mapping | None):
        raise InvalidInput(f"state is a {type(state).__name__}. Pass what team_state or a team's save_state gave.")
    return start | {"task": task, "state": None if state is None else dict(state)}
