"""What a forked worker or publisher process does, from its start to its end."""

import asyncio
import faulthandler
import logging
import os
import signal
import threading
import time
import traceback
from contextlib import AsyncExitStack
from typing import NoReturn

from postbus._bus import Bus
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._model.errors import DatabaseUnavailable
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.network import divert_connections
from postbus._tools.chaos.publisher import publish_until
from postbus._tools.chaos.scratch import Scratch
from postbus._tools.chaos.workload import worker_bus
from postbus._tools.chaos.workload.subject import Client


def main(token: str, url: str, role: str, seed: str, proxy: str) -> NoReturn:
    """The process starts with SIGTERM and SIGHUP blocked: see `Scratch.create`."""
    try:
        _exit_with_fork_server()
        faulthandler.register(signal.SIGUSR1)
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
        divert_connections(proxy)
        asyncio.run(_serve(Scratch(None, token), url, role, seed))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_with_fork_server() -> None:
    """A fork server that is itself killed cannot kill its children."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent != 1:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    # A frozen process cannot watch. Being in a group of its own, it gets SIGHUP and SIGCONT when its parent dies.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


async def _serve(scratch: Scratch, url: str, role: str, seed: str) -> NoReturn:
    journal = Journal(scratch.journals / f"{seed}.jsonl")
    bus = worker_bus(url, journal) if role == "worker" else Bus(url)
    stopping = asyncio.Event()

    def stop() -> None:
        stopping.set()
        bus.stop()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    async with AsyncExitStack() as stack:
        while not stopping.is_set():
            try:
                await stack.enter_async_context(bus)
                break
            except DatabaseUnavailable:  # a bus that never reached its database takes the URL for wrong
                await asyncio.sleep(0.1)
        if role == "publisher":
            async with Database(Dsn.resolve(url), 1) as db:
                await publish_until(stopping, Client(bus, db, journal, seed), seed, scratch.pause_file)
        elif not stopping.is_set():
            await bus.run()
    os._exit(0)
