"""What a trial found, as JSON and as text."""

from dataclasses import dataclass, field
from typing import Any

from postbus._tools.chaos.checker import Verdict
from postbus._tools.chaos.scratch import Scratch

_EXAMPLES = 10
_REQUIRED_WORK = ("publishes", "deliveries_handled", "tasks_completed", "steps_stored", "sql_rows")


@dataclass
class Report:
    seed: int
    seconds: float
    postgres: str
    faults: dict[str, int]
    verdict: Verdict
    inconclusive: list[str] = field(default_factory=list)
    kept: Scratch | None = None  # left for a person to look at

    @property
    def passed(self) -> bool:
        return not self.inconclusive and not any(self.verdict.findings.values())

    def check_conclusive(self, *, kills: int, crashes: int) -> None:
        """Notes why the trial proves nothing, even with no finding."""
        if missing := [_words(name) for name in _REQUIRED_WORK if not self.verdict.work[name]]:
            self.inconclusive.append(f"There were no {', no '.join(missing)}.")
        if not any(self.faults.values()):
            self.inconclusive.append("No fault was injected.")
        for kind, goal in (("worker_kills", kills), ("postgres_crashes", crashes)):
            if self.faults[kind] < goal:
                self.inconclusive.append(f"Only {self.faults[kind]:,} of {goal:,} {_words(kind)} took place.")

    def as_json(self) -> dict[str, Any]:
        findings = self.verdict.findings
        return {
            "passed": self.passed,
            **{kind: len(found) for kind, found in findings.items()},
            "inconclusive": self.inconclusive,
            "examples": {kind: found[:_EXAMPLES] for kind, found in findings.items() if found},
            "seed": self.seed,
            "seconds": self.seconds,
            "postgres": self.postgres,
            "faults": self.faults,
            "work": self.verdict.work,
            "kept": self.kept and {"database": self.kept.database, "folder": str(self.kept.folder)},
        }

    def as_text(self) -> str:
        findings = self.verdict.findings
        checks = {kind: len(found) for kind, found in findings.items()}
        lines = [f"Seed {self.seed}, {self.seconds:,.0f} s of faults, Postgres {self.postgres}"]
        for title, counts in (("Faults", self.faults), ("Work", self.verdict.work), ("Checks", checks)):
            lines += ["", title, *(f"  {_words(name):<26}{number:>9,}" for name, number in counts.items())]
        for kind, found in findings.items():
            if found:
                lines += ["", _words(kind).capitalize(), *(f"  {example}" for example in found[:_EXAMPLES])]
                lines += [f"  And {len(found) - _EXAMPLES:,} more."] * (len(found) > _EXAMPLES)
        if self.passed:
            lines += ["", "Passed: every promise that was checked held."]
        elif any(checks.values()):
            lines += ["", " ".join(["Failed.", *self.inconclusive])]
        else:
            lines += ["", " ".join(["Inconclusive.", *self.inconclusive, "Read the log, or try a longer --duration."])]
        if self.kept:
            lines += [f"The log and the publishers' journals are kept in {self.kept.folder}.", self.kept.how_to_look()]
        return "\n".join(lines)


def _words(name: str) -> str:
    return name.replace("_", " ").replace("sql", "SQL").replace("postgres", "Postgres").replace("sigterm", "SIGTERM")
