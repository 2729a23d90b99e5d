"""Runs each of pydantic-ai's durable operations as a step."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    CacheIdentity,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    ToolsetGetInstructionsId,
    ToolsetGetToolsId,
    ToolsetValidateToolArgumentsId,
    record_durable_unit,
)

from postbus import Context
from postbus._engine import hosting
from postbus.agents.assistant import _responses, _serving
from postbus.agents.assistant._effects import Effects
from postbus.agents.assistant._errors import pack, unpack
from postbus.agents.assistant._names import name_part
from postbus.agents.assistant._scope import AgentRun, Call, Scope, current, entered

Params = TypeVar("Params")
Wire = TypeVar("Wire")
Result = TypeVar("Result")
Body = Callable[[], Awaitable[object]]

_WRAPPED = "pydantic_ai"
_EFFECTS = "postbus_effects"
# The other operations get the real run context: a toolset that is made from it may outlive its step.
_MAY_CHANGE = ToolsetCallToolId | ToolsetValidateToolArgumentsId | EventStreamHandlerId | CapabilityOperationId


class _Parameters(CacheIdentity[Any]):
    def project(self, params: Any) -> tuple[object, ...]:
        return (params,)


class StepBackend(JournalCallableOperationBackend[None]):
    def __init__(self, agent: str, *, stores_events: bool, allow_truncated: bool) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent, config=config)
        self._agent = agent
        self._stores_events = stores_events
        self._allow_truncated = allow_truncated

    def bind(self, operation: DurableOperation[Params, Wire, Result]) -> BoundDurableOperation[Params, Wire, Result]:
        async def handler(params: Any) -> Result:
            scope = current()
            if scope.run_context:
                params = replace(params, **{_context_field(params): scope.run_context})
            if operation.config_role != "model":
                return await operation.handler(params)
            try:
                with _serving.models_asked() as asked:
                    result = await operation.handler(params)
            except Exception as error:
                _responses.charge_failure(scope.ctx, asked, error)
                raise
            if isinstance(response := getattr(result, "response", result), ModelResponse):  # a stream's may be wrapped
                _responses.charge(scope.ctx, asked, response, getattr(params, "messages", []))
                is_reply = isinstance(operation.operation_id, ModelRequestId)  # and no summary of the history
                _responses.refuse_if_cut(response, allow_truncated=self._allow_truncated and is_reply)
            return result

        return super().bind(replace(operation, handler=handler, cache_identity=_Parameters()))

    def execution_attempt(self) -> int:
        return current().ctx.attempt

    async def execute(
        self, *, operation_id: DurableOperationId, name: str, body: Body, cache_key: tuple[Any, ...], config: None
    ) -> object:
        if isinstance(operation_id, EventStreamHandlerId) and not self._stores_events:
            return None
        scope, (params,) = current(), cache_key
        run_context: RunContext[Any] = getattr(params, _context_field(params))
        agent_run = await scope.agent_run(self._agent, run_context)
        call = scope.call if scope.call and scope.call.agent_run is agent_run else None
        place = call.path if call else f"{agent_run.name}/{run_context.run_step}"
        is_request, is_tool = isinstance(operation_id, ModelRequestId), isinstance(operation_id, ToolsetCallToolId)
        if is_request:
            label, path = "model", f"{place}/model"
        elif is_tool and call:
            # A wrapper may rename the tool, or call others in its place.
            label, path = params.name, place if params.name == call.tool else f"{place}/{name_part(params.name)}"
        else:
            if run_context.tool_call_id and not call:
                place += f"/{name_part(run_context.tool_name or '')}:{name_part(run_context.tool_call_id)}"
            label = _label(operation_id, name.removeprefix(f"{self._agent}__"))
            path = f"{place}/{label}"
        step = _Step(scope, agent_run.steps(path), f"{agent_run.name} {label}", body)
        if isinstance(operation_id, _MAY_CHANGE) or (is_request and self._stores_events):
            step.effects = Effects(scope.ctx, step.name, run_context, is_tool=is_tool)
        if is_request:
            _check_tools(scope.ctx, agent_run, run_context)
            return await _request(step, agent_run, params)
        return await (_tool_call(step, call) if is_tool and call else step.run(body))


class _Step:
    def __init__(self, scope: Scope, name: str, subject: str, body: Body) -> None:
        self.scope = scope
        self.name = name
        self.body = body
        self.effects: Effects | None = None
        self._subject = subject

    async def run(self, body: Body, *, once: bool = False, text: str | None = None) -> Any:
        effects, has_run = self.effects, False
        inside = replace(self.scope, step=self.name, text=text, run_context=effects.run_context if effects else None)

        async def perform() -> object:
            nonlocal has_run
            has_run = True
            try:
                with entered(inside), effects.watching() if effects else nullcontext():
                    result = await body()
            except Exception as error:
                pack(error, effects.stored() if effects else {})
                raise
            changed = effects.stored() if effects else {}
            return {_EFFECTS: changed, "result": result} if changed or _has_effects(result) else result

        perform.__qualname__ = self._subject  # the engine takes one function under a new name for a renamed step
        with effects.open() if effects else nullcontext():
            try:
                result = await self.scope.ctx.step(self.name, perform, returns=Any, once=once)
            except Exception as error:
                self._apply(unpack(error))
                raise
            if _has_effects(result):
                self._apply(result[_EFFECTS])
                result = result["result"]
        record_durable_unit(executed=has_run)
        return result

    def _apply(self, changed: dict[str, Any]) -> None:
        if self.effects:
            self.effects.apply(changed)


def _has_effects(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {_EFFECTS, "result"}


def stored_result(stored: Any) -> Any:
    """A step's result, without the changes that were stored with it."""
    return stored["result"] if _has_effects(stored) else stored


def _context_field(params: object) -> str:
    return "ctx" if hasattr(params, "ctx") else "run_context"


def _check_tools(ctx: Context, agent_run: AgentRun, run_context: RunContext[Any]) -> None:
    """A call of a tool that the agent has lost would leave the deps unchanged, and the model would call its heir."""
    last = next((each for each in reversed(run_context.messages) if isinstance(each, ModelResponse)), None)
    for tool in dict.fromkeys(call.tool_name for call in last.tool_calls) if last else ():
        stem = f"{agent_run.name}/{run_context.run_step - 1}/{name_part(tool)}"
        if step := hosting.passed_over(ctx, (f"{stem}:", f"{stem}@")):
            finding = (
                f"Earlier code stored step {step!r}, and this code makes no such call of the tool {tool}. If the tool "
                "was renamed or removed, keep it under its old name until such jobs have ended, and replay. To go on "
                "as if it had not been called, replay with --keep-steps."
            )
            hosting.stop(ctx, hosting.Diverged(finding))


async def _request(step: _Step, agent_run: AgentRun, params: Any) -> object:
    """If every model of a fallback fails, no error is stored, and the handler's next attempt tries them all."""
    ctx, text = step.scope.ctx, agent_run.texts.of(step.name, params)
    ctx.stream("", name=text, restart=True)
    with hosting.deferring_errors(ctx) as store_errors:

        async def answered() -> object:
            response = await step.body()
            await store_errors()
            return response

        return await step.run(answered, text=text)


async def _tool_call(step: _Step, call: Call) -> object:
    async def plainly() -> Any:
        return _plain(await step.body())

    under_way, ended = call.agent_run.tools, asyncio.get_running_loop().create_future()
    under_way.add(ended)
    with hosting.sheltering_errors(step.scope.ctx):
        try:
            try:
                return tool_outcome(await step.run(plainly, once=call.once))
            finally:
                under_way.discard(ended)
                ended.set_result(None)
        except Exception:
            # pydantic-ai would next cancel the calls beside this one, and leave their effects unrecorded.
            while under_way:
                await asyncio.wait(under_way)
            raise


def _plain(recorded: Any) -> Any:
    """An ordinary result is stored as the tool returned it, which is what `show` prints and `settle` takes."""
    value = recorded.get("result")
    is_ordinary = recorded["kind"] == "tool_return" and not any(
        recorded[k] for k in recorded.keys() - {"kind", "result"}
    )
    return value if is_ordinary and not _is_wrapped(value) else {_WRAPPED: recorded}


def tool_outcome(stored: Any) -> Any:
    return stored[_WRAPPED] if _is_wrapped(stored) else {"kind": "tool_return", "result": stored}


def _is_wrapped(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {_WRAPPED}


def _label(operation_id: DurableOperationId, default: str) -> str:
    match operation_id:
        case ToolsetGetToolsId(toolset_id=toolset):
            return f"{toolset}.tools"
        case ToolsetGetInstructionsId(toolset_id=toolset):
            return f"{toolset}.instructions"
        case CapabilityOperationId(capability_id=capability, operation=operation):
            return f"{capability}.{operation}"
        case _:
            return default
