"""The base of every agent that takes part in conversations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel
from typing_extensions import TypeVar

from postbus import Agent, Context, DeclarationError, Reject, handler
from postbus._engine.hosting import Statements
from postbus.agents._reflection import called, named_subclass
from postbus.agents.chat._log import Log
from postbus.agents.chat._message import ChatMessage, for_others, with_thinking_apart
from postbus.agents.chat._protocol import (
    HUB_TOPICS,
    SENT_ONLY,
    CatchUp,
    Overheard,
    Turn,
    TurnOver,
    conversation_key,
    conversation_of,
)
from postbus.agents.chat._stopped import StoppedTurn, stopped_turns

StateT = TypeVar("StateT", default=None)

sql = Statements(__file__)


class _NoState(BaseModel):
    pass


class _Earlier(BaseModel):
    until: int  # where the stored history ends
    stopped: list[StoppedTurn]


class _WithOwnState(Agent[StateT]):
    pass


if TYPE_CHECKING:

    class _WithMailbox: ...
else:
    # The bus takes the first base that names a state. With this one, a participant that names none has a mailbox.
    class _WithMailbox(Agent[_NoState]):
        pass


class Participant(_WithOwnState[StateT], _WithMailbox):
    """An agent that talks. Write `reply`; `Participant[Model]` also has `self.state`.

    Each key is an instance with a history of its own: all that it was asked, overheard and said. A message with no
    key is a conversation of its own, and the same key under two tenants is two instances.

    description    what it is good for, which a team's selector reads
    history_limit  how many of the latest messages `reply` gets; by default all
    """

    description: ClassVar[str] = ""
    history_limit: int | None = None

    @classmethod
    def named(cls, name: str, /, **attributes: Any) -> type[Self]:
        """A subclass with that agent name and those class attributes, to use one class for several participants."""
        for attribute in attributes:
            if not any(attribute in (*vars(base), *getattr(base, "__annotations__", ())) for base in cls.__mro__):
                raise DeclarationError(f"{cls.__name__} has no attribute {attribute!r}. Declare it on the class.")
        return named_subclass(cls, name, attributes)

    async def reply(self, history: Sequence[ChatMessage], ctx: Context) -> ChatMessage | str:
        """Takes a turn. It runs again after a crash or a wait, with the same history: put model calls in steps."""
        raise Reject(f"{ctx.agent} cannot speak. Give it `async def reply(self, history, ctx)`.")

    async def before_observe(self, message: ChatMessage, ctx: Context) -> ChatMessage | None:
        """Returns what this participant is to hear instead, or None for nothing. Others are not affected."""
        return message

    async def observe(self, message: ChatMessage, ctx: Context) -> None:
        """Called once for each message that another says in its hub or team, before its own next turn."""

    @handler(topic=SENT_ONLY)
    async def _on_message(self, message: ChatMessage, ctx: Context) -> ChatMessage | None:
        if not ctx.topic.startswith(HUB_TOPICS):
            log = self._log_of_turn(ctx)
            reply = await self._take_turn(ctx, for_others(message))
            await log.hear(await log.say(conversation_of(log.key, ctx.agent), message))
            return await self._answer(reply, ctx)
        log = Log(ctx)
        heard = None if message.speaker == ctx.agent else await self._observed(for_others(message), ctx)
        said = await log.say(conversation_of(ctx.key, ctx.topic.partition("/")[2]), None)
        if heard is not None:
            await log.hear(said, instead=heard)
        return None

    @handler(topic=SENT_ONLY)
    async def _on_turn(self, message: Turn, ctx: Context) -> ChatMessage | None:
        reply = await self._take_turn(ctx)
        if message.team is None:
            return await self._answer(reply, ctx)
        ctx.send(reply, to=message.team, key=message.team_key)
        ctx.send(TurnOver(tokens=reply.tokens), to=message.team, key=message.team_key)
        return None

    @handler(topic=SENT_ONLY)
    async def _on_overheard(self, message: Overheard, ctx: Context) -> None:
        log = Log(ctx)
        said = await log.said(message.said)
        if said is not None and (heard := await self._observed(said, ctx)) is not None:
            await log.hear(message.said, instead=None if heard == said else heard)

    @handler(topic=SENT_ONLY)
    async def _on_catch_up(self, message: CatchUp, ctx: Context) -> None:
        await self._require_all_observed(ctx)

    def _log_of_turn(self, ctx: Context) -> Log:
        key = conversation_key(ctx)
        if key != ctx.key and not isinstance(self.state, _NoState):
            raise Reject(
                f"{ctx.agent} was sent a message with no key, and its state would be shared with every other such "
                "conversation. Send it again with a key that names the conversation."
            )
        return Log(ctx, key)

    async def _take_turn(self, ctx: Context, *asked: ChatMessage) -> ChatMessage:
        log, limit = self._log_of_turn(ctx), self.history_limit
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise Reject(f"{ctx.agent} has history_limit={limit!r}. Set a whole number from 1 up, or None.")

        async def history_ends() -> int | _Earlier:
            await self._require_all_observed(ctx)
            turns = await stopped_turns(ctx, Participant._on_message) if log.key == ctx.key else []
            for turn in turns:
                turn.done = await self._done_before_stop(turn.message_id, ctx)
            return _Earlier(until=await log.latest(), stopped=turns) if turns else await log.latest()

        earlier = await ctx.step("postbus.history", history_ends)
        until, stopped = (earlier, []) if isinstance(earlier, int) else (earlier.until, earlier.stopped)
        history = await log.history(until, None if limit is None else limit - len(asked))
        history += [each for turn in stopped for each in (for_others(turn.asked), turn.done) if each]
        reply = await called(self.reply, [*history, *asked][-(limit or 0) :], ctx)
        if isinstance(reply, str):
            reply = ChatMessage(text=reply)
        if not isinstance(reply, ChatMessage):
            raise Reject(f"{ctx.agent}.reply returned a {type(reply).__name__}. Return a string or a ChatMessage.")
        fields = {name: getattr(reply, name) for name in ChatMessage.model_fields} | {"speaker": ctx.agent}
        for turn in stopped:
            await log.add_stopped(turn)
        return with_thinking_apart(ChatMessage.model_validate(fields))

    async def _done_before_stop(self, message_id: str, ctx: Context) -> ChatMessage | None:
        """What stands for the reply to that message, whose turn was cancelled or timed out."""
        return None

    async def _answer(self, reply: ChatMessage, ctx: Context) -> ChatMessage:
        """The hubs' other members get the reply in the commit that answers, and so ahead of any later turn."""
        log = self._log_of_turn(ctx)
        hubs = await log.hubs()
        names = list(hubs) or [ctx.agent]
        said = [await log.say(conversation_of(log.key, name), reply, is_reply=True) for name in names]
        await log.hear(said[0], own=True)
        for member in sorted({member for members in hubs.values() for member in members} - {ctx.agent}):
            ctx.send(Overheard(said=said[0]), to=member, key=ctx.key)
        return reply

    async def _observed(self, message: ChatMessage, ctx: Context) -> ChatMessage | None:
        await self._require_all_observed(ctx)
        heard = await called(self.before_observe, message, ctx)
        if not isinstance(heard, ChatMessage | None):
            raise Reject(f"{ctx.agent}.before_observe returned a {type(heard).__name__}. Return a ChatMessage or None.")
        if heard is not None:
            await called(self.observe, heard, ctx)
        return heard

    async def _require_all_observed(self, ctx: Context) -> None:
        """A mailbox goes on past a dead letter. That suits a failed turn, but would leave a hole in the history."""
        kind = type(self)
        if kind.observe is Participant.observe and kind.before_observe is Participant.before_observe:
            return
        if dead := await ctx.fetch(sql.unobserved_message, ctx.agent, ctx.tenant or "", ctx.key, HUB_TOPICS):
            raise Reject(
                f"{ctx.agent} failed to observe an earlier message, {dead[0]['message_id']!r}, and does not go on "
                "without it. Replay both, or discard that one and replay this."
            )
