"""Leads the connections of a worker or publisher through a proxy in the command's process.

A URL that named the proxy would break TLS's check of the host's name, the password file and lists of hosts. So the
URL stays, and each connection starts by telling the proxy where it was going.
"""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

_CONNECTED = b"+"
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def divert_connections(proxy: str) -> None:
    """Sends this process's connections to the proxy's socket."""
    create_connection: Any = asyncio.SelectorEventLoop.create_connection

    async def connect(loop: asyncio.AbstractEventLoop, factory: object, *address: object, ssl: object = None) -> Any:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            await loop.sock_connect(sock, proxy)
            await loop.sock_sendall(sock, json.dumps(address).encode() + b"\n")
            if await loop.sock_recv(sock, 1) != _CONNECTED:
                raise ConnectionRefusedError("the connection was refused")
        except BaseException:
            sock.close()
            raise
        return await create_connection(loop, factory, sock=sock, ssl=ssl, server_hostname=address[0] if ssl else None)

    for method in ("create_connection", "create_unix_connection"):
        setattr(asyncio.SelectorEventLoop, method, connect)


@dataclass(eq=False)
class Link:
    """One connection through the proxy."""

    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    flowing: asyncio.Event = field(default_factory=asyncio.Event)  # data waits while this is clear

    def cut(self) -> None:
        _abort(self.client)
        _abort(self.server)


class Proxy:
    """Can delay, fall silent, refuse and lose answers. Use it inside `async with`. It passes TLS through unread.

    `address` is the path of its socket, which must be in a private folder: Postgres may trust whoever connects.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self.links: set[Link] = set()
        self.delay = 0.0  # seconds, in each direction
        self.requests_until_loss: dict[Link, int] = {}  # a COMMIT loses its answer sooner
        self.lost_answers = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._freezes_new_links = False
        self._is_refusing = False

    async def __aenter__(self) -> Self:
        self._listener = await self._listen()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listener.close()
        self.refuse()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def freeze(self) -> None:
        """Stops forwarding until `thaw`, and keeps every socket open."""
        self._freezes_new_links = True
        for link in self.links:
            link.flowing.clear()

    def thaw(self) -> None:
        self._freezes_new_links = False
        for link in self.links:
            link.flowing.set()

    def refuse(self) -> None:
        """Cuts every connection, and each new one until `accept`."""
        self._is_refusing = True
        for link in self.links:
            link.cut()

    def accept(self) -> None:
        self._is_refusing = False

    def _request(self, link: Link, data: bytes) -> None:
        if link in self.requests_until_loss:
            self.requests_until_loss[link] = 0 if b"COMMIT" in data else self.requests_until_loss[link] - 1
        link.server.write(data)

    def _answer(self, link: Link, data: bytes) -> None:
        # Outside a transaction block, Postgres sends a short answer only once it has committed.
        if self.requests_until_loss.get(link, 1) <= 0:
            self.lost_answers += 1
            link.cut()
        else:
            link.client.write(data)

    async def _listen(self) -> asyncio.Server:
        return await asyncio.start_unix_server(self._on_client, self.address)

    async def _connect(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> Streams:
        """Opens the connection to Postgres for a new client."""
        address = json.loads(await from_client.readuntil())
        if self._is_refusing:
            raise ConnectionRefusedError
        streams = await (asyncio.open_connection if len(address) == 2 else asyncio.open_unix_connection)(*address)
        client.write(_CONNECTED)
        return streams

    def _on_client(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self._tasks.add(task := asyncio.create_task(self._serve(from_client, client)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: _abort(client))

    async def _serve(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            from_server, server = await self._connect(from_client, client)
        except (OSError, asyncio.IncompleteReadError):
            return
        self.links.add(link := Link(client, server))
        try:
            if not self._freezes_new_links:
                link.flowing.set()
            if not self._is_refusing:
                await asyncio.gather(
                    self._forward(link, from_client, self._request), self._forward(link, from_server, self._answer)
                )
        finally:
            self.links.remove(link)
            link.cut()

    async def _forward(self, link: Link, reader: asyncio.StreamReader, send: Callable[[Link, bytes], None]) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                if self.delay:
                    await asyncio.sleep(self.delay)
                await link.flowing.wait()
                if link.client.is_closing() or link.server.is_closing():
                    break
                send(link, data)
        await link.flowing.wait()  # a silent network also hides that the other side has gone
        link.client.close()
        link.server.close()


def _abort(writer: asyncio.StreamWriter) -> None:
    # asyncio fails to abort a transport that it closed after flushing.
    if not writer.is_closing() or writer.transport.get_write_buffer_size():
        writer.transport.abort()
