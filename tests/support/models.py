"""Scripted models."""

import json

from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel


def call(tool, /, **arguments):
    return ToolCallPart(tool, arguments)


def results(messages):
    """What the tools of the last round returned."""
    return [part.content for part in messages[-1].parts if isinstance(part, ToolReturnPart)]


def model(answer):
    """`answer(messages, info)` gives a text, a part or a list of them. Each request that is not streamed costs 15."""

    def parts(messages, info):
        said = answer(messages, info)
        return [TextPart(p) if isinstance(p, str) else p for p in (said if isinstance(said, list) else [said])]

    async def respond(messages, info):
        return ModelResponse(parts(messages, info), usage=RequestUsage(input_tokens=10, output_tokens=5))

    async def stream(messages, info):
        for n, part in enumerate(parts(messages, info)):
            if isinstance(part, TextPart):
                for character in part.content:
                    yield character
            else:
                yield {n: DeltaToolCall(part.tool_name, json.dumps(part.args))}

    return FunctionModel(respond, stream_function=stream)


class Script:
    """A model that gives these answers in order. An answer may be a function of the messages, or an error to raise."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []
        self.tools = []  # the names on offer, for each request
        self.model = model(self._answer)

    def _answer(self, messages, info):
        self.requests.append(list(messages))
        self.tools.append([tool.name for tool in info.function_tools])
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer(messages) if callable(answer) else answer
