"""The package's proxy, with a way to lose the answer to a chosen statement."""

import asyncio
from dataclasses import dataclass

from benchmarks.tcp_proxy import TcpProxy

_READY_AND_IDLE = b"Z\0\0\0\5I"  # ends the answer to a statement that has committed


@dataclass
class _Loss:
    to: bytes | None
    containing: bytes | None
    happened: asyncio.Future
    answer: bytes = b""  # as far as it has come


class Proxy(TcpProxy):
    def __init__(self, dsn):
        super().__init__(dsn)
        self._next_loss = None
        self._losses = {}  # those under way, by link

    async def __aenter__(self):
        await super().__aenter__()
        self.url = f"{self.url.partition('?')[0]}?sslmode=disable"  # so that the proxy can read the statements
        return self

    def freeze(self, *, new_connections=True):
        super().freeze()
        self._freezes_new_links = new_connections

    def lose_answer(self, *, to=None, containing=None):
        """Lets the next such statement commit, then cuts its connection. The future says when it has."""
        self._next_loss = _Loss(to, containing, asyncio.get_running_loop().create_future())
        return asyncio.wait_for(self._next_loss.happened, 30)

    def _request(self, link, data):
        if (loss := self._next_loss) and loss.to and loss.to in data:
            self._losses[link], self._next_loss = loss, None
        super()._request(link, data)

    def _answer(self, link, data):
        if (loss := self._next_loss) and loss.containing and loss.containing in data:
            self._losses[link], self._next_loss = loss, None
        if not (loss := self._losses.get(link)):
            super()._answer(link, data)
            return
        loss.answer += data
        if loss.answer.endswith(_READY_AND_IDLE):
            link.cut()
            loss.happened.set_result(None)
