"""Keeps several worker processes running."""

import logging
import multiprocessing
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from time import monotonic

from postbus._db import schema
from postbus._model.errors import PostbusError
from postbus._tools.cli.options import with_database
from postbus._tools.cli.serving import STOP_SIGNALS, Settings, serve_supervised

log = logging.getLogger("postbus")

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
_HEALTHY_AFTER = 10.0  # a process that lived this long starts the back-off afresh


class _Child:
    def __init__(self, settings: Settings, delay: float | None = None) -> None:
        # A child is spawned, not forked: it must not inherit the other children's pipes, which would keep them open.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve_supervised, args=(settings, theirs))
        self.process.start()
        theirs.close()
        self.delay = delay  # seconds that its start was put off; None for one of the first
        self.started_at = monotonic()

    def had_started(self) -> bool:
        with suppress(EOFError, OSError):
            return self.pipe.poll() and bool(self.pipe.recv_bytes())
        return False

    def ending(self) -> str:
        code = self.process.exitcode or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


def supervise(settings: Settings, count: int) -> None:
    # Mistakes that every child would meet are reported here, once.
    settings = replace(settings, dsn=settings.load()._dsn)
    with_database(settings.dsn, schema.require)

    signals, wakeup = socket.socketpair()
    with signals, wakeup:
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.fileno())
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        children = [_Child(settings) for _ in range(count)]
        log.info("Supervising %d worker processes.", count)
        try:
            _keep_running(children, settings, signals)
        finally:
            _stop(children, signals)
            signal.set_wakeup_fd(-1)


def _keep_running(children: list[_Child], settings: Settings, signals: socket.socket) -> None:
    restarts: list[tuple[float, float]] = []  # when, and after how long a delay
    while not _signalled(children, signals, min([1.0, *(at - monotonic() for at, _ in restarts)])):
        for child in [child for child in children if not child.process.is_alive()]:
            children.remove(child)
            # A replacement that cannot start has more likely met an outage, and is tried again.
            if child.delay is None and not child.had_started():
                raise PostbusError(f"A worker process {child.ending()} before it had started, so all are stopped.")
            child.pipe.close()
            is_healthy = monotonic() - child.started_at > _HEALTHY_AFTER
            delay = _FIRST_DELAY if is_healthy or child.delay is None else min(child.delay * 2, _LONGEST_DELAY)
            log.warning("Worker process %s %s. Another starts in %g s.", child.process.pid, child.ending(), delay)
            restarts.append((monotonic() + delay, delay))
        for restart in [restart for restart in restarts if restart[0] <= monotonic()]:
            restarts.remove(restart)
            children.append(_Child(settings, restart[1]))


def _stop(children: list[_Child], signals: socket.socket) -> None:
    for child in children:
        child.process.terminate()
    while children := [child for child in children if child.process.is_alive()]:
        if _signalled(children, signals, 1.0):
            for child in children:
                child.pipe.close()


def _signalled(children: list[_Child], signals: socket.socket, timeout: float) -> bool:
    """Waits for a stop signal or the end of a child, and says whether it was a signal."""
    ready = wait([signals, *(child.process.sentinel for child in children)], max(timeout, 0))
    return signals in ready and signals.recv(1)[0] in STOP_SIGNALS
