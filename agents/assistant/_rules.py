"""An Assistant's rules for its tools, as a capability, and its handoffs, as outputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    ModelRequestContext,
    ModelResponse,
    RunContext,
    SkipModelRequest,
    TextPart,
    ToolDefinition,
    ToolOutput,
    ToolReturnPart,
)
from pydantic_ai.capabilities import AbstractCapability

from postbus import Reject

CORRECTIONS = 3


@dataclass
class ToolRules(AbstractCapability[Any]):
    once: Collection[str]
    approval: Collection[str]
    max_rounds: int
    reflect: bool
    own_tools: Collection[str]  # a `prepare` function may hide these for a round
    offered: set[str] = field(default_factory=set)  # so far in this agent run, without outputs and handoffs

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        names = {*self.own_tools, *(tool.name for tool in tool_defs)}
        if unknown := {*self.once, *self.approval} - names:  # else a misspelt name would leave its tool unguarded
            raise Reject(f"`once` or `approval` names {min(unknown)!r}, but the tools are: {', '.join(sorted(names))}.")
        self.offered |= names
        return [] if ctx.run_step > self.max_rounds else [self._marked(tool) for tool in tool_defs]

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        results = [part for part in request_context.messages[-1].parts if isinstance(part, ToolReturnPart)]
        if results and not self.reflect and all(result.outcome == "success" for result in results):
            text = "\n".join(result.model_response_str() for result in results)
            raise SkipModelRequest(ModelResponse([TextPart(text or "(nothing)")]))
        if ctx.run_step > self.max_rounds + 1 + CORRECTIONS:  # pydantic-ai's own count is for each tool's name
            raise Reject(
                f"The model gave no answer in {CORRECTIONS + 1} requests past max_tool_rounds={self.max_rounds}. "
                "Its answers are stored: to ask again, replay with --from-step."
            )
        return request_context

    def _marked(self, tool: ToolDefinition) -> ToolDefinition:
        if tool.name in self.once:
            tool = replace(tool, metadata={**(tool.metadata or {}), "once": True})
        return replace(tool, kind="unapproved") if tool.name in self.approval else tool


@dataclass
class Handoff:
    target: str
    text: str


def handoff_outputs(handoffs: Sequence[str] | Mapping[str, str]) -> list[ToolOutput[Handoff]]:
    outputs: dict[str, ToolOutput[Handoff]] = {}
    for number, target in enumerate(handoffs):
        name = "transfer_to_" + re.sub(r"[^\w-]", "_", target, flags=re.ASCII)[:48]
        name = f"{name}_{number}" if name in outputs else name
        when = handoffs[target] if isinstance(handoffs, Mapping) else ""
        outputs[name] = _handoff_output(target, name, f"Hand the conversation over to {target}. {when}".strip())
    return list(outputs.values())


def _handoff_output(target: str, name: str, description: str) -> ToolOutput[Handoff]:
    async def transfer(message: str = "") -> Handoff:
        return Handoff(target, message or f"Over to {target}.")

    return ToolOutput(transfer, name=name, description=description)
