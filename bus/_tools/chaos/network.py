"""Leads the connections of a worker or publisher through a proxy in the command's process.

A URL that named the proxy would break TLS's check of the host's name, the password file and lists of hosts. So the
URL stays, and each connection starts by telling the proxy where it was going.
"""

import asyncio
import json
import socket
from pathlib import Path
from typing import Any

from postbus._tools.proxy import Link, Proxy, Streams

_CONNECTED = b"+"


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


class FaultyProxy(Proxy):
    """The proxy for diverted connections. `path` must be in a private folder: Postgres may trust whoever connects."""

    def __init__(self, path: Path) -> None:
        super().__init__("")
        self.path = path
        self.requests_until_loss: dict[Link, int] = {}  # a COMMIT loses its answer sooner
        self.lost_answers = 0

    async def _listen(self) -> asyncio.Server:
        return await asyncio.start_unix_server(self._on_client, self.path)

    async def _connect(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> Streams:
        address = json.loads(await from_client.readuntil())
        if self._is_refusing:
            raise ConnectionRefusedError
        streams = await (asyncio.open_connection if len(address) == 2 else asyncio.open_unix_connection)(*address)
        client.write(_CONNECTED)
        return streams

    def _request(self, link: Link, data: bytes) -> None:
        if link in self.requests_until_loss:
            self.requests_until_loss[link] = 0 if b"COMMIT" in data else self.requests_until_loss[link] - 1
        super()._request(link, data)

    def _answer(self, link: Link, data: bytes) -> None:
        # Outside a transaction block, Postgres sends a short answer only once it has committed.
        if self.requests_until_loss.get(link, 1) <= 0:
            self.lost_answers += 1
            link.cut()
        else:
            super()._answer(link, data)
