"""A loopback proxy in front of a test's Postgres, which can lose an answer, fall silent or refuse."""

import asyncio
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

_READY_AND_IDLE = b"Z\0\0\0\5I"  # ends the answer to a statement that has committed


class _Link:
    def __init__(self, client, server, frozen):
        self.client = client
        self.server = server
        self.flowing = asyncio.Event()
        self.swallowed = None  # the bytes of the answer that is being lost
        self.on_lost = None
        if not frozen:
            self.flowing.set()

    def cut(self):
        self.client.transport.abort()
        self.server.transport.abort()


class Proxy:
    """Use it inside `async with`, and connect to its `url`."""

    def __init__(self, dsn):
        self._dsn = urlsplit(dsn)
        self._links = set()
        self._tasks = set()
        self._frozen = False
        self._refusing = False
        self._trap = None

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        user = self._dsn.netloc.rpartition("@")[0]
        self.url = f"postgresql://{user}@{self.address}{self._dsn.path}?sslmode=disable"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.refuse()
        self.thaw()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def lose_answer(self, *, to=None, containing=None):
        """Lets the next such statement commit, then cuts its connection. The future says when it has."""
        lost = asyncio.get_running_loop().create_future()
        self._trap = to, containing, lost
        return asyncio.wait_for(lost, 30)

    def freeze(self, *, new_connections=True):
        """Stops forwarding, and keeps every socket open."""
        self._frozen = new_connections
        for link in self._links:
            link.flowing.clear()

    def thaw(self):
        self._frozen = False
        for link in self._links:
            link.flowing.set()

    def refuse(self):
        """Cuts every connection, and each new one until `accept`."""
        self._refusing = True
        for link in self._links:
            link.cut()

    def accept(self):
        self._refusing = False

    async def _connect(self):
        options = dict(parse_qsl(self._dsn.query))
        host, port = self._dsn.hostname or options["host"], self._dsn.port or options.get("port", 5432)
        if host.startswith("/"):
            return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return await asyncio.open_connection(host, port)

    async def _serve(self, from_client, client):
        self._tasks.add(asyncio.current_task())
        try:
            from_server, server = await self._connect()
        except OSError:
            client.transport.abort()
            return
        link = _Link(client, server, self._frozen)
        self._links.add(link)
        if self._refusing:
            link.cut()
        await asyncio.gather(self._pump(link, from_client, self._request), self._pump(link, from_server, self._answer))
        self._links.remove(link)

    async def _pump(self, link, reader, forward):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await link.flowing.wait()
                forward(link, data)
        await link.flowing.wait()
        link.client.close()
        link.server.close()

    def _request(self, link, data):
        if self._trap and self._trap[0] and self._trap[0] in data:
            self._spring(link)
        link.server.write(data)

    def _answer(self, link, data):
        if self._trap and self._trap[1] and self._trap[1] in data:
            self._spring(link)
        if link.swallowed is None:
            link.client.write(data)
            return
        link.swallowed += data
        if link.swallowed.endswith(_READY_AND_IDLE):
            link.cut()
            link.on_lost.set_result(None)

    def _spring(self, link):
        link.swallowed, link.on_lost, self._trap = b"", self._trap[2], None
