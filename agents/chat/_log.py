"""A handler's reads and writes of conversations. Writes open the session, so they come last."""

import hashlib
from typing import Any

from sqlalchemy import Result, text

from postbus import Context
from postbus.agents.chat._message import ChatMessage, for_others

_LATEST = "SELECT coalesce(max(seq), 0) FROM postbus._chat_histories WHERE agent = $1 AND key = $2"
_HISTORY = """
SELECT h.own, coalesce(h.body, s.body) AS body
FROM postbus._chat_histories h CROSS JOIN LATERAL (SELECT body FROM postbus._chat_texts WHERE id = h.said OFFSET 0) s
WHERE h.agent = $1 AND h.key = $2 AND h.seq <= $3 AND ($5 OR NOT h.own) ORDER BY h.seq DESC LIMIT $4
"""
_SAID = "SELECT body FROM postbus._chat_texts WHERE id = $1"
_HOLD_HUBS = "SELECT pg_advisory_xact_lock_shared(hashtext('postbus.hubs'), hashtext(:key))"
_HUBS = """
SELECT name, members FROM postbus._chat_hubs WHERE key = :key AND :agent = ANY (members) AND auto_broadcast ORDER BY name
"""
_SAY = "CALL postbus._chat_append(:id, :conversation, :task_id, :message_id, :replier, :replier_key, :body)"
_HEAR = "CALL postbus._chat_add_to_history(:said, :agent, :key, :own, :body)"


def decoded(body: str, *, own: bool = False) -> ChatMessage:
    message = ChatMessage.model_validate_json(body)
    return message if own else for_others(message)


class Log:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    async def latest(self) -> int:
        """Where this instance's history ends now."""
        return int((await self._ctx.fetch(_LATEST, self._ctx.agent, self._ctx.key))[0][0])

    async def history(self, until: int, limit: int | None, *, with_own: bool = True) -> list[ChatMessage]:
        rows = await self._ctx.fetch(_HISTORY, self._ctx.agent, self._ctx.key, until, limit, with_own)
        return [decoded(row["body"], own=row["own"]) for row in reversed(rows)]

    async def said(self, said: str) -> ChatMessage | None:
        rows = await self._ctx.fetch(_SAID, said)
        return decoded(rows[0]["body"]) if rows else None

    async def hubs(self) -> dict[str, list[str]]:
        """The members of each hub that broadcasts this instance's replies. They stay so until the handler commits."""
        await self._execute(_HOLD_HUBS, key=self._ctx.key)
        rows = await self._execute(_HUBS, key=self._ctx.key, agent=self._ctx.agent)
        return {row.name: row.members for row in rows}

    async def say(self, conversation: str, message: ChatMessage | None, *, is_reply: bool = False) -> str:
        """Appends the message being handled, or the reply to it, and returns its id. None takes it as published."""
        ctx = self._ctx
        replier, replier_key = (ctx.agent, ctx.key) if is_reply else (None, None)
        said = hashlib.sha256(repr((conversation, ctx.message_id, replier)).encode()).hexdigest()[:32]
        await self._execute(
            _SAY,
            id=said,
            conversation=conversation,
            task_id=ctx.task_id,
            message_id=ctx.message_id,
            replier=replier,
            replier_key=replier_key,
            body=message and message.model_dump_json(),
        )
        return said

    async def hear(self, said: str, *, instead: ChatMessage | None = None, own: bool = False) -> None:
        """Adds to this instance's history."""
        body = instead and instead.model_dump_json()
        await self._execute(_HEAR, said=said, agent=self._ctx.agent, key=self._ctx.key, own=own, body=body)

    async def attribute(self, said: str, agent: str, key: str) -> None:
        """Adds to the history of the instance that said it."""
        await self._execute(_HEAR, said=said, agent=agent, key=key, own=True, body=None)

    async def _execute(self, statement: str, **parameters: Any) -> Result[Any]:
        return await (await self._ctx.session()).execute(text(statement), parameters)
