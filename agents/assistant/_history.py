"""A conversation as the model sees it, and a turn's tool calls as the conversation keeps them."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import JsonValue
from pydantic_ai import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from postbus.agents.chat import ChatMessage


class ModelInput(NamedTuple):
    earlier: list[ModelMessage]
    prompt: str


def window_start(history: Sequence[ChatMessage], tokens: int | None, count: Callable[[str], int]) -> int:
    """Drops whole turns, the oldest first, so no tool call loses its result. The latest always stays."""
    if tokens is not None:
        for index in reversed(range(len(history))):
            message = history[index]
            tokens -= count(labelled(message)) + (count(_json(message.notes)) if message.notes else 0)
            if tokens < 0:
                return min(index + 1, len(history) - 1)
    return 0


def model_input(history: Sequence[ChatMessage], start: int, own_name: str) -> ModelInput:
    """The history from `start` on. Providers want the user to speak first and last."""
    messages: list[ModelMessage] = []
    heard: list[str] = []
    for index in range(start, len(history)):
        message = history[index]
        if message.speaker != own_name:
            heard.append(labelled(message))
            continue
        messages.append(ModelRequest([UserPromptPart("\n\n".join(heard) or "Go on.")]))
        messages += _replayed(message.notes, index)
        messages.append(ModelResponse([TextPart(_said(message))]))
        heard = []
    return ModelInput(messages, "\n\n".join(heard) or "Go on.")


def labelled(message: ChatMessage) -> str:
    return _said(message) if message.speaker == "user" else f"{message.speaker}: {_said(message)}"


def tool_rounds(messages: Sequence[ModelMessage], tools: Collection[str]) -> list[JsonValue]:
    """Each round's calls to those tools. Ids and times are left out, so a turn reads the same in every run."""
    rounds: list[JsonValue] = []
    for response, answer in pairwise(messages):
        if isinstance(response, ModelResponse):
            results = {p.tool_call_id: p.model_response_str() for p in answer.parts if isinstance(p, ToolReturnPart)}
            calls: list[JsonValue] = [
                {"tool": call.tool_name, "arguments": call.args_as_dict(), "result": results[call.tool_call_id]}
                for call in response.tool_calls
                if call.tool_call_id in results and call.tool_name in tools
            ]
            if calls:
                rounds.append(calls)
    return rounds


def _replayed(notes: Any, turn: int) -> Iterator[ModelMessage]:
    for number, calls in enumerate(notes if isinstance(notes, list) else ()):
        named = [(f"call_{turn}_{number}_{n}", call) for n, call in enumerate(calls)]
        yield ModelResponse([ToolCallPart(call["tool"], call["arguments"], id_) for id_, call in named])
        yield ModelRequest([ToolReturnPart(call["tool"], call["result"], id_) for id_, call in named])


def _said(message: ChatMessage) -> str:
    return message.text or ("(nothing)" if message.data is None else _json(message.data))


def _json(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False)
