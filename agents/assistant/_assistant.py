"""A chat participant that a model speaks for."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

import pydantic_ai
from pydantic_ai import AbstractToolset, AgentRunResult, ModelResponse, ModelSettings, Tool, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_core import to_json, to_jsonable_python
from typing_extensions import TypeVar

from postbus import Context, DeclarationError, Reject
from postbus._engine.hosting import stopped_steps, task_depth
from postbus.agents._spelling import unquoted
from postbus.agents._tokens import estimated_tokens
from postbus.agents.assistant import _history, _models, _settings, _stopped
from postbus.agents.assistant._durability import Durability
from postbus.agents.assistant._memory import Memory
from postbus.agents.assistant._names import digest
from postbus.agents.assistant._rules import CORRECTIONS, Handoff, ToolRules, handoff_outputs
from postbus.agents.assistant._scope import current, durably, entered
from postbus.agents.chat import ChatMessage, Participant

StateT = TypeVar("StateT", default=None)


class Assistant(Participant[StateT]):
    """A participant whose replies come from a model. Set these on the class, or on the object in `__init__`:

    model             a name such as "openai:gpt-5", or a pydantic-ai Model
    instructions      the system prompt
    tools, toolsets   functions or Tools; toolsets such as MCP servers, each with an id
    once, approval    the names of tools that are unsafe to repeat; of those that wait for a person
    approval_timeout  after this long, a call that nobody approved counts as refused
    max_tool_rounds   after this many rounds in a turn, the model must answer without tools
    reflect           False makes the tools' results the reply, with no further request
    output            a type for the reply's `data`
    handoffs          the participants that it may hand over to: names, or names with when to pick each
    history_tokens    how much of the conversation the model gets; `history_limit` counts messages
    memory            True for one for each key; a name to share, in which "{key}" is the key; or a function of ctx.
                      No two tenants share one.
    allow_truncated   passes on a text that was cut off at the length limit, marked `truncated`
    shared_mcp        the ids of the MCP toolsets whose one session may serve every key and tenant
    stream            sends the text to `task.stream()` as it arrives
    model_settings, capabilities     passed on to pydantic-ai
    """

    model: Model | str | None = None
    instructions: str = ""
    tools: Sequence[Callable[..., Any] | Tool[Any]] = ()
    toolsets: Sequence[AbstractToolset[Any]] = ()
    once: Collection[str] = ()
    approval: Collection[str] = ()
    approval_timeout: float | timedelta | None = None
    max_tool_rounds: int = 10
    reflect: bool = True
    output: Any = None
    handoffs: Sequence[str] | Mapping[str, str] = ()
    history_tokens: int | None = None
    memory: bool | str | Callable[..., str | Awaitable[str]] = False
    allow_truncated: bool = False
    shared_mcp: Collection[str] = ()
    stream: bool = False
    model_settings: ModelSettings | None = None
    capabilities: Sequence[AbstractCapability[Any]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _settings.check(cls.agent_name, cls)

    @classmethod
    def declare(cls, name: str, /, **settings: Any) -> type[Self]:
        """Makes a subclass from plain data, as a team file has it. Tools and types go by "module:name"."""
        attributes = _settings.from_data(name, unquoted(cls, settings))
        if attributes.get("model", cls.model) is None:
            raise DeclarationError(f"Assistant {name} has no model. Add one, such as model: openai:gpt-5.")
        return cls.named(name, **attributes)

    def count_tokens(self, text: str) -> int:
        """For `history_tokens`: a token for every four bytes. Override it to use your model's tokenizer."""
        return estimated_tokens([text])

    async def reply(self, history: Sequence[ChatMessage], ctx: Context) -> ChatMessage:
        try:
            _settings.check(ctx.agent, self)
        except DeclarationError as error:
            raise Reject(str(error)) from None
        if self.model is None:
            raise Reject(f'Assistant {ctx.agent} has no model. Set one, such as model = "openai:gpt-5", and replay.')
        model = await _models.resolved(self.model)
        start = _history.window_start(history, self.history_tokens, self.count_tokens)
        given = _history.model_input(history, start, ctx.agent)
        prompt, memory = given.prompt, await Memory.of(self.memory, ctx)
        own_tools = [tool.name if isinstance(tool, Tool) else getattr(tool, "__name__", "") for tool in self.tools]
        rules = ToolRules(self.once, self.approval, self.max_tool_rounds, self.reflect, own_tools)
        old_name = digest([ascii(_history.labelled(message)) for message in history]) if task_depth(ctx) else ""
        with durably(ctx), entered(replace(current(), old_name=old_name)):
            agent = self._agent(ctx, model, memory, rules)
            if memory and (facts := await memory.for_turn(prompt)):
                prompt = "From your memory:\n" + "".join(f"- {fact}\n" for fact in facts) + f"\n{prompt}"
            no_limit = UsageLimits(request_limit=None)  # the cap on rounds bounds the requests
            result = await agent.run(prompt, message_history=given.earlier, usage_limits=no_limit)
        return self._message(ctx.agent, result, rules.offered)

    async def _done_before_stop(self, message_id: str, ctx: Context) -> ChatMessage | None:
        rounds = _stopped.tool_rounds(ctx.agent, await stopped_steps(ctx, message_id))
        return ChatMessage(speaker=ctx.agent, text="(Stopped before the reply.)", notes=rounds) if rounds else None

    def _agent(
        self, ctx: Context, model: Model, memory: Memory | None, rules: ToolRules
    ) -> pydantic_ai.Agent[Any, Any]:
        return pydantic_ai.Agent(
            model,
            name=ctx.agent,
            instructions=self.instructions or None,
            tools=self.tools,
            toolsets=[*self.toolsets, *([memory.toolset()] if memory else [])],
            output_type=[str if self.output is None else self.output, *handoff_outputs(self.handoffs)],
            model_settings=self.model_settings,
            retries=CORRECTIONS,
            capabilities=[
                *self.capabilities,
                rules,
                Durability(
                    stream=self.stream,
                    approval_timeout=self.approval_timeout,
                    allow_truncated=self.allow_truncated,
                    shared_mcp=self.shared_mcp,
                ),
            ],
        )

    def _message(self, speaker: str, result: AgentRunResult[Any], tools: Collection[str]) -> ChatMessage:
        messages, output = result.new_messages(), result.output
        responses = [message for message in messages if isinstance(message, ModelResponse)]
        said: dict[str, Any]
        if isinstance(output, Handoff):
            said = {"text": output.text, "handoff": output.target}
        elif self.output is None:
            said = {"text": output}
        else:
            data = to_jsonable_python(output)
            said = {"text": data if isinstance(data, str) else to_json(data).decode(), "data": data}
        if result.response.finish_reason == "length":
            said["truncated"] = True
        return ChatMessage(
            speaker=speaker,
            thinking="\n\n".join(response.thinking for response in responses if response.thinking) or None,
            tokens=sum(response.usage.total_tokens for response in responses),
            notes=_history.tool_rounds(messages, tools) or None,
            **said,
        )
