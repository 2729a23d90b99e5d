"""The command's side of the keeper, and the workers and publishers that it keeps running."""

import asyncio
import json
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from postbus._model.errors import PostbusError
from postbus._tools.chaos.site import Site

_EXIT_PATIENCE = 60.0


class KeeperLine:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._calls, self._answers = process.stdin, process.stdout
        self._thread = ThreadPoolExecutor(1)  # one call at a time, and a cancelled one still reads its answer

    async def call(self, name: str, *arguments: object) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._call, name, arguments))

    def send(self, *values: object) -> None:
        with suppress(BrokenPipeError):
            self._calls.write(json.dumps(values).encode() + b"\n")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._calls.close()

    def _call(self, name: str, arguments: tuple[object, ...]) -> Any:
        self.send(name, *arguments)
        if not (line := self._answers.readline()):
            raise PostbusError("The process that keeps the workers has died, so nothing was checked. Run it again.")
        if "error" in (answer := json.loads(line)):
            raise PostbusError(answer["error"])
        return answer["value"]


@contextmanager
def kept(site: Site) -> Iterator[KeeperLine]:
    """On the way out, waits until the keeper has cleared up."""
    # In a session of its own, which neither Ctrl-C nor a signal to the command's group reaches.
    command = [sys.executable, "-P", "-m", "postbus._tools.chaos.keeper"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        line = KeeperLine(process)
        try:
            line.send(site.server, site.token)
            yield line
        finally:
            line.close()
            if process.wait() < 0:
                site.dismantle(keep=False)


@dataclass
class Member:
    """A place in the crew. One process after another fills it."""

    role: str
    name: str  # of its connections, for Postgres and for the proxy
    pid: int = 0
    is_taken: bool = False  # by a fault
    expected_exit: int | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Crew:
    def __init__(self, keeper: KeeperLine, seed: int, workers: int, publishers: int) -> None:
        self.workers = [Member("worker", f"postbus-chaos-worker-{n}") for n in range(workers)]
        self.publishers = [Member("publisher", f"postbus-chaos-publisher-{n}") for n in range(publishers)]
        self.everyone = self.workers + self.publishers
        self.mishaps: list[str] = []
        self._keeper = keeper
        self._seeds = {member.name: map(f"{seed}-{n}-{{}}".format, count()) for n, member in enumerate(self.everyone)}
        self._wanted: set[str] = set()

    def hire(self, members: list[Member]) -> None:
        self._wanted.update(member.name for member in members)

    async def dismiss(self, members: list[Member]) -> None:
        self._wanted.difference_update(member.name for member in members)
        await asyncio.gather(*(self.terminate(member) for member in members if member.pid))

    async def keep_filled(self) -> None:
        while True:
            for pid, code in await self._keeper.call("reap"):
                self._note_end(next(member for member in self.everyone if member.pid == pid), code)
            for member in self.everyone:
                if not member.pid and member.name in self._wanted:
                    member.pid = await self._keeper.call(
                        "fork", member.role, member.name, next(self._seeds[member.name])
                    )
                    if member.name not in self._wanted:  # dismissed meanwhile
                        await self.send(member, signal.SIGKILL, expected_exit=-signal.SIGKILL)
            await asyncio.sleep(0.05)

    async def send(self, member: Member, number: signal.Signals, expected_exit: int | None = None) -> None:
        if member.pid and expected_exit is not None:
            member.expected_exit = expected_exit
        await self._keeper.call("signal", member.pid, number)

    async def kill(self, member: Member) -> None:
        if member.pid:
            ended = member.ended
            await self.send(member, signal.SIGKILL, expected_exit=-signal.SIGKILL)
            await ended.wait()

    async def terminate(self, member: Member) -> None:
        if member.pid:
            ended = member.ended
            await self.send(member, signal.SIGTERM, expected_exit=0)
            try:
                await asyncio.wait_for(ended.wait(), _EXIT_PATIENCE)
            except TimeoutError:
                self.mishaps.append(f"The {member.role} {member.pid} still ran {_EXIT_PATIENCE:g} s after SIGTERM.")
                await self.kill(member)

    def _note_end(self, member: Member, code: int) -> None:
        if code != member.expected_exit:
            how = f"by signal {-code}" if code < 0 else f"with status {code}"
            self.mishaps.append(f"The {member.role} {member.pid} ended {how}, which no fault explains. See the log.")
        member.ended.set()
        member.pid, member.expected_exit, member.ended = 0, None, asyncio.Event()
