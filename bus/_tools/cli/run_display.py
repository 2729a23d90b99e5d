"""What `postbus run` prints, and how a person answers at the terminal."""

import asyncio
import shlex
import sys
from contextlib import aclosing

import typer

from postbus._bus import Bus
from postbus._model.errors import PostbusError, TaskFailed
from postbus._operations.reading.live_text import Chunk
from postbus._tools.cli.output import note, one_line, print_json, safe, say
from postbus.agents.chat import ChatMessage
from postbus.agents.teams import Question, Team, TeamResult

_PRIVATE = {"thinking", "notes"}


async def converse(
    bus: Bus,
    team: Team,
    task: str | None,
    *,
    task_id: str | None,
    key: str | None,
    tenant: str | None,
    again: list[str],
    as_json: bool,
) -> None:
    async with bus:
        if task is not None:
            task_id = (await team.start(bus, task, task_id=task_id, key=key, tenant=tenant)).id
        elif tenant is not None:
            await bus.task(str(task_id), tenant=tenant).status()  # raises for another's task
        resume = shlex.join([*again, "--id", str(task_id)])
        if task is not None:
            note(f"Task {task_id}. If it is interrupted: {resume}")
        screen, keyboard = _Screen(is_live=sys.stdout.isatty()), _Keyboard(bus)
        try:
            async with aclosing(team.run_stream(bus, task_id=task_id)) as events:
                async for event in events:
                    if isinstance(event, Question):
                        keyboard.ask(event)
                    elif not as_json:
                        screen.show(event)
                    elif isinstance(event, TeamResult):
                        print_json(vars(event) | {"messages": [m.model_dump(exclude=_PRIVATE) for m in event.messages]})
                    if isinstance(event, ChatMessage):
                        keyboard.stop()
        except TaskFailed as error:
            explanation = await bus.task(error.task_id).explain()
            if not any(finding.kind in ("dead_letter", "outcome_unknown") for finding in explanation.findings):
                raise
            replay = shlex.join(["postbus", "replay", error.task_id])
            raise PostbusError(f"{error}\nMend the cause, then: {replay} && {resume}") from None
        finally:
            keyboard.stop()
            screen.end_line()


class _Screen:
    """Live text goes to a terminal only: it may be void, and a file or pipe should get each message once."""

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._source: tuple[str, str, str] | None = None
        self._shown = ""

    def show(self, event: ChatMessage | Chunk | TeamResult) -> None:
        if isinstance(event, Chunk):
            if self._is_live:
                self._show_live(event)
        elif isinstance(event, ChatMessage):
            was_shown = self._source and (self._source[0], self._shown.strip()) == (event.speaker, event.text.strip())
            self.end_line()
            if not was_shown:
                say(f"{one_line(event.speaker)}:\n{_indented(event.text.rstrip())}")
            if event.handoff:
                say(f"  (hands off to {one_line(event.handoff)})")
        else:
            note(f"Stopped: {event.stop_reason}. Turns: {event.turns:,}. Tokens: {event.tokens:,}.")

    def end_line(self) -> None:
        if self._source:
            say()
        self._source, self._shown = None, ""

    def _show_live(self, chunk: Chunk) -> None:
        source = (chunk.agent, chunk.message_id, chunk.name)
        if chunk.restarts or source != self._source:
            self.end_line()
            typer.echo(f"{one_line(chunk.agent)}{' (again)' if chunk.restarts else ''}:\n  ", nl=False)
        self._source, self._shown = source, self._shown + chunk.text
        typer.echo(safe(chunk.text).replace("\n", "\n  "), nl=False)


def _indented(text: str) -> str:
    """Indents a message, so that no text can pass for another speaker's line."""
    return "  " + text.replace("\r\n", "\n").replace("\n", "\n  ")


class _Keyboard:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._is_reading = False
        self._sending: asyncio.Task[None] | None = None

    def ask(self, question: Question) -> None:
        command = shlex.join(["postbus", "answer", question.wait_id, '"TEXT"'])
        if not sys.stdin.isatty():
            note(f"It is {question.person}'s turn. To answer: {command}")
            return
        note(f"It is {question.person}'s turn. Type one line, or from elsewhere: {command}")
        asyncio.get_running_loop().add_reader(sys.stdin, self._read, question)
        self._is_reading = True

    def stop(self) -> None:
        if self._is_reading:
            asyncio.get_running_loop().remove_reader(sys.stdin)
        self._is_reading = False

    def _read(self, question: Question) -> None:
        self.stop()
        if line := sys.stdin.buffer.readline().decode(sys.stdin.encoding, errors="replace"):
            self._sending = asyncio.create_task(self._send(question, line.rstrip("\r\n")))

    async def _send(self, question: Question, text: str) -> None:
        try:
            await self._bus.answer(question.wait_id, text)
        except PostbusError as refusal:
            note(str(refusal))
