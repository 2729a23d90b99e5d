"""The tool calls of a turn that was stopped, read from its steps."""

import re
from collections.abc import Mapping

from pydantic import JsonValue
from pydantic_ai import ToolCallPart, ToolReturnPart

from postbus._engine.hosting import StoppedStep
from postbus.agents.assistant._backend import stored_result, tool_outcome
from postbus.agents.assistant._names import Numbered, call_names

_UNKNOWN = "The turn was stopped during this call. Whether it took effect is unknown."


def tool_rounds(agent: str, steps: Mapping[str, StoppedStep]) -> list[JsonValue]:
    """As a reply's notes have them. A call that never began, or was cut short and is safe to repeat, is left out."""
    rounds: list[JsonValue] = []
    for name, request in steps.items():
        if not (request.is_done and re.fullmatch(rf"{re.escape(agent)}[^/]*/\d+/model", name)):
            continue
        stored, numbered = stored_result(request.result), Numbered()
        calls: list[JsonValue] = []
        for part in stored.get("response", stored).get("parts", ()):  # a stream's response is wrapped
            if part["part_kind"] == "tool-call":
                call = ToolCallPart(part["tool_name"], part["args"], part["tool_call_id"])
                names = [numbered(each) for each in call_names(name.removesuffix("/model"), call)]
                step = next((steps[each] for each in names if each in steps), None)
                if step and (result := _result(call, step)) is not None:
                    calls.append({"tool": call.tool_name, "arguments": call.args_as_dict(), "result": result})
        if calls:
            rounds.append(calls)
    return rounds


def _result(call: ToolCallPart, step: StoppedStep) -> str | None:
    if not step.is_done:
        return _UNKNOWN
    outcome = tool_outcome(stored_result(step.result))
    if outcome["kind"] != "tool_return":
        return None
    return ToolReturnPart(call.tool_name, outcome["result"]).model_response_str()
