"""A peer's worker process, and the runner's end of it. It says "ready", then "full", and reports once stdin closes."""

import asyncio
import json
import os
import sys
import traceback
from time import monotonic  # one clock for all processes on a host
from typing import Any

import uvloop

from peers.base import Body, load

SPEC = "BENCH_WORKER"


class Probe:
    """Notes each handler's start. Safe to call from threads."""

    def __init__(self, expected: int) -> None:
        self.expected = expected
        self.seen: list[tuple[float, int, int, float | None]] = []
        self.full = asyncio.Event()
        self.loop = asyncio.get_running_loop()

    def record(self, message: Body) -> Body | None:
        hops = message.get("hops", 0)
        self.seen.append((monotonic(), message["id"], hops, message.get("sent")))
        if len(self.seen) >= self.expected:
            self.loop.call_soon_threadsafe(self.full.set)
        return {**message, "hops": hops - 1} if hops else None

    def report(self) -> dict[str, Any]:
        return {
            "handled": len(self.seen),
            "unique": len({row[1:3] for row in self.seen}),
            "first": min(row[0] for row in self.seen),
            "last": max(row[0] for row in self.seen),
            "delays": [at - sent for at, _, _, sent in self.seen if sent],
        }


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout

    async def expect(self, line: str) -> None:
        if await self._stdout.readline() != f"{line}\n".encode():
            raise RuntimeError("The worker died; its log is above.")

    async def report(self) -> Any:
        self._stdin.close()
        return json.loads(await self._stdout.readline())

    async def kill(self) -> None:
        self._process.kill()
        await self._process.wait()


async def main(spec: dict[str, Any]) -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keeps the libraries' output off the channel
    probe = Probe(spec["expected"])
    peer = load(spec["peer"])(spec["dsn"], spec["config"], probe.record)
    stdin = asyncio.StreamReader()
    await probe.loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)

    async def announce() -> None:
        await probe.full.wait()
        print("full", file=channel)

    try:
        await peer.open()
        print("ready", file=channel)
        tasks = [asyncio.create_task(each) for each in (peer.work(), stdin.read(), announce())]
        done, _ = await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        print(json.dumps(probe.report()), file=channel)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    uvloop.run(main(json.loads(os.environ[SPEC])))
