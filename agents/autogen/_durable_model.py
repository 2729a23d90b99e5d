"""A model client whose calls are steps."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from autogen_core import ComponentModel
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage, ModelInfo, RequestUsage

from postbus import InvalidInput
from postbus.agents.autogen._internals import Scripts
from postbus.agents.autogen._outcomes import Outcome
from postbus.agents.autogen._recording import collected, recorded, relayed
from postbus.agents.autogen._scope import Scope, current_scope


def durable_model(client: ChatCompletionClient) -> ChatCompletionClient:
    """Stores each answer, so that a turn that runs again does not pay for it twice.

    Its tokens count towards the task's. Outside a DurableRuntime it is the client as it was.
    """
    if not isinstance(client, ChatCompletionClient):
        raise InvalidInput(f"durable_model takes a ChatCompletionClient, not a {type(client).__name__}.")
    return client if isinstance(client, _DurableModel) else _DurableModel(client)


class _DurableModel(ChatCompletionClient):
    def __init__(self, client: ChatCompletionClient) -> None:
        self._client = client
        self._scripts = Scripts(client)

    async def create(self, messages: Sequence[LLMMessage], **options: Any) -> CreateResult:
        if (scope := current_scope()) is None:
            return await self._client.create(messages, **options)

        async def call() -> list[Any]:
            return [await self._client.create(messages, **options)]

        result: CreateResult = (await self._step(scope, scope.name("model", list(messages)), call))[-1]
        return result

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        if (scope := current_scope()) is None:
            stream = self._client.create_stream(messages, **options)
        else:
            name = scope.name("model", list(messages))

            async def call(relay: Callable[[Any], None]) -> list[Any]:
                def show(text: str) -> None:
                    relay(text)
                    if scope.agent:  # a team's run streams for its members
                        scope.delivery.ctx.stream(text)

                chunks = self._client.create_stream(messages, **options)
                return await collected(chunks, show, lambda item: not isinstance(item, str))

            stream = relayed(lambda relay: self._step(scope, name, lambda: call(relay)))
        async with aclosing(stream):
            async for item in stream:
                yield item

    async def _step(self, scope: Scope, name: str, call: Callable[[], Awaitable[list[Any]]]) -> list[Any]:
        async def paid() -> Outcome:
            *chunks, result = await call()
            scope.delivery.ctx.spend(tokens=result.usage.prompt_tokens + result.usage.completion_tokens)
            others = {"chunks": scope.codec.encode(chunks), "scripts": self._scripts.places()}
            return {"value": scope.codec.encode(result, "The answer")} | {k: v for k, v in others.items() if v}

        outcome, error = await recorded(scope, name, paid)
        if error:
            raise error
        self._scripts.advance(outcome.get("scripts", []))
        return list(scope.codec.decode([*outcome.get("chunks", ()), outcome["value"]]))

    async def close(self) -> None:
        await self._client.close()

    def actual_usage(self) -> RequestUsage:
        return self._client.actual_usage()

    def total_usage(self) -> RequestUsage:
        return self._client.total_usage()

    def count_tokens(self, messages: Sequence[LLMMessage], **options: Any) -> int:
        return self._client.count_tokens(messages, **options)

    def remaining_tokens(self, messages: Sequence[LLMMessage], **options: Any) -> int:
        return self._client.remaining_tokens(messages, **options)

    @property
    def capabilities(self) -> Any:
        return self._client.capabilities

    @property
    def model_info(self) -> ModelInfo:
        return self._client.model_info

    def dump_component(self) -> ComponentModel:
        return self._client.dump_component()
