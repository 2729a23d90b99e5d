"""What assistants remember between conversations: rows of postbus.memories, found by full-text search."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from pydantic_ai import FunctionToolset, ModelRetry

from postbus import Context, InvalidInput, Reject
from postbus._engine.hosting import Statements, checks
from postbus.agents._reflection import called
from postbus.agents.assistant._scope import current, tagged
from postbus.agents.chat._protocol import conversation_key

sql = Statements(__file__)

_MAX_TEXT = 10_000  # characters, as in the table
_MAX_NAME = 2000  # bytes


class Memory:
    """The docstrings of the three tools are for the model."""

    def __init__(self, ctx: Context, name: str, key: str = "") -> None:
        self._ctx = ctx
        self._place = name, ctx.tenant or "", key

    @classmethod
    async def of(cls, setting: bool | str | Callable[..., Any], ctx: Context) -> Self | None:
        """The memory that an Assistant's setting names."""
        if not setting:
            return None
        if setting is True:  # in a column of its own, a key cannot be taken for part of another memory's name
            return cls(ctx, ctx.agent, conversation_key(ctx))
        if isinstance(setting, str):
            name = setting.replace("{key}", conversation_key(ctx))
        else:
            # Python binds `memory = lambda ctx: ...` as it does a method.
            is_misbound = inspect.ismethod(setting) and not inspect.signature(setting).parameters
            name = await called(getattr(setting, "__func__") if is_misbound else setting, ctx)  # noqa: B009
        try:
            return cls(ctx, checks.text(f"The name of {ctx.agent}'s memory", name, _MAX_NAME))
        except InvalidInput as error:
            raise Reject(str(error)) from None

    def toolset(self) -> FunctionToolset[Any]:
        return FunctionToolset([self.remember, self.recall, self.forget], id="memory")

    async def for_turn(self, prompt: str) -> list[str]:
        ctx, scope = self._ctx, current()
        old_stem = f"{tagged(ctx.agent, scope.old_name)}/memory"
        step = await scope.names.find(ctx, f"{ctx.agent}/memory", prompt, old_stem, may_borrow=False)

        async def recalled() -> list[str]:  # takes no argument, as a prompt may vary between runs
            return await self.recall(prompt)

        return await ctx.step(step, recalled)

    async def remember(self, text: str) -> str:
        """Save one fact for later conversations, in words that make sense on their own."""
        if not 0 < len(text.strip()) <= _MAX_TEXT:
            raise ModelRetry(f"A memory has from 1 to {_MAX_TEXT:,} characters.")
        await self._ctx.fetch(sql.remember, *self._place, _storable(text.strip()))
        return "Saved."

    async def recall(self, query: str) -> list[str]:
        """Search the saved facts by keywords."""
        rows = await self._ctx.fetch(sql.recall, *self._place, _storable(query[-2000:]))
        return [row["text"] for row in rows]

    async def forget(self, text: str) -> str:
        """Delete the saved fact that has exactly this text."""
        is_found = await self._ctx.fetch(sql.forget, *self._place, _storable(text))
        return "Deleted." if is_found else "No saved fact has that text."


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", " ")
