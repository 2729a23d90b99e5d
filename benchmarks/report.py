"""What a part of the benchmarks is given, and the tables that it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Cell = str | int | float | bool | None
MET = "Met"  # the column that says whether a row is within its target


@dataclass(frozen=True)
class Options:
    quick: bool
    rows: Sequence[str]
    runs: int | None
    minutes: float

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def repeats(self, full: int = 3) -> int:
        return self.runs or self.size(full, 1)


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[dict[str, Cell]] = field(default_factory=list)

    def add(self, *cells: Cell) -> None:
        self.rows.append(dict(zip(self.columns, cells, strict=True)))

    def missed(self) -> list[str]:
        return [f"{self.title}: {row[self.columns[0]]}" for row in self.rows if row.get(MET) is False]

    def saved(self) -> dict[str, Any]:
        return {"title": self.title, "rows": self.rows}

    def __str__(self) -> str:
        """Markdown, padded so that it reads in a terminal too."""
        lines = [list(self.columns), *([shown(cell) for cell in row.values()] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        padded = (" | ".join(map(str.ljust, line, widths)) for line in lines)
        return "\n".join([self.title, "", *(f"| {line} |" for line in padded)])


def shown(cell: Cell) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "NO"
    if isinstance(cell, float):
        return f"{float(f'{cell:.3g}'):,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell or ""


def check(what: str, found: object, wanted: object) -> None:
    """A figure counts only if the work behind it was done."""
    if found != wanted:
        raise RuntimeError(f"{what}: found {found!r}, not {wanted!r}.")
