"""The agent behind a team. It waits for nobody during a turn, so a participant's dead letter is the only one."""

import asyncio
import types
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar

from postbus import Agent, Context, Message, Reject, handler
from postbus.agents.chat._log import Log
from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._protocol import SENT_ONLY, CatchUp, Overheard, Turn, TurnOver, conversation_of
from postbus.agents.teams import _stop
from postbus.agents.teams._progress import Progress, Run

if TYPE_CHECKING:
    from postbus.agents.teams._team import Team

_SENT = "postbus.ChatMessage"  # the topic of what is sent to a team, which never opens a run
_PUBLISHED_AT = "SELECT published_at FROM postbus.messages WHERE message_id = $1"
IS_UNDER_WAY = "SELECT FROM postbus.tasks WHERE task_id = $1 AND status IN ('running', 'waiting', 'paused')"
# With those that are about to be withdrawn.
_UNHEARD = """
SELECT d.agent, d.key, m.payload FROM (
    SELECT message_id, agent, key FROM postbus.withdrawn WHERE task_id = $1 AND reason IN ('cancelled', 'timed_out')
    UNION ALL
    SELECT message_id, agent, key FROM postbus.pending
    WHERE task_id = $1 AND (SELECT status FROM postbus.tasks WHERE task_id = $1) IN ('cancelled', 'timed_out')
) d JOIN postbus.outbox m USING (message_id)
WHERE m.type = 'postbus.Overheard' AND starts_with(d.key || '/', $2 || '/') ORDER BY m.position
"""


class Begin(Message, name="postbus.Begin"):
    """Follows the opening message's commit, so that a selector finds that in the history."""


class Stop(Message, name="postbus.Stop"):
    pass


class Conductor(Agent[Progress], on_dead_letter="hold", max_depth=None):
    team: ClassVar["Team"]

    async def take(self, message: ChatMessage, ctx: Context) -> None:
        if ctx.task_id is None:
            raise Reject(f"The team {ctx.agent} works in tasks. Use team.run, or start one on {self.team.topic!r}.")
        is_opening = ctx.task_id != self.state.task_id
        if is_opening and not await self._open(message, ctx):
            return
        run, log, conversation = self.state.run, Log(ctx), conversation_of(ctx.key, ctx.agent)
        speaker = run.speaker if run and ctx.sender == run.speaker else None
        said = await log.say(conversation, message)
        await log.hear(said)
        self._relay(said, ctx, but=speaker)
        if run and speaker:
            await log.attribute(said, speaker, conversation)
            run.last_said, self.state.handoff = said, message.handoff
            _stop.note(self.team._stop, message, run)

    @handler(topic=SENT_ONLY)
    async def on_begin(self, message: Begin, ctx: Context) -> None:
        if run := self._current_run(ctx):
            await self._give_turn(run, ctx)

    @handler(topic=SENT_ONLY)
    async def on_turn_over(self, message: TurnOver, ctx: Context) -> None:
        if not (run := self._current_run(ctx)):
            return
        self.state.last_speaker, run.speaker = run.speaker, None
        run.turns += 1
        run.tokens += message.tokens
        run.seconds = (await _sent_at(ctx) - run.started_at).total_seconds()
        if reason := self.team._reason_to_stop(self.state, run):
            await self._finish(run, reason, ctx)
        else:
            await self._give_turn(run, ctx)

    @handler(topic=SENT_ONLY)
    async def on_stop(self, message: Stop, ctx: Context) -> None:
        if self.state.run and ctx.task_id == self.state.task_id:
            self.state.run.asked_to_stop = True

    # As a participant of an outer team.

    @handler(topic=SENT_ONLY)
    async def on_turn(self, message: Turn, ctx: Context) -> None:
        if message.team is None or message.team_key is None:
            raise Reject(f"The team {ctx.agent} takes turns only in another team. Use team.run.")
        run = Run(started_at=await _sent_at(ctx), outer=(message.team, message.team_key))
        self.state.task_id, self.state.run = ctx.task_id, run
        await self._give_turn(run, ctx)

    @handler(topic=SENT_ONLY)
    async def on_overheard(self, message: Overheard, ctx: Context) -> None:
        await Log(ctx).hear(message.said)
        self._relay(message.said, ctx)

    @handler(topic=SENT_ONLY)
    async def on_catch_up(self, message: CatchUp, ctx: Context) -> None:
        key = conversation_of(ctx.key, ctx.agent)
        await asyncio.gather(*(ctx.ask(message, to=name, key=key) for name in self.team._descriptions))

    async def _open(self, message: ChatMessage, ctx: Context) -> bool:
        earlier = self.state.task_id

        async def earlier_is_under_way() -> bool:
            return bool(await ctx.fetch(IS_UNDER_WAY, earlier))

        if ctx.topic == _SENT:
            self._current_run(ctx)
            return False
        if self.state.run is not None and await ctx.step("postbus.busy", earlier_is_under_way):
            ctx.fail(f"The conversation {ctx.key!r} is busy with task {earlier!r}. Wait for that, or use another key.")
            return False
        if fault := self.team._fault_in_opening(message):
            ctx.fail(fault)
            return False
        if self.state.run is not None:  # it was cut short, maybe before all had heard what it said
            for agent, key, payload in await ctx.fetch(_UNHEARD, earlier, conversation_of(ctx.key, ctx.agent)):
                ctx.send(Overheard.model_validate_json(payload), to=agent, key=key)
        self.state.task_id, self.state.handoff = ctx.task_id, message.handoff
        self.state.run = Run(started_at=await _sent_at(ctx))
        ctx.send(Begin(), to=ctx.agent, key=ctx.key)
        return True

    def _current_run(self, ctx: Context) -> Run | None:
        """A task that failed or timed out may be replayed after another has taken its conversation over."""
        if ctx.task_id == self.state.task_id:
            return self.state.run
        since = f"went on in task {self.state.task_id!r}" if self.state.task_id else "has not been started"
        ctx.fail(f"The conversation {ctx.key!r} {since}. Start a new task with team.run, or on {self.team.topic!r}.")
        return None

    def _relay(self, said: str, ctx: Context, but: str | None = None) -> None:
        for name in self.team._descriptions:
            if name != but:
                ctx.send(Overheard(said=said), to=name, key=conversation_of(ctx.key, ctx.agent))

    async def _give_turn(self, run: Run, ctx: Context) -> None:
        run.speaker = await self.team._next_speaker(self.state, run, ctx)
        self.state.handoff = None
        turn = self.team._turns.get(run.speaker, Turn)(team=ctx.agent, team_key=ctx.key)
        ctx.send(turn, to=run.speaker, key=conversation_of(ctx.key, ctx.agent))

    async def _finish(self, run: Run, reason: str, ctx: Context) -> None:
        last = await Log(ctx).said(run.last_said) if run.last_said else None
        self.state.run = None
        if run.outer is None:
            await self.on_catch_up(CatchUp(), ctx)
            text, data = (last.text, last.data) if last else (None, None)
            ctx.complete({"stop_reason": reason, "turns": run.turns, "tokens": run.tokens, "text": text, "data": data})
            return
        outer, key = run.outer
        if last:
            handoff = None if last.handoff in self.team._descriptions else last.handoff
            update = {"speaker": ctx.agent, "tokens": run.tokens, "handoff": handoff}
            ctx.send(last.model_copy(update=update), to=outer, key=key)
        ctx.send(TurnOver(tokens=run.tokens), to=outer, key=key)


async def _sent_at(ctx: Context) -> datetime:
    """The database's clock, and the same in every run of the handler."""
    sent_at: datetime = (await ctx.fetch(_PUBLISHED_AT, ctx.message_id))[0][0]
    return sent_at


def conductor_of(team: "Team") -> type[Conductor]:
    async def on_message(self: Conductor, message: ChatMessage, ctx: Context) -> None:
        await self.take(message, ctx)

    body = {"team": team, "on_message": handler(topic=team.topic)(on_message), "__module__": __name__}
    return types.new_class("Conductor", (Conductor,), {"name": team.name}, lambda namespace: namespace.update(body))
