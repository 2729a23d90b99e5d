"""What a forked worker or publisher process does, from its start to its end."""

import asyncio
import logging
import os
import signal
import threading
import time
import traceback
from contextlib import AsyncExitStack
from typing import NoReturn

import sqlalchemy.dialects.postgresql.asyncpg  # noqa: F401 - once in the keeper, and not again in each fork

import postbus._engine.session
import postbus.recovery.sweep.sweeper  # noqa: F401
from postbus import Bus, DatabaseUnavailable
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.proxy import divert_connections
from postbus._tools.chaos.publisher import Publisher
from postbus._tools.chaos.site import Site, changed
from postbus._tools.chaos.workload import worker_bus


def live(site: Site, url: str, role: str, name: str, seed: str) -> NoReturn:
    """Call it in a new fork, with SIGTERM blocked."""
    try:
        _leave_the_keeper(site)
        divert_connections(site.proxy, name)
        journal = Journal(site.journals / f"{seed}.jsonl")
        asyncio.run(_serve(site, changed(url, application_name=name), role, journal, seed))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _leave_the_keeper(site: Site) -> None:
    keeper = os.getppid()

    def die_with_keeper() -> None:
        while os.getppid() == keeper != 1:
            time.sleep(0.5)
        os._exit(1)

    # A frozen process cannot watch. In a group of its own, it gets SIGHUP and SIGCONT when its parent dies.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    threading.Thread(target=die_with_keeper, daemon=True).start()
    log = os.open(site.log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    for standard in (0, 1, 2):
        os.dup2(log, standard)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")


async def _serve(site: Site, url: str, role: str, journal: Journal, seed: str) -> NoReturn:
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
            await Publisher(bus, url, journal, seed, site.hold).run(stopping)
        elif not stopping.is_set():
            await bus.run()
    os._exit(0)
