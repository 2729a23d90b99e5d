"""Python processes that start in milliseconds, for chaos and the tests. Each is forked after the imports are done.

The standard library's forkserver will not do. A program has only one, with one list of imports, and its children
outlive an owner that is killed.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

# What a worker imports, some of it only at first use.
ENGINE = (
    "postbus._bus",
    "postbus._engine.session",
    "postbus.recovery.sweep.sweeper",
    "sqlalchemy.dialects.postgresql.asyncpg",
)


class ForkServerEnded(Exception):
    """The fork server was killed or stopped, or one of its imports failed."""


class Process:
    """A child of a fork server, in a process group of its own."""

    def __init__(self, process: psutil.Process, connection: socket.socket) -> None:
        self.pid = process.pid
        self.returncode: int | None = None
        self._process = process  # psutil sends no signal to another process that got the same pid
        self._watching = asyncio.create_task(self._watch(connection))

    async def _watch(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            self.returncode = await _receive_number(connection)

    async def wait(self) -> int:
        await asyncio.shield(self._watching)
        if self.returncode is None:
            raise ForkServerEnded
        return self.returncode

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)


class ForkServer:
    """Any process may fork from the server at `address`, so that socket must be in a private folder.

    The process that starts the server owns it. The server kills its children at `stop`, or when the owner dies.
    The modules that it imports must not read the environment, connect or start a thread on import.
    """

    def __init__(self, address: Path) -> None:
        self._address = str(address)
        self._owner_connection: socket.socket | None = None
        self._server: subprocess.Popen[bytes] | None = None

    def start(self, modules: Sequence[str]) -> None:
        """The server gets a session of its own, which neither Ctrl-C nor a signal to the owner's group reaches."""
        with self._listen() as listener:
            command = [sys.executable, "-P", "-m", "postbus._tools.fork_server", *modules]
            self._server = subprocess.Popen(command, stdin=listener.fileno(), start_new_session=True)

    def stop(self) -> None:
        if self._owner_connection:
            self._owner_connection.close()
        if self._server:
            self._server.wait()

    async def fork(self, call: Sequence[object], stdout: int, stderr: int) -> Process:
        """`call` is a function as "module:name", and then its arguments, which must be JSON."""
        with open(os.devnull) as stdin:
            return Process(*await self._request(call, [stdin.fileno(), stdout, stderr]))

    def _listen(self) -> socket.socket:
        listener = socket.create_server(self._address, family=socket.AF_UNIX)
        self._owner_connection = socket.socket(socket.AF_UNIX)
        self._owner_connection.connect(self._address)
        return listener

    async def _request(self, call: Sequence[object], streams: list[int]) -> tuple[psutil.Process, socket.socket]:
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            try:
                connection.connect(self._address)
                connection.setblocking(False)
                process = psutil.Process(await _receive_number(connection))  # alive, as it waits for the request
                socket.send_fds(connection, [b"."], streams)
                await asyncio.get_running_loop().sock_sendall(connection, json.dumps(call).encode() + b"\n")
            except (OSError, psutil.NoSuchProcess) as error:
                raise ForkServerEnded("If an import failed, see standard error.") from error
            on_failure.pop_all()
        return process, connection


async def _receive_number(connection: socket.socket) -> int:
    if not (data := await asyncio.get_running_loop().sock_recv(connection, 4)):
        raise ConnectionResetError
    return int.from_bytes(data, signed=True)
