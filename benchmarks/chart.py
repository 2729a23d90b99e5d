"""Draws the saved results of the part `peers`: python benchmarks/chart.py results.json docs/performance.svg"""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

from report import shown

WIDTH, LEFT, RIGHT, TOP, ROW = 800, 235, 250, 44, 28
# With no background, these colours have a contrast of 4 or more on both white and near-black.
INK, BETTER, WORSE = "#767676", "#2f7bd9", "#c2610c"
TITLE = "Times better than the fastest tuned peer"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(rows: list[dict[str, Any]]) -> str:
    """Bars start at 1, on a logarithmic scale, so that half as fast is as long as twice as fast."""
    ratios = [row["Times better"] for row in rows]
    low, high = min(*ratios, 1), max(*ratios, 2)
    bottom = TOP + ROW * len(rows)

    def x(ratio: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT - 50) * math.log(ratio / low) / math.log(high / low)

    shapes = [text(8, 20, f"{TITLE} (logarithmic scale)", 'font-weight="bold"')]
    for tick in (tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if low <= tick <= high):
        opacity = 1 if tick == 1 else 0.2
        shapes.append(f'<path d="M{x(tick):.0f} {TOP - 4}V{bottom}" stroke="{INK}" opacity="{opacity}"/>')
        shapes.append(text(x(tick), bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    for number, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        y, (start, end), colour = TOP + ROW * number, sorted((x(1), x(ratio))), BETTER if ratio >= 1 else WORSE
        figures = f"{shown(row['Postbus'])} {row['Unit']}; {row['Fastest peer']} {shown(row['Peer'])}"
        shapes += [
            text(LEFT - 10, y + 16, row["Work"], 'text-anchor="end"'),
            f'<rect x="{start:.1f}" y="{y + 2}" width="{end - start:.1f}" height="18" fill="{colour}"/>',
            text(end + 6, y + 16, f"{ratio:.1f}\N{MULTIPLICATION SIGN}", f'fill="{colour}" font-weight="bold"'),
            text(WIDTH - RIGHT, y + 16, figures, 'font-size="12"'),
        ]
    size = f'viewBox="0 0 {WIDTH} {bottom + 26}" width="{WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([opening, f"<title>{TITLE}</title>", *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    given = parser.parse_args()
    try:
        picture = draw(json.loads(given.results.read_bytes())["parts"]["peers"][0]["rows"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{given.results} has no results of peers ({error!r}). Save them with: run.py peers --json FILE")
    given.svg.write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
