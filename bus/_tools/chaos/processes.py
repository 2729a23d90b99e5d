"""The workers and publishers of a trial, as the command sees them. Each that ends is replaced."""

import asyncio
import signal
from dataclasses import dataclass

from postbus._tools.chaos.network import Proxy
from postbus._tools.chaos.scratch import CHILD_MODULE, Scratch
from postbus._tools.forks import Process
from postbus._tools.urls import changed_url

_EXIT_TIMEOUT = 60.0


@dataclass
class Slot:
    """The place of one worker or publisher. One process after another fills it."""

    role: str
    name: str  # the application_name of its connections
    seed: str
    proxy: Proxy
    process: Process | None = None  # None between two processes
    expected_exit: int | None = None
    is_wanted: bool = True
    process_has_fault: bool = False
    network_has_fault: bool = False

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    def send_signal(self, number: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(number)

    async def end(self, number: signal.Signals) -> None:
        """Sends SIGTERM or SIGKILL, and waits for the process to exit."""
        if self.process:
            self.expected_exit = 0 if number == signal.SIGTERM else -number
            self.process.send_signal(number)
            await self.process.wait()


class Processes:
    def __init__(self, scratch: Scratch, url: str, seed: int, workers: int, publishers: int) -> None:
        def slot(role: str, number: int, place: int) -> Slot:
            proxy = Proxy(str(scratch.sockets / f"proxy-{place}"))
            return Slot(role, f"postbus-chaos-{role}-{number}", f"{seed}-{place}", proxy)

        self.workers = [slot("worker", n, n) for n in range(workers)]
        self.publishers = [slot("publisher", n, workers + n) for n in range(publishers)]
        self.slots = self.workers + self.publishers
        self.unexpected: list[str] = []  # findings about how processes ended
        self._scratch = scratch
        self._url = url

    async def keep_filled(self, slot: Slot) -> None:
        """Returns once the slot is stopped. Its proxy runs as long."""
        started = 0
        async with slot.proxy:
            while slot.is_wanted:
                slot.process = process = await self._fork(slot, f"{slot.seed}-{started}")
                started += 1
                if not slot.is_wanted:  # the slot was stopped during the fork
                    await slot.end(signal.SIGKILL)
                if (status := await process.wait()) != slot.expected_exit:
                    how = f"by signal {-status}" if status < 0 else f"with status {status}"
                    self.unexpected.append(
                        f"The {slot.role} {process.pid} ended {how}, which no fault explains. See the log."
                    )
                slot.process = slot.expected_exit = None
                await asyncio.sleep(0.02)

    async def stop(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.is_wanted = False
        await asyncio.gather(*map(self.terminate, slots))

    async def terminate(self, slot: Slot) -> None:
        try:
            await asyncio.wait_for(slot.end(signal.SIGTERM), _EXIT_TIMEOUT)
        except TimeoutError:
            self.unexpected.append(
                f"The {slot.role} {slot.pid} still ran {_EXIT_TIMEOUT:g} s after SIGTERM. The log has its stacks."
            )
            slot.send_signal(signal.SIGUSR1)
            await asyncio.sleep(0.5)
            await slot.end(signal.SIGKILL)

    async def _fork(self, slot: Slot, seed: str) -> Process:
        url = changed_url(self._url, application_name=slot.name)
        call = [f"{CHILD_MODULE}:main", self._scratch.token, url, slot.role, seed, slot.proxy.address]
        with self._scratch.log.open("ab") as log:
            return await self._scratch.forks.fork(call, log.fileno(), log.fileno())
