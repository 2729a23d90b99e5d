"""Model requests: what they cost, and their text as it arrives."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from pydantic_ai import (
    AgentStreamEvent,
    ModelConnectionError,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)

from postbus import Context
from postbus.agents.assistant._scope import current


def accept(ctx: Context, result: object) -> None:
    """Charges for a response, and refuses one that was cut off, before it is stored for good.

    Prices come from the provider, or else from the table that is installed with pydantic-ai.
    """
    response = getattr(result, "response", result)  # a stream's result may wrap it
    if isinstance(response, ModelResponse):
        cost = response.usage.cost
        if cost is None:
            with suppress(LookupError, ValueError):
                cost = response.cost().total_price
        ctx.spend(tokens=response.usage.total_tokens, cost=cost or 0)
        if response.state == "incomplete" and response.finish_reason is None:
            raise ModelConnectionError(
                response.model_name or "", "The stream ended before the answer did", phase="read"
            )


async def streamed(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    scope = current()
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                if text:
                    scope.ctx.stream(text, name=scope.step)
        yield event
