"""The main of a worker that kills itself at a commit. See tests/support/kills.py.

Run as: python -m tests.support.doomed MODULE:BUS_OR_FUNCTION before|after K [OPTION...]
"""

import asyncio
import inspect
import os
import pkgutil
import signal
import sys
from pathlib import Path

from postbus._db.database import Database
from postbus._engine.session import Session
from postbus._model.rows import Finished, StepWrite, Unfinished
from postbus._tools import cli


class CommitCounter:
    """Counts commits, and keeps a file that says whether one is in flight, or has killed the process."""

    def __init__(self, when, left):
        self._when = when
        self._left = left
        folder = Path(os.environ["TEST_FOLDER"])
        self._calls = folder / "calls"
        self._events = (folder / f"commits.{os.getpid()}").open("a", buffering=1)
        self._written = (folder / "commits.written").open("a+", buffering=1)
        self._written.seek(0)
        self._known = set(self._written.read().splitlines())

    async def commit(self, rows, send):
        # A resumed wait, or the undo of a step that was cut short, is written again. A chain that died at that would
        # never end.
        waits = {
            repr((row.delivery_id, row.name, row.kind, row.status))
            for row in rows
            if isinstance(row, StepWrite) and (row.status in ("waiting", "abandoned") or row.kind == "undo")
        }
        if len(waits) == len(rows) and waits <= self._known:
            return await send()
        self._count("before")
        self._events.write("sent\n")
        try:
            answer = await send()
            self._written.writelines(f"{wait}\n" for wait in waits - self._known)
            self._known |= waits
            self._count("after")
            return answer
        finally:
            self._events.write("answered\n")

    def _is_armed(self):
        """With TEST_AFTER_CALL, commits count once that call is noted. It begins with the number of earlier ones."""
        earlier, _, call = os.environ.get("TEST_AFTER_CALL", "").partition(" ")
        return not call or call in self._calls.read_text().splitlines()[int(earlier) :]

    def _count(self, when):
        if when == self._when and self._is_armed():
            self._left -= 1
            if self._left == 0:
                self._events.write("killed\n")
                os.kill(os.getpid(), signal.SIGKILL)


def count_commits(counter):
    fetch_once, commit = Database.fetch_once, Session.commit

    async def counted_fetch_once(self, sql, *args, **options):
        lists = [arg for arg in args if isinstance(arg, list)] if "postbus._commit_and_claim(" in sql else []
        rows = [row for arg in lists for row in arg if isinstance(row, StepWrite | Finished | Unfinished)]
        return await counter.commit(rows, lambda: fetch_once(self, sql, *args, **options))

    async def counted_commit(self, done, *args, **options):
        return await counter.commit([done], lambda: commit(self, done, *args, **options))

    Database.fetch_once, Session.commit = counted_fetch_once, counted_commit


def main(target, when, k, *options):
    count_commits(CommitCounter(when, int(k)))
    entry = pkgutil.resolve_name(target)
    if inspect.iscoroutinefunction(entry):
        asyncio.run(entry(*options))
    else:
        cli.main(["worker", target, *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
