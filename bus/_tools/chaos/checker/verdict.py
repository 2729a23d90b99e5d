"""The kinds of finding."""

from dataclasses import dataclass, field

KINDS = ("lost", "duplicated", "out_of_order", "overlapping", "stranded", "steps_rerun", "unexpected")


@dataclass
class Verdict:
    work: dict[str, int]
    findings: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    def add(self, kind: str, sentence: str) -> None:
        self.findings[kind].append(sentence)

    def count(self, what: str, found: int, owed: int, *, at_most: int | None = None) -> None:
        """Fewer than `owed` were lost. More than that, or than `at_most` if it is given, are duplicates."""
        limit = owed if at_most is None else at_most
        if found < owed:
            self.add("lost", f"{what}: {found} stored, {owed} owed.")
        elif found > limit:
            self.add("duplicated", f"{what}: {found} stored, {limit} owed.")
