"""Carries a sender's cancellation to the handlers of its message, wherever they run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from autogen_core import CancellationToken

from postbus import PostbusError
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._host import Host
from postbus.agents.autogen._signals import Signals

_QUICK = 0.2  # a handler that ends sooner costs no look for a cancellation from afar


class Tokens:
    def __init__(self, host: Host, signals: Callable[[], Awaitable[Signals]]) -> None:
        self._host = host
        self._signals = signals
        self._relays: WeakValueDictionary[str, CancellationToken] = WeakValueDictionary()

    def follow(self, token: CancellationToken, message_id: str, task_id: str, sender: Delivery | None) -> None:
        relay = self._relays[message_id] = CancellationToken()  # it lives for as long as `token` could be cancelled
        loop, run = asyncio.get_running_loop(), sender.run if sender else None

        def cancel() -> None:
            if not (run and run.interrupted):  # the sender's next run still wants the answer
                relay.cancel()
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(lambda: self._host.spawn(self._tell(task_id, message_id)))

        token.add_callback(cancel)

    @contextmanager
    def of(self, delivery: Delivery, message_id: str) -> Iterator[CancellationToken]:
        if relay := self._relays.get(message_id):
            yield relay
            return
        token = CancellationToken()

        async def listen() -> None:
            await asyncio.sleep(_QUICK)
            with suppress(PostbusError):
                await (await self._signals()).beyond(delivery, _name(message_id), 0)
                token.cancel()

        listening = asyncio.create_task(listen())
        try:
            yield token
        finally:
            listening.cancel()

    async def _tell(self, task_id: str, message_id: str) -> None:
        if connections := self._host.bus._connections:
            await connections.db.fetch(
                "SELECT postbus._send_signal($1, $2, 'null', 'cancel')", task_id, _name(message_id)
            )


def _name(message_id: str) -> str:
    return f"autogen.cancel:{message_id}"
