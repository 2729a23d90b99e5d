"""A proxy on the loopback that delays the way to the database and counts the calls that pass.

It is a process of its own, with threads: an event loop's timers are too coarse for half a millisecond.
"""

import asyncio
import socket
import sys
import threading
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

from scratch import python


@dataclass(frozen=True)
class Proxy:
    dsn: str
    process: asyncio.subprocess.Process

    async def calls(self) -> int:
        """How often a client has sent something, so far."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b"\n")
        return int(await self.process.stdout.readline())


@asynccontextmanager
async def proxied(dsn: str, round_trip: float = 0) -> AsyncIterator[Proxy]:
    parts = urlsplit(dsn)
    query = dict(parse_qsl(parts.query))
    host, port = query.pop("host", parts.hostname or "localhost"), query.pop("port", str(parts.port or 5432))
    async with python("proxy.py", host, port, str(round_trip / 2), stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout
        user, at, _ = parts.netloc.rpartition("@")
        netloc = f"{user}{at}127.0.0.1:{int(await process.stdout.readline())}"
        yield Proxy(parts._replace(netloc=netloc, query=urlencode(query)).geturl(), process)


def connect(host: str, port: int) -> socket.socket:
    if host.startswith("/"):
        upstream = socket.socket(socket.AF_UNIX)
        upstream.connect(f"{host}/.s.PGSQL.{port}")
    else:
        upstream = socket.create_connection((host, port))
        upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return upstream


def pump(source: socket.socket, sink: socket.socket, delay: float, sends: list[int]) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 20):
            sends[0] += 1
            if delay:
                time.sleep(delay)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def serve(host: str, port: int, delay: float) -> None:
    """Prints its port, then the count of calls for each line on stdin, until that closes."""
    listener = socket.create_server(("127.0.0.1", 0))
    counts: list[list[int]] = []

    def accept() -> None:
        while True:
            client, upstream = listener.accept()[0], connect(host, port)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            counts.append([0])
            for ends in ((client, upstream, delay, counts[-1]), (upstream, client, delay, [0])):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(sum(count for (count,) in counts), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
