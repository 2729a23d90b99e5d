"""Runs the package's proxy in a process of its own, to delay the way to the database and count the calls that pass."""

import asyncio
import os
import selectors
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from scratch import python


@dataclass(frozen=True)
class ProxyProcess:
    dsn: str
    process: asyncio.subprocess.Process

    async def calls(self) -> int:
        """How often a client has sent something, so far."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b"\n")
        return int(await self.process.stdout.readline())


@asynccontextmanager
async def proxied(dsn: str, round_trip: float = 0) -> AsyncIterator[ProxyProcess]:
    env = os.environ | {"POSTBUS_DSN": dsn}
    async with python("proxy_process.py", str(round_trip / 2), env=env, stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout
        yield ProxyProcess((await process.stdout.readline()).decode().strip(), process)


async def serve(delay: float) -> None:
    """Prints the proxy's URL, then the count of calls for each line on stdin, until that closes."""
    from tcp_proxy import TcpProxy  # here, so that the other parts also run on a release that lacks it

    async with TcpProxy(os.environ["POSTBUS_DSN"]) as proxy:
        proxy.delay = delay
        print(proxy.url, flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(proxy.requests, flush=True)


if __name__ == "__main__":
    delay = float(sys.argv[1])
    # epoll rounds a wait up to whole milliseconds, and select does not.
    selector = selectors.SelectSelector() if delay else selectors.DefaultSelector()
    asyncio.SelectorEventLoop(selector).run_until_complete(serve(delay))
