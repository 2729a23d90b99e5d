"""The capability that makes a pydantic-ai agent durable."""

import asyncio
import copy
import inspect
import sys
from collections.abc import AsyncIterable, AsyncIterator, Collection, Mapping
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
    WrapperToolset,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import (
    ValidatedToolArgs,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationBackend,
    conversation_id_from_run_id,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import DynamicToolset

from postbus import InvalidInput, Reject
from postbus._engine import hosting
from postbus.agents.assistant._backend import StepBackend
from postbus.agents.assistant._names import call_names, digest, name_part
from postbus.agents.assistant._scope import AgentRun, Call, active, current, entered
from postbus.agents.assistant._serving import Served


def _unstorable(error: Exception) -> Reject:
    return Reject(f"A tool's result cannot be stored: {error}. Return a value that pydantic can write as JSON.")


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """Makes each model request and tool call of an agent a step, inside `with durably(ctx)`. Outside, it does nothing.

    stream            sends the model's text to `task.stream()` as it arrives
    approval_timeout  how long a call that needs approval waits before it counts as refused; by default for ever
    allow_truncated   takes a text that was cut off at the length limit, which is an error otherwise
    shared_mcp        the ids of the MCP toolsets whose one session may serve every key and tenant

    The other keywords are pydantic-ai's. A tool with `metadata={"once": True}` is unsafe to repeat.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Postbus",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=JSON_CODEC,
        serialization_failure=_unstorable,
        # An agent run whose steps are all stored then connects to no MCP server.
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-in-durable-unit", "dynamic": "enter-never"},
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        stream: bool = False,
        approval_timeout: float | timedelta | None = None,
        allow_truncated: bool = False,
        shared_mcp: Collection[str] = (),
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
    ) -> None:
        seconds = approval_timeout.total_seconds() if isinstance(approval_timeout, timedelta) else approval_timeout
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise InvalidInput(f"approval_timeout is {approval_timeout!r}; pass seconds, a timedelta or None.")
        if isinstance(shared_mcp, str):
            raise InvalidInput(f"shared_mcp is {shared_mcp!r}; pass a list of toolsets' ids.")
        handler = _streaming(event_stream_handler) if stream else event_stream_handler
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._stores_events = event_stream_handler is not None
        self._approval_timeout = approval_timeout
        self._allow_truncated = allow_truncated
        self._shared_mcp = frozenset(shared_mcp)

    @property
    def in_durable_context(self) -> bool:
        return active.get() is not None

    def get_durable_operation_backend(self) -> DurableOperationBackend[None]:
        return StepBackend(self.name, stores_events=self._stores_events, allow_truncated=self._allow_truncated)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return Served(model) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
        as_steps = super().get_wrapper_toolset
        if (whole := as_steps(toolset)) is None or not self.in_durable_context:
            return whole

        def for_key(leaf: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
            durable = as_steps(leaf) or leaf
            if isinstance(durable, WrapperToolset) and (own := self._for_key(leaf)) is not leaf:
                durable = copy.copy(durable)
                durable.wrapped = own
            return durable

        return toolset.visit_and_replace(for_key)

    def _build_dynamic_toolset(self, toolset: DynamicToolset[AgentDepsT]) -> Any:
        """A function that picks the toolset may return the same MCP toolset for every key."""

        async def picked(ctx: RunContext[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
            made = toolset.toolset_func(ctx)
            found = await made if inspect.isawaitable(made) else made
            return found and found.visit_and_replace(self._for_key)

        own = copy.copy(toolset)
        own.toolset_func = picked
        durable = super()._build_dynamic_toolset(own)
        durable.wrapped = toolset  # by which pydantic-ai knows it, and which runs outside handlers
        return durable

    def _for_key(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
        if "pydantic_ai.mcp" not in sys.modules:  # it is slow to import, and then there is no such toolset
            return toolset
        from postbus.agents.assistant import _mcp

        return _mcp.for_key(toolset, current().ctx, is_shared=toolset.id in self._shared_mcp)

    def get_default_run_id(self) -> str | None:
        scope = active.get()
        return hosting.run_id(scope.ctx) if scope else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if (scope := active.get()) is None:
            return await super().wrap_run(ctx, handler=handler)
        await scope.agent_run(self.name, ctx)  # names the agent run before its messages grow
        try:
            with hosting.sheltering_errors(scope.ctx):
                return await super().wrap_run(ctx, handler=handler)
        finally:
            scope.agent_runs.pop(ctx.run_id, None)  # a step's next attempt makes the run again, with the same id

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if (scope := active.get()) is None:
            return await handler(args)
        agent_run, once = await scope.agent_run(self.name, ctx), bool((tool_def.metadata or {}).get("once"))
        if once and tool_def.durable is False:
            raise Reject(f"Tool {call.tool_name} is unsafe to repeat, so it cannot have durable=False.")
        if once:
            scope.names.check_once(scope.ctx, agent_run.label, agent_run.name, name_part(call.tool_name))
        # `replay --from-step` keeps a step that is unsafe to repeat, and the model then picks new ids, or the
        # old ones for other calls. Known by its arguments, the step is neither repeated nor taken for another.
        by_id, by_arguments = map(agent_run.calls, call_names(f"{agent_run.name}/{ctx.run_step}", call))
        paths = (by_arguments, by_id) if once else (by_id, by_arguments)  # new code may have set or dropped `once`
        path = next((path for path in paths if hosting.is_stored(scope.ctx, path)), paths[0])
        inside = replace(scope, name=None, old_name=None, step=None, call=Call(agent_run, path, call.tool_name, once))
        with entered(inside):
            return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (self.in_durable_context and requests.approvals):
            return None
        calls = requests.approvals
        agent_run = await current().agent_run(self.name, ctx)
        decisions = await asyncio.gather(*(self._decision(agent_run, ctx.run_step, call) for call in calls))
        return requests.build_results(approvals={c.tool_call_id: d for c, d in zip(calls, decisions, strict=True)})

    async def _decision(self, agent_run: AgentRun, round: int, call: ToolCallPart) -> bool | ToolDenied:
        """Asks a person whether a tool call may go ahead."""
        ctx, tool, arguments = current().ctx, name_part(call.tool_name), call.args_as_dict()
        # With the arguments in the name, an answer to one call can never release another.
        asked = agent_run.approvals(
            f"{agent_run.name}/{round}/{tool}:{name_part(call.tool_call_id)}@{digest(arguments)}"
        )
        signal = f"approve:{tool}:{ctx.idempotency_key(asked)[:12]}"
        question, details = f"Call the tool {call.tool_name}?", {"tool": call.tool_name, "arguments": arguments}
        approval = await hosting.approval(ctx, signal, question, details, self._approval_timeout)
        if approval:
            return True
        if approval == hosting.NO_ANSWER:
            return ToolDenied("Nobody approved this call in time, so it was not made.")
        return ToolDenied("A person refused this call" + (f": {approval.reason}" if approval.reason else "."))


def _streaming(handler: EventStreamHandler[AgentDepsT] | None) -> EventStreamHandler[AgentDepsT]:
    async def handle(ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]) -> None:
        events = _streamed(events) if active.get() else events
        if handler:
            await handler(ctx, events)
        async for _ in events:
            pass

    return handle


async def _streamed(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    scope, parts = current(), dict[int, list[str]]()
    async for event in events:
        match event:
            case PartStartEvent(index=index, part=TextPart(content=text)):
                is_restart = index in parts  # a part that starts twice replaces itself
                parts[index] = [text]
                text = "".join(chain(*parts.values())) if is_restart else text
                scope.ctx.stream(text, name=scope.text or scope.step, restart=is_restart)
            case PartDeltaEvent(index=index, delta=TextPartDelta(content_delta=text)):
                parts.setdefault(index, []).append(text)
                scope.ctx.stream(text, name=scope.text or scope.step)
        yield event
