"""The ways to pick who speaks next."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from postbus import Context, DeclarationError
from postbus.agents._reflection import called
from postbus.agents.chat._log import Log
from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._names import Member
from postbus.agents.teams._progress import Job, Progress
from postbus.agents.teams._stop import StopCondition, positive
from postbus.agents.teams._team import Team

Select: TypeAlias = Callable[[Sequence[ChatMessage], Mapping[str, str]], str | Awaitable[str | None] | None]


class RoundRobinTeam(Team):
    """The participants speak in the order listed, round and round."""

    async def _next_speaker(self, progress: Progress, job: Job, ctx: Context) -> str:
        names, last = list(self._descriptions), progress.last_speaker
        return names[(names.index(last) + 1) % len(names)] if last in names else names[0]


class HandoffTeam(Team):
    """The first participant speaks until its `handoff` names the next. A handoff out of the team stops it."""

    async def _next_speaker(self, progress: Progress, job: Job, ctx: Context) -> str:
        names = self._descriptions
        return next(name for name in (progress.handoff, progress.last_speaker, *names) if name in names)

    def _reason_to_stop(self, progress: Progress, job: Job) -> str | None:
        reason = super()._reason_to_stop(progress, job)
        if reason is None and progress.handoff is not None and progress.handoff not in self._descriptions:
            return f"{progress.last_speaker} handed off to {progress.handoff!r}, who is not in the team"
        return reason

    def _fault_in_opening(self, message: ChatMessage) -> str | None:
        if message.handoff is None or message.handoff in self._descriptions:
            return None
        return (
            f"The task hands off to {message.handoff!r}, who is not in the team. Use: {', '.join(self._descriptions)}."
        )


class SelectorTeam(Team):
    """A function or a model picks each speaker. The choice is stored, and not made again after a crash.

    select         (history, candidates) -> name, async or not, where candidates maps names to descriptions
    model          a pydantic-ai model or its name. It picks if there is no `select`, or when that returns None.
    instructions   for the model
    repeat         whether the last speaker is a candidate
    history_limit  how many of the latest messages `select` and the model get; by default all
    """

    def __init__(
        self,
        name: str,
        participants: Iterable[Member | Team],
        *,
        stop: StopCondition,
        select: Select | None = None,
        model: Any = None,
        instructions: str | None = None,
        repeat: bool = True,
        history_limit: int | None = None,
        description: str = "",
        max_turns: int | None = 1000,
    ) -> None:
        super().__init__(name, participants, stop=stop, description=description, max_turns=max_turns)
        if not (callable(select) or (select is None and model is not None)):
            raise DeclarationError(f"Team {name!r} needs select=, a function (history, candidates) -> name, or model=.")
        if not repeat and len(self._descriptions) < 2:
            raise DeclarationError(f"Team {name!r} has repeat=False, and so needs a second participant.")
        if model is not None:
            import postbus.agents.assistant  # noqa: F401 - a missing extra shows now, not in mid-task
        self._select = select
        self._model = model
        self._instructions = instructions
        self._repeat = repeat
        self._history_limit = None if history_limit is None else positive("history_limit=", history_limit)

    async def _next_speaker(self, progress: Progress, job: Job, ctx: Context) -> str:
        barred = None if self._repeat else progress.last_speaker
        candidates = {name: text for name, text in self._descriptions.items() if name != barred}
        if len(candidates) == 1:
            return next(iter(candidates))
        # The mailbox is held from the handler's first run to its last, so the history never differs.
        log = Log(ctx)
        # What an inner team said in the outer one repeats its last participant.
        history = await log.history(await log.latest(), self._history_limit, with_own=False)
        if self._select and (name := await ctx.step("postbus.speaker", self._selected, history, candidates)):
            return name

        from postbus.agents.assistant import choose_speaker

        choice = await choose_speaker(self._model, history, candidates, ctx, instructions=self._instructions)
        job.tokens += choice.tokens
        return choice.name

    async def _selected(self, history: list[ChatMessage], candidates: dict[str, str]) -> str | None:
        """The choice is checked inside the step, so that a bad one is not stored and a retry asks again."""
        name = await called(self._select, list(history), dict(candidates)) if self._select else None
        if (name is None and self._model is not None) or (isinstance(name, str) and name in candidates):
            return name
        raise ValueError(f"The selector of {self.name} returned {name!r}. Return one of: {', '.join(candidates)}.")
