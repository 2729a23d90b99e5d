"""What the demo prints. All of it is `Text`, so that nothing from a file is read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from time import monotonic
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from postbus.agents._demo.prose import printable
from postbus.agents._demo.workshop import Parts


class Check(NamedTuple):
    label: str
    found: int
    expected: int

    @property
    def holds(self) -> bool:
        return self.found == self.expected


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._began = monotonic()
        self._progress = Progress(
            *(SpinnerColumn("line"), BarColumn(20), MofNCompleteColumn()),
            TextColumn("tasks; waiting for {task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
        )
        self._bar = self._progress.add_task("the database")

    @contextmanager
    def live(self, tasks: int) -> Iterator[None]:
        """On a terminal, a bar stays below the lines that are printed meanwhile."""
        self._progress.update(self._bar, total=tasks)
        with self._progress:
            yield

    def progress(self, completed: int, awaited: str) -> None:
        self._progress.update(self._bar, completed=completed, description=awaited)

    def event(self, text: str, style: str = "bold", *, about: str | None = None) -> None:
        time = (f"{monotonic() - self._began:5.1f} s  ", "dim")
        self._line(Text.assemble(time, f"{about}: " if about else "", (text, style)))

    def task_event(self, about: str, kind: str, detail: Any) -> None:
        self.event(*_text_and_style(kind, detail), about=about)

    def heading(self, text: str) -> None:
        self._line(Text(f"\n{text}", "bold underline"))

    def digest(self, name: str, parts: Parts) -> None:
        assert parts.digest is not None
        drafts = f", draft {parts.digest.drafts}" if parts.digest.drafts else ""
        self._line(Text.assemble("\n", (name, "bold"), (f" ({parts.digest.kind}{drafts})", "dim")))
        keywords = Text.assemble(("Keywords: ", "dim"), ", ".join(parts.keywords or ["(none)"]))
        for text in (Text(parts.digest.text or "(no text)"), keywords):
            for line in text.wrap(self._console, min(self._console.width, 100) - 2):
                line.rstrip()
                self._line(Text("  ") + line)

    def usage(self, model: str, drafts: int, tokens: int, cost: Decimal) -> None:
        price = f"about ${cost:.4f}" if cost else "no known price"
        spent = f"drafts: {drafts}; tokens: {tokens:,}; {price}" if drafts else "not asked, as no text is an article"
        self._line(Text(f"  {model}: {spent}"))

    def check(self, check: Check) -> None:
        verdict = ("  ok   ", "green") if check.holds else ("  WRONG", "bold red")
        expected = "" if check.holds else f" (expected {check.expected})"
        self._line(Text.assemble(verdict, f"{check.found:4}  {check.label}{expected}"))

    def command(self, text: str) -> None:
        self._line(Text(f"  {text}", "cyan"))

    def _line(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)  # a line that is broken could not be copied


def _text_and_style(kind: str, detail: Any) -> tuple[str, str]:
    match kind:
        case "demo.Manuscript":
            return f"Router picks the {detail.rpartition('.')[2]} path", ""
        case "demo.SentBack":
            return f"Reviewer sends draft {detail['number']} back: {'; '.join(detail['objections'])}", "yellow"
        case "demo.Digest" if detail["drafts"]:
            return f"Reviewer approves draft {detail['drafts']}", ""
        case "demo.Digest":
            return f"Copyist {'outlines' if detail['kind'] == 'reference' else 'quotes'} it", ""
        case "failure" if detail["crashed"]:
            return f"The sweeper frees {_agent(detail)}'s delivery for the worker that is left", "cyan"
        case "failure":
            error = " ".join(printable(detail["error"]).split())  # it may quote a model's server
            return f"{_agent(detail)} fails attempt {detail['attempt']}: {error}", "yellow"
        case "DeliveryFailed":
            return f"{_agent(detail)}'s delivery is now a dead letter", "red"
        case _:
            return "Coordinator joins the parts: completed", "green"


def _agent(detail: dict[str, str]) -> str:
    return detail["agent"].removeprefix("demo.")
