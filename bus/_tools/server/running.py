"""Listens on a socket and runs the app on it."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import asyncpg
import uvicorn

from postbus._db.dsn import Dsn
from postbus._model.errors import PostbusError
from postbus._operations import audit, tokens
from postbus._tools.server import sign_in
from postbus._tools.server.app import build_app
from postbus._tools.server.backend import Backend
from postbus._tools.server.credentials import Credentials
from postbus._tools.server.resources import ServingDatabase
from postbus._tools.server.settings import Settings
from postbus._tools.server.visitors import Authority

_GRACE = 8  # seconds that requests have to finish


def listen(host: str, port: int) -> socket.socket:
    address = "127.0.0.1" if host.lower().removesuffix(".") == "localhost" else host
    try:
        listening = socket.create_server((address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise PostbusError(f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port.") from None
    # Connections inherit this option. Without it, each answer on a reused one waits 40 ms for a delayed ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def url_of(listening: socket.socket, *, to_open: bool = False) -> str:
    """With `to_open`, loopback stands for every address, to which a browser cannot go."""
    host, port = listening.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if to_open and address.is_unspecified:
        host = "::1" if address.version == 6 else "127.0.0.1"
    return f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """With `announce`, it makes a token if there is no named one, and calls that with the token or None."""

    def __init__(self, dsn: Dsn, settings: Settings, announce: Callable[[str | None], None] | None = None) -> None:
        self._announce = announce
        self._backend = Backend(dsn)
        self._credentials = Credentials(ServingDatabase(dsn, 2))  # its own pool, so that wrong tokens hold nobody up
        for holder, token in settings.tokens.items():
            self._credentials.accept(token, holder)
        app = build_app(
            Authority(partial(sign_in.authorize, self._credentials)),
            backend=lambda: self._backend,
            alone=self._open(),
            max_body=settings.max_body,
            credentials=self._credentials,
        )
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE,
        )
        super().__init__(config)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        async with self._credentials.db, aclosing(self._backend):
            self._backend.start()
            yield

    def accept_as_system_user(self, token: str) -> None:
        self._credentials.accept(token, tokens.Holder(audit.actor(), "write"))

    async def main_loop(self) -> None:
        making = asyncio.create_task(self._make_token(), name="postbus token")
        try:
            await super().main_loop()
        finally:
            making.cancel()

    async def _make_token(self) -> None:
        """Waits for the database: a restart in an outage must not log a token where all are meant to be named."""
        while self._announce:
            with suppress(PostbusError, asyncpg.PostgresError):  # the sweeper logs what is wrong
                token = None if await tokens.listed(self._credentials.db) else secrets.token_hex(32)
                if token:
                    self.accept_as_system_user(token)
                self._announce(token)
                return
            await asyncio.sleep(1)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._backend.stopping.set()
        await super().shutdown(sockets)
