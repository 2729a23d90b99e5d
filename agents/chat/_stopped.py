"""Turns that were cancelled or timed out. They commit nothing, so the next turn adds them to the history."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from postbus import Context
from postbus._engine import hosting
from postbus.agents.chat._message import ChatMessage

sql = hosting.Statements(__file__)


class StoppedTurn(BaseModel):
    task_id: str
    message_id: str
    asked: ChatMessage
    done: ChatMessage | None = None  # what the participant has to say of its work until then


async def stopped_turns(ctx: Context, handler: Callable[..., Any]) -> list[StoppedTurn]:
    """Those for that handler that came before the message at hand, and are in no history yet."""
    turns = []
    for task_id, message_id in await ctx.fetch(sql.stopped_turns, ctx.agent, ctx.tenant or "", ctx.key, ctx.message_id):
        if isinstance(asked := await hosting.stopped_message(ctx, message_id, handler), ChatMessage):
            turns.append(StoppedTurn(task_id=task_id, message_id=message_id, asked=asked))
    return turns
