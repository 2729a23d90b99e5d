"""Runs the benchmarks, or the named parts, and prints their tables. benchmarks/README.md has the methods.

The exit status is 1 if a part failed or, except with --quick, a target was missed.
"""

import argparse
import asyncio
import json
import os
import platform
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import asyncpg
import beside_dbos
import capacity
import footprint
import growth
import many_workers
import psutil
import reaction_times
import shapes
import soak
import tenants
import trees
import waiting_tasks
from peers import compare
from report import Options, Table, check
from scratch import python, scratch_server, value

QUICK_MINUTES = 5
SERVER_SETTINGS = ("server_version", "fsync", "synchronous_commit", "full_page_writes", "shared_buffers")


class Part(NamedTuple):
    run: Callable[[str, Options], AsyncIterator[Table]]
    minutes: float  # its time limit, for three runs


def script(name: str, *quick: str) -> Callable[[str, Options], AsyncIterator[Table]]:
    """A part that prints for itself."""

    async def run(server: str, options: Options) -> AsyncIterator[Table]:
        async with python(name, server, *options.size((), quick), grace=20) as process:
            status = await process.wait()
        table = Table(name, ["Exit status"])
        table.add(status)
        yield table
        check(f"The exit status of {name}", status, 0)

    return run


PARTS = {
    "peers": Part(compare.run, 30),
    "growth": Part(growth.run, 15),
    "shapes": Part(shapes.run, 6),
    "dbos": Part(beside_dbos.run, 6),
    "trees": Part(trees.run, 10),
    "tenants": Part(tenants.run, 20),
    "footprint": Part(footprint.run, 3),
    "workers": Part(many_workers.run, 8),
    "capacity": Part(capacity.run, 4),
    "reactions": Part(reaction_times.run, 8),
    "waiting": Part(waiting_tasks.run, 10),
    "pages": Part(script("pages.py", "--tasks", "100"), 20),
    "transcripts": Part(script("transcript_growth.py", "--turns", "4"), 20),
    "soak": Part(soak.run, 5),
}


async def setting(server: str) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "postbus": version("postbus"),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        **{name: await value(server, f"SHOW {name}") for name in SERVER_SETTINGS},
    }


async def measure(server: str, names: list[str], options: Options, path: Path | None) -> list[str]:
    """Returns what failed or fell short. A part that fails does not stop the rest."""
    results: dict[str, Any] = {"quick": options.quick, "setting": await setting(server), "parts": {}}
    print(", ".join(f"{name} {found}" for name, found in results["setting"].items()))
    if options.quick or "off" in results["setting"].values():
        print("These figures mean nothing: the run is a quick one, or the server is not durable.")
    troubles = []
    for name in names:
        print(f"\n## {name}", flush=True)
        minutes = PARTS[name].minutes * max(options.repeats() / 3, 1) + (options.minutes if name == "soak" else 0)
        tables = results["parts"][name] = []
        began = monotonic()
        try:
            async with asyncio.timeout(60 * options.size(minutes, QUICK_MINUTES)) as limit:
                async for table in PARTS[name].run(server, options):
                    print(f"\n{table}", flush=True)
                    tables.append(table.saved())
                    troubles += options.size([f"Missed: {row}" for row in table.missed()], [])
        except Exception as error:
            traceback.print_exc()
            troubles.append(f"Failed: {name}: {'it ran into its time limit' if limit.expired() else error}")
        print(f"\n{name} took {monotonic() - began:.0f} s.", flush=True)
        if path:
            path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return troubles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--dsn", help="a server on which this user may create databases; by default a scratch one")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that the harness works")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the tables there")
    parser.add_argument("--runs", type=int, metavar="N", help="of which a figure is the median; by default 3")
    parser.add_argument("--row", nargs="+", choices=compare.ROWS, default=[], help="only these rows of peers")
    parser.add_argument("--minutes", type=float, default=20, help="how long the soak lasts")
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if (given.runs is not None and given.runs < 1) or not given.minutes > 0:
        parser.error("--runs and --minutes must be above 0")
    if given.json and (given.json.is_dir() or not given.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    options = Options(given.quick, given.row, given.runs, given.minutes)
    with nullcontext(given.dsn) if given.dsn else scratch_server() as server:
        try:
            asyncio.run(value(server, "SELECT 1"))
        except (OSError, ValueError, asyncpg.PostgresError) as error:
            sys.exit(f"Cannot connect: {error}. Check the DSN, or leave it out for a scratch server.")
        troubles = asyncio.run(measure(server, given.parts or list(PARTS), options, given.json))
    sys.exit("\n".join(["", *troubles]) if troubles else 0)


if __name__ == "__main__":
    main()
