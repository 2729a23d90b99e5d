"""The calls of tools, workbenches and code executors as steps."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from autogen_core.code_executor import CodeExecutor
from autogen_core.tools import BaseTool, FunctionTool, StaticWorkbench, ToolResult, Workbench
from pydantic import BaseModel

from postbus.agents.autogen._interception import Invocation, intercept
from postbus.agents.autogen._internals import Scripts
from postbus.agents.autogen._outcomes import Outcome
from postbus.agents.autogen._recording import Items, Named, call_as_step, recorded_with_changes, stream_as_step
from postbus.agents.autogen._scope import Scope
from postbus.agents.autogen._tenants import current_tenant, for_tenant
from postbus.agents.autogen._values import Unstorable
from postbus.agents.autogen._wrappers import is_wrapped


def intercept_tools() -> None:
    intercept(BaseTool, run=_run, run_json=_run, run_json_stream=_run_stream, return_value_as_string=_as_string)
    intercept(Workbench, call_tool=_call_tool, call_tool_stream=_call_tool_stream)
    intercept(CodeExecutor, execute_code_blocks=_execute)


class _Text(str):
    """Stands for a result that could be stored only as the text that the model gets."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This tool's result could be stored only as its text, so it has no {name!r} in a later run. "
            "Return plain values, a dataclass or a pydantic model, and replay with --from-step."
        )


def _run(call: Invocation) -> Awaitable[Any]:
    return call_as_step(partial(_tool_step, call.target), partial(_tool_named, call), _keeping_tenant(call))


def _keeping_tenant(call: Invocation) -> Callable[[], Any]:
    """FunctionTool runs a plain def in a thread without the context, where it would seem to have no tenant."""
    is_plain = call.method.__module__ == FunctionTool.__module__ and not asyncio.iscoroutinefunction(call.target._func)
    if not (is_plain and (tenant := current_tenant())):
        return call.proceed
    tool = copy.copy(call.target)
    tool._func = for_tenant(tenant)(tool._func)
    return partial(call.method, tool, **call.arguments)


def _run_stream(call: Invocation) -> AsyncGenerator[Any, None]:
    return stream_as_step(partial(_tool_step, call.target), partial(_tool_named, call), call.proceed, lambda _: False)


def _as_string(call: Invocation) -> Any:
    value = call.arguments.get("value")
    return str(value) if isinstance(value, _Text) else call.proceed()


def _call_tool(call: Invocation) -> Awaitable[Any]:
    return call_as_step(partial(_plain_step, call.target), partial(_workbench_named, call), call.proceed)


def _call_tool_stream(call: Invocation) -> AsyncGenerator[Any, None]:
    step, named = partial(_plain_step, call.target), partial(_workbench_named, call)
    return stream_as_step(step, named, call.proceed, lambda item: isinstance(item, ToolResult))


def _execute(call: Invocation) -> Awaitable[Any]:
    named = partial(_named, call.target, "code", call.arguments.get("code_blocks"))
    return call_as_step(partial(_plain_step, call.target), named, call.proceed)


def _tool_named(call: Invocation, scope: Scope) -> Named | None:
    return _named(call.target, f"tool:{call.target.name[:100]}", call.arguments.get("args"), scope)


def _workbench_named(call: Invocation, scope: Scope) -> Named | None:
    if call.method.__module__ == StaticWorkbench.__module__ and not scope.has_old_steps:
        return None  # it only passes the call on to a tool, and turns an exception into text
    return _named(call.target, f"tool:{str(call.arguments.get('name'))[:100]}", call.arguments.get("arguments"), scope)


def _named(target: object, kind: str, arguments: Any, scope: Scope) -> Named | None:
    """A call is not known by its id, which a model that is asked again chooses anew."""
    if scope.step_kind == kind:  # the same call, on its way from a workbench to the tool's own `run`
        return None
    if scope.has_old_steps and not is_wrapped(target):  # a step around them would hide the old ones
        return None
    content = arguments.model_dump() if isinstance(arguments, BaseModel) else arguments or {}
    if isinstance(content, Mapping):  # a model may send any JSON
        content = dict(sorted(content.items()))
    has_old_name = scope.old_steps is not None and is_wrapped(target)
    return Named(scope.call(kind, content), scope.label(kind, content, by_content=True) if has_old_name else None)


async def _tool_step(tool: BaseTool[Any, Any], scope: Scope, name: Named, call: Items) -> list[Any]:
    codec, items, scripts = scope.codec, list[Any](), Scripts(tool)

    async def attempt() -> Outcome:
        items.extend(await call())
        try:
            outcome = {"value": codec.encode(items[-1])}
        except Unstorable:
            outcome = {"text": codec.encode(tool.return_value_as_string(items[-1]))}
        others = {
            "events": codec.encode(items[:-1], f"An event of {tool.name}"),
            "state": codec.encode(dict(await tool.save_state_json()), f"The state of {tool.name}"),
            "scripts": scripts.places(),
        }
        return outcome | {key: value for key, value in others.items() if value}

    outcome = await recorded_with_changes(scope, name, tool, attempt)
    if items:
        return items
    stored = codec.decode(outcome)
    scripts.advance(stored.get("scripts", []))
    if "state" in stored:
        await tool.load_state_json(stored["state"])
    return [*stored.get("events", ()), _Text(stored["text"]) if "text" in stored else stored["value"]]


async def _plain_step(target: object, scope: Scope, name: Named, call: Items) -> list[Any]:
    async def attempt() -> Outcome:
        return {"value": scope.codec.encode(await call(), "The tool's result")}

    return list(scope.codec.decode((await recorded_with_changes(scope, name, target, attempt))["value"]))
