"""The proxy of `postbus chaos` on a port of the loopback, for the benchmarks and the tests."""

import asyncio
from urllib.parse import parse_qsl, urlencode, urlsplit

from postbus._tools.chaos.network import Link, Proxy, Streams


class TcpProxy(Proxy):
    """Stands in front of `dsn`. Inside `async with`, connect to its `url`."""

    def __init__(self, dsn: str) -> None:
        super().__init__("127.0.0.1")
        self.requests = 0  # how often a client has sent something
        self._dsn = urlsplit(dsn)

    def _request(self, link: Link, data: bytes) -> None:
        self.requests += 1
        super()._request(link, data)

    async def _listen(self) -> asyncio.Server:
        listener = await asyncio.start_server(self._on_client, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        user, at, _ = self._dsn.netloc.rpartition("@")
        query = urlencode([(name, value) for name, value in parse_qsl(self._dsn.query) if name not in ("host", "port")])
        self.url = self._dsn._replace(netloc=f"{user}{at}{self.address}", query=query).geturl()
        return listener

    async def _connect(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> Streams:
        options = dict(parse_qsl(self._dsn.query))
        host, port = options.get("host", self._dsn.hostname or "localhost"), options.get("port", self._dsn.port or 5432)
        if host.startswith("/"):
            return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return await asyncio.open_connection(host, port)
