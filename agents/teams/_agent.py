"""The agent behind a team. It waits for nobody during a turn, so a participant's dead letter is the only one."""

import asyncio
from abc import ABC, abstractmethod
from datetime import datetime
from typing import ClassVar

from postbus import Agent, Context, Message, Reject, handler
from postbus._engine.hosting import Statements, keep_task_open
from postbus.agents._reflection import named_subclass
from postbus.agents.chat._log import Log
from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._protocol import NO_KEY, SENT_ONLY, CatchUp, Overheard, Turn, TurnOver, conversation_of
from postbus.agents.chat._stopped import stopped_turns
from postbus.agents.teams._progress import Job, Progress
from postbus.agents.teams._stop import ASKED_TO_STOP, Outside, StopCondition

sql = Statements(__file__)

_SENT = "postbus.ChatMessage"  # the topic of what is sent to a team, which opens a job only by start(to=)


class Begin(Message, name="postbus.Begin"):
    """Follows the opening message's commit, so that a selector finds that message in the history."""


class Stop(Message, name="postbus.Stop"):
    pass


class Rules(ABC):
    """The part of a Team that its agent follows."""

    name: str
    topic: str
    _descriptions: dict[str, str]  # of the participants, in their order
    _turns: dict[str, type[Turn]]  # for participants that a file declares
    _stop: StopCondition
    _max_turns: int | None

    @abstractmethod
    async def _next_speaker(self, progress: Progress, job: Job, ctx: Context) -> str: ...

    def _reason_to_stop(self, progress: Progress, job: Job) -> str | None:
        if job.asked_to_stop and not any(isinstance(leaf, Outside) for leaf in self._stop._leaves()):
            return ASKED_TO_STOP
        if reason := self._stop._reason(job):
            return reason
        if self._max_turns is not None and job.turns >= self._max_turns:
            return f"max_turns={self._max_turns} was reached before the stop condition"
        return None

    def _fault_in_opening(self, message: ChatMessage) -> str | None:
        return None


class TeamAgent(Agent[Progress], on_dead_letter="hold", max_depth=None):
    team: ClassVar[Rules]
    __source__: ClassVar[str | None] = None  # of a team from a file, so that an edit is a new code version

    async def take(self, message: ChatMessage, ctx: Context) -> None:
        if ctx.task_id is None:
            raise Reject(f"The team {ctx.agent} works in tasks. Use team.run, or start one on {self.team.topic!r}.")
        is_opening = ctx.task_id != self.state.task_id
        if is_opening and not await self._open(message, ctx):
            return
        job, log, conversation = self.state.run, Log(ctx), conversation_of(ctx.key, ctx.agent)
        speaker = job.speaker if job and ctx.sender == job.speaker else None
        for turn in await stopped_turns(ctx, getattr(type(self), "on_message")) if is_opening else ():  # noqa: B009
            self._relay(await log.add_stopped(turn), ctx)
        said = await log.say(conversation, message)
        await log.hear(said)
        self._relay(said, ctx, but=speaker)
        if job and speaker:
            await log.attribute(said, speaker, conversation)
            job.last_said, self.state.handoff = said, message.handoff
            self.team._stop._note(message, job)

    @handler(topic=SENT_ONLY)
    async def on_begin(self, message: Begin, ctx: Context) -> None:
        if job := self._current_job(ctx):
            await self._give_turn(job, ctx)

    @handler(topic=SENT_ONLY)
    async def on_turn_over(self, message: TurnOver, ctx: Context) -> None:
        if not (job := self._current_job(ctx)):
            return
        self.state.last_speaker, job.speaker = job.speaker, None
        job.turns += 1
        job.tokens += message.tokens
        job.seconds = (await _sent_at(ctx) - job.started_at).total_seconds()
        if reason := self.team._reason_to_stop(self.state, job):
            await self._finish(job, reason, ctx)
        else:
            await self._give_turn(job, ctx)

    @handler(topic=SENT_ONLY)
    async def on_stop(self, message: Stop, ctx: Context) -> None:
        if self.state.run and ctx.task_id == self.state.task_id:
            self.state.run.asked_to_stop = True

    # As a participant of an outer team.

    @handler(topic=SENT_ONLY)
    async def on_turn(self, message: Turn, ctx: Context) -> None:
        if message.team is None or message.team_key is None:
            raise Reject(f"The team {ctx.agent} takes turns only in another team. Use team.run.")
        job = Job(started_at=await _sent_at(ctx), outer=(message.team, message.team_key))
        self.state.task_id, self.state.run = ctx.task_id, job
        await self._give_turn(job, ctx)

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
            return bool(await ctx.fetch(sql.task_under_way, earlier))

        if not keep_task_open(ctx) and ctx.topic == _SENT:
            self._current_job(ctx)
            return False
        if ctx.key == NO_KEY:
            ctx.fail(
                f"The task has the key {NO_KEY!r}, as has all that comes with none. Start it with a key of its own."
            )
            return False
        if self.state.run is not None and await ctx.step("postbus.busy", earlier_is_under_way):
            ctx.fail(f"The conversation {ctx.key!r} is busy with task {earlier!r}. Wait for that, or use another key.")
            return False
        if fault := self.team._fault_in_opening(message):
            ctx.fail(fault)
            return False
        if self.state.run is not None:  # the earlier job was cut short, maybe before all had heard what was said
            for agent, key, payload in await ctx.fetch(sql.unheard, earlier, conversation_of(ctx.key, ctx.agent)):
                ctx.send(Overheard.model_validate_json(payload), to=agent, key=key)
        self.state.task_id, self.state.handoff = ctx.task_id, message.handoff
        self.state.run = Job(started_at=await _sent_at(ctx))
        ctx.send(Begin(), to=ctx.agent, key=ctx.key)
        return True

    def _current_job(self, ctx: Context) -> Job | None:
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

    async def _give_turn(self, job: Job, ctx: Context) -> None:
        job.speaker = await self.team._next_speaker(self.state, job, ctx)
        self.state.handoff = None
        turn = self.team._turns.get(job.speaker, Turn)(team=ctx.agent, team_key=ctx.key)
        ctx.send(turn, to=job.speaker, key=conversation_of(ctx.key, ctx.agent))

    async def _finish(self, job: Job, reason: str, ctx: Context) -> None:
        last = await Log(ctx).said(job.last_said) if job.last_said else None
        self.state.run = None
        if job.outer is None:
            await self.on_catch_up(CatchUp(), ctx)
            text, data = (last.text, last.data) if last else (None, None)
            ctx.complete({"stop_reason": reason, "turns": job.turns, "tokens": job.tokens, "text": text, "data": data})
            return
        outer, key = job.outer
        if last:
            handoff = None if last.handoff in self.team._descriptions else last.handoff
            update = {"speaker": ctx.agent, "tokens": job.tokens, "handoff": handoff}
            ctx.send(last.model_copy(update=update), to=outer, key=key)
        ctx.send(TurnOver(tokens=job.tokens), to=outer, key=key)


async def _sent_at(ctx: Context) -> datetime:
    """When the message was published: by the database's clock, and the same in every run of the handler."""
    sent_at: datetime = (await ctx.fetch(sql.published_at, ctx.message_id))[0]["published_at"]
    return sent_at


def agent_of(team: Rules) -> type[TeamAgent]:
    async def on_message(self: TeamAgent, message: ChatMessage, ctx: Context) -> None:
        await self.take(message, ctx)

    return named_subclass(TeamAgent, team.name, {"team": team, "on_message": handler(topic=team.topic)(on_message)})
