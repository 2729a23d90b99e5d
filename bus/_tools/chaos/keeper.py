"""The process that owns a run's database, server and processes. It ends them all when its input ends.

That happens however the command ends, SIGKILL included. It has imported the engine once, so a fork of it
is a new worker within milliseconds. It takes one call a line, as JSON, and answers each.
"""

import gc
import json
import os
import signal
import sys
from contextlib import suppress

from postbus._model.errors import PostbusError
from postbus._tools.chaos.members import live
from postbus._tools.chaos.site import Site


class Keeper:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._url = ""
        self._keeps = False
        self._children: set[int] = set()  # not yet reaped, so no other process can have their ids

    def build(self, connections: int) -> str:
        self._url = self._site.build(connections)
        gc.freeze()  # or each fork would copy every page at its first collection
        return self._url

    def fork(self, role: str, name: str, seed: str) -> int:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        if not (pid := os.fork()):
            live(self._site, self._url, role, name, seed)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        self._children.add(pid)
        return pid

    def signal(self, pid: int, number: int) -> None:
        if pid in self._children:
            os.kill(pid, number)

    def reap(self) -> list[tuple[int, int]]:
        """The children that have ended since the last call, with their exit codes."""
        ended = [found for pid in self._children if (found := os.waitpid(pid, os.WNOHANG))[0]]
        self._children.difference_update(pid for pid, _ in ended)
        return [(pid, os.waitstatus_to_exitcode(status)) for pid, status in ended]

    def crash_server(self) -> bool:
        return self._site.private_server.stop(immediate=True)

    def start_server(self) -> None:
        self._site.private_server.start()

    def keep(self) -> None:
        self._keeps = True

    def close(self) -> None:
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:
            os.waitpid(pid, 0)
        self._site.dismantle(keep=self._keeps)


def main() -> None:
    # What is sent to every process of a job ends the command, and so this one, in good order. Handlers
    # are set, for an ignored signal would stay ignored in Postgres's programs.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if not (first := sys.stdin.readline()):
        return
    keeper = Keeper(Site(*json.loads(first)))
    try:
        with suppress(BrokenPipeError):
            for line in sys.stdin:
                name, *arguments = json.loads(line)
                try:
                    answer = {"value": getattr(keeper, name)(*arguments)}
                except (PostbusError, OSError) as error:
                    answer = {"error": str(error)}
                os.write(1, json.dumps(answer).encode() + b"\n")
    finally:
        try:
            keeper.close()
        except PostbusError as error:
            print(f"Error: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
