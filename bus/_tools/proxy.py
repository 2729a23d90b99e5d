"""A proxy in front of Postgres that can delay, fall silent and refuse, for chaos, the tests and the benchmarks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlencode, urlsplit

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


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
    """Use it inside `async with`, and connect to its `url` on the loopback. It passes TLS through unread.

    A subclass can watch or lose data by overriding `_request` and `_answer`.
    """

    def __init__(self, dsn: str) -> None:
        self.links: set[Link] = set()
        self.delay = 0.0  # seconds, in each direction
        self.requests = 0  # how often a client has sent something
        self._dsn = urlsplit(dsn)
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

    def freeze(self, *, new_connections: bool = True) -> None:
        """Stops forwarding until `thaw`, and keeps every socket open."""
        self._freezes_new_links = new_connections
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
        self.requests += 1
        link.server.write(data)

    def _answer(self, link: Link, data: bytes) -> None:
        link.client.write(data)

    async def _listen(self) -> asyncio.Server:
        listener = await asyncio.start_server(self._on_client, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        user, at, _ = self._dsn.netloc.rpartition("@")
        query = urlencode([(name, value) for name, value in parse_qsl(self._dsn.query) if name not in ("host", "port")])
        self.url = self._dsn._replace(netloc=f"{user}{at}{self.address}", query=query).geturl()
        return listener

    async def _connect(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> Streams:
        """Opens the connection to Postgres for a new client."""
        options = dict(parse_qsl(self._dsn.query))
        host, port = options.get("host", self._dsn.hostname or "localhost"), options.get("port", self._dsn.port or 5432)
        if host.startswith("/"):
            return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return await asyncio.open_connection(host, port)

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
