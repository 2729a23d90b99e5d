"""Carries a sender's cancellation to the handlers of its message, wherever they run."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from autogen_core import CancellationToken

from postbus import PostbusError
from postbus._engine.hosting import Host, HostedRun, MessageRow

_LISTEN_DELAY = 0.2  # a handler that ends sooner costs no look for a cancellation from another process


class Cancellations:
    def __init__(self, host: Host) -> None:
        self._host = host
        # By tenant and message: a sender that is refused another tenant's id must not cancel what has it.
        self._relays: WeakValueDictionary[tuple[str, str], CancellationToken] = WeakValueDictionary()

    def follow(self, token: CancellationToken, message: MessageRow, sender: HostedRun | None) -> None:
        id, task_id, name = message.message_id, str(message.task_id), _signal_name(message.message_id)
        host, loop, tenant = self._host, asyncio.get_running_loop(), message.tenant or ""
        relay = self._relays[tenant, id] = CancellationToken()  # it lives for as long as `token` could be cancelled

        def cancel() -> None:
            if not (sender and sender.is_interrupted):  # the sender's next run still wants the answer
                relay.cancel()
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(
                        lambda: host.spawn(host.signal(task_id, tenant, name, "null", id="cancel"))
                    )

        token.add_callback(cancel)

    @contextmanager
    def token_for(self, run: HostedRun, message_id: str) -> Iterator[CancellationToken]:
        if relay := self._relays.get((run.ctx.tenant or "", message_id)):
            yield relay
            return
        token = CancellationToken()

        async def listen() -> None:
            await asyncio.sleep(_LISTEN_DELAY)
            with suppress(PostbusError):
                await run.signals(_signal_name(message_id), at_least=1)
                token.cancel()

        listening = asyncio.create_task(listen())
        try:
            yield token
        finally:
            listening.cancel()


def _signal_name(message_id: str) -> str:
    return f"autogen.cancel:{message_id}"
