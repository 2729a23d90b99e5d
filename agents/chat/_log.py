"""A handler's reads and writes of conversations. Writes open the session, so they come last."""

import hashlib
import re
from typing import Any

from sqlalchemy import Result, text

from postbus import Context
from postbus._engine.hosting import Statements
from postbus.agents.chat._message import ChatMessage, for_others
from postbus.agents.chat._protocol import conversation_of
from postbus.agents.chat._stopped import StoppedTurn

sql = Statements(__file__)


def decoded(body: str, *, own: bool = False) -> ChatMessage:
    message = ChatMessage.model_validate_json(body)
    return message if own else for_others(message)


def _entry_id(conversation: str, message_id: str, replier: str | None) -> str:
    return hashlib.sha256(repr((conversation, message_id, replier)).encode()).hexdigest()[:32]


class Log:
    def __init__(self, ctx: Context, key: str | None = None) -> None:
        self._ctx = ctx
        self._tenant = ctx.tenant or ""
        self.key = key or ctx.key

    async def latest(self) -> int:
        """Where this instance's history ends."""
        return int((await self._ctx.fetch(sql.history_end, self._ctx.agent, self._tenant, self.key))[0]["seq"])

    async def history(self, until: int, limit: int | None, *, with_own: bool = True) -> list[ChatMessage]:
        """Without the message being handled, which is there already if it timed out and is replayed after others."""
        ctx = self._ctx
        asked = _entry_id(conversation_of(self.key, ctx.agent), ctx.message_id, None)
        rows = await ctx.fetch(sql.history, ctx.agent, self._tenant, self.key, until, limit, with_own, asked)
        return [decoded(row["body"], own=row["own"]) for row in reversed(rows)]

    async def said(self, said: str) -> ChatMessage | None:
        rows = await self._ctx.fetch(sql.entry, said, self._tenant)
        return decoded(rows[0]["body"]) if rows else None

    async def hubs(self) -> dict[str, list[str]]:
        """The members of each hub that broadcasts this instance's replies. None changes until the handler commits."""
        await self._execute(sql.hold_hubs, self._tenant, self.key)
        rows = await self._execute(sql.broadcasting_hubs, self._tenant, self.key, self._ctx.agent)
        return {row.name: row.members for row in rows}

    async def say(self, conversation: str, message: ChatMessage | None, *, is_reply: bool = False) -> str:
        """Appends the message being handled, or the reply to it, and returns the entry's id. None: as published."""
        ctx = self._ctx
        replier, replier_key = (ctx.agent, ctx.key) if is_reply else (None, None)
        said = _entry_id(conversation, ctx.message_id, replier)
        body = message and message.model_dump_json()
        await self._execute(
            sql.append, said, self._tenant, conversation, ctx.task_id, ctx.message_id, replier, replier_key, body
        )
        return said

    async def add_stopped(self, turn: StoppedTurn) -> str:
        """Appends it to this instance's conversation and history. Returns the id of the entry for what was asked."""
        conversation = conversation_of(self.key, self._ctx.agent)

        async def add(message: ChatMessage, *, own: bool) -> str:
            said = _entry_id(conversation, turn.message_id, "" if own else None)  # a replay may yet give the real reply
            body = message.model_dump_json()
            await self._execute(
                sql.append, said, self._tenant, conversation, turn.task_id, turn.message_id, None, None, body
            )
            await self.hear(said, own=own)
            return said

        asked = await add(turn.asked, own=False)
        if turn.done:
            await add(turn.done, own=True)
        return asked

    async def hear(self, said: str, *, instead: ChatMessage | None = None, own: bool = False) -> None:
        """Adds the entry to this instance's history."""
        body = instead and instead.model_dump_json()
        await self._execute(sql.add_to_history, said, self._ctx.agent, self._tenant, self.key, own, body)

    async def attribute(self, said: str, agent: str, key: str) -> None:
        """Adds the entry to the history of the instance that said it."""
        await self._execute(sql.add_to_history, said, agent, self._tenant, key, True, None)

    async def _execute(self, statement: str, *args: Any) -> Result[Any]:
        """Goes through the session's own `execute`, where a rebuild skips writes. That takes :p1 for $1."""
        named = text(re.sub(r"\$(?=\d)", ":p", statement))
        return await (await self._ctx.session()).execute(named, {f"p{n}": arg for n, arg in enumerate(args, 1)})
