"""Listens on a socket and runs the app on it."""

import asyncio
import ipaddress
import socket

import uvicorn

from postbus._db.dsn import Dsn
from postbus._model.errors import InvalidInput, PostbusError
from postbus._tools.server.app import create_app
from postbus._tools.server.settings import Settings, is_loopback

_GRACE = 8  # seconds that requests have to finish


def listen(host: str, port: int, settings: Settings) -> socket.socket:
    if not settings.tokens and not is_loopback(host):
        raise InvalidInput(
            f"--host {host!r} is not a loopback address, so others could reach the server. "
            "Set POSTBUS_TOKEN to a secret, such as the output of `openssl rand -hex 32`."
        )
    address = "127.0.0.1" if host.lower().removesuffix(".") == "localhost" else host
    try:
        listening = socket.create_server((address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise PostbusError(f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port.") from None
    # Connections inherit this option. Without it, each answer on a reused one waits 40 ms for a delayed ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ipaddress.ip_address(host).version == 6 else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, dsn: Dsn, settings: Settings) -> None:
        self._stopping = asyncio.Event()
        config = uvicorn.Config(
            create_app(dsn, settings, self._stopping),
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)
