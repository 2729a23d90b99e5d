"""A proxy between the crew and Postgres, which drops, delays and swallows. It passes TLS through unread."""

import asyncio
import json
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_CONNECTED = b"+"


def divert_connections(proxy: Path, name: str) -> None:
    """Sends this process's connections through the proxy.

    A URL that named the proxy would break TLS's check of the host's name, the password file and lists of
    hosts. So the URL stays, and each connection tells the proxy where it was going.
    """
    create_connection: Any = asyncio.SelectorEventLoop.create_connection

    async def dial(loop: asyncio.AbstractEventLoop, factory: object, *address: object, ssl: object = None) -> Any:
        line = socket.socket(socket.AF_UNIX)
        try:
            line.setblocking(False)
            await loop.sock_connect(line, str(proxy))
            await loop.sock_sendall(line, json.dumps([name, *address]).encode() + b"\n")
            if await loop.sock_recv(line, 1) != _CONNECTED:
                raise ConnectionRefusedError("the connection was refused")
        except BaseException:
            line.close()
            raise
        return await create_connection(loop, factory, sock=line, ssl=ssl, server_hostname=address[0] if ssl else None)

    for method in ("create_connection", "create_unix_connection"):
        setattr(asyncio.SelectorEventLoop, method, dial)


@dataclass(eq=False)
class Link:
    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    requests_until_loss: int | None = None
    has_lost_answer: bool = False

    def cut(self) -> None:
        self.client.transport.abort()
        self.server.transport.abort()

    def request(self, data: bytes) -> None:
        if self.requests_until_loss is not None:
            self.requests_until_loss = 0 if b"COMMIT" in data else self.requests_until_loss - 1
        self.server.write(data)

    def answer(self, data: bytes) -> None:
        # Outside a transaction block, Postgres sends a short answer only once it has committed.
        if self.requests_until_loss is not None and self.requests_until_loss <= 0:
            self.has_lost_answer = True
            self.cut()
        else:
            self.client.write(data)


@dataclass
class Route:
    """One member's connections, and the state of the network between it and Postgres."""

    links: set[Link] = field(default_factory=set)
    delay: float = 0
    is_refusing: bool = False
    is_silent: bool = False

    def cut(self) -> int:
        for link in self.links:
            link.cut()
        return len(self.links)

    async def hold_up(self) -> None:
        if self.delay:
            await asyncio.sleep(self.delay)
        while self.is_silent:
            await asyncio.sleep(0.05)


@asynccontextmanager
async def proxy_at(path: Path) -> AsyncIterator[dict[str, Route]]:
    """Yields the routes by member. `path` must be in a private folder: Postgres may trust whoever connects."""
    routes: defaultdict[str, Route] = defaultdict(Route)
    tasks: set[asyncio.Task[None]] = set()

    def accept(from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(_serve(routes, from_client, client)))
        task.add_done_callback(tasks.discard)

    listener = await asyncio.start_unix_server(accept, path)
    try:
        yield routes
    finally:
        listener.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _serve(routes: dict[str, Route], from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    try:
        name, *address = json.loads(await from_client.readuntil())
        route = routes[name]
        await route.hold_up()
        if route.is_refusing:
            return
        is_tcp = len(address) == 2
        from_server, server = await (asyncio.open_connection if is_tcp else asyncio.open_unix_connection)(*address)
        route.links.add(link := Link(client, server))
        try:
            client.write(_CONNECTED)
            await asyncio.gather(
                _pump(route, link, from_client, link.request), _pump(route, link, from_server, link.answer)
            )
        finally:
            route.links.discard(link)
            link.cut()
    except (OSError, asyncio.IncompleteReadError):
        pass
    finally:
        client.transport.abort()


async def _pump(route: Route, link: Link, reader: asyncio.StreamReader, forward: Callable[[bytes], None]) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            await route.hold_up()
            if link.client.is_closing() or link.server.is_closing():
                break
            forward(data)
    await route.hold_up()  # a silent network hides that the other side has gone, too
    link.client.close()
    link.server.close()
