"""Real Python processes at a tenth of the cost: each is forked from a server that has done the imports.

    process = await forks.python("-m", "postbus", "sweep", "--watch", env={"POSTBUS_DSN": dsn}, stdout=PIPE)

A process has a session, environment and folder of its own. What Python reads only at its start, such as
PYTHONHASHSEED or -X options, needs a fresh interpreter.
"""

import asyncio
import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]

_ENGINE = (
    "postbus._bus",
    "postbus._tools.cli",
    "postbus._tools.cli.serving",
    "postbus._engine.service",
    "postbus._engine.session",
    "postbus.recovery",
    "sqlalchemy.dialects.postgresql.asyncpg",
)
_servers = {}  # the address of each, by the modules that it has imported beyond the engine
_resources = ExitStack()
atexit.register(_resources.close)


class Process:
    """The part of asyncio.subprocess.Process that tests use."""

    def __init__(self, pid, line, stdout, stderr):
        self.pid = pid
        self.stdout = stdout
        self.stderr = stderr
        self.returncode = None
        self._ended = asyncio.create_task(self._watch(line))

    async def _watch(self, line):
        with line:
            self.returncode = await _number(line)

    async def wait(self):
        await asyncio.shield(self._ended)
        return self.returncode

    async def communicate(self):
        async def read(stream):
            return stream and await stream.read()

        out, err, _ = await asyncio.gather(read(self.stdout), read(self.stderr), self.wait())
        return out, err

    def send_signal(self, number):
        if self.returncode is not None:
            raise ProcessLookupError(self.pid)
        with suppress(ProcessLookupError):  # it has ended, and the news is on its way
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


async def python(*arguments, env=None, cwd=ROOT, stdout=None, stderr=None, preload=()):
    """Runs `-m MODULE`, `-c CODE` or a script. `env` is added to this process's environment.

    A stream is a file, PIPE or STDOUT. The modules in `preload` are imported once for all the processes that name
    them, before `env` applies: they must not read it, connect or start a thread on import.
    """
    address = await _server(tuple(preload))
    with ExitStack() as ours:
        out, out_reader = await _stream(stdout, 1, ours)
        err, err_reader = (out, None) if stderr == subprocess.STDOUT else await _stream(stderr, 2, ours)
        pid, line = await _fork(address, arguments, env or {}, cwd, [out, err])
    return Process(pid, line, out_reader, err_reader)


async def _stream(target, inherited, ours):
    if target != subprocess.PIPE:
        return (target.fileno() if target else inherited), None
    readable, writable = os.pipe()
    ours.callback(os.close, writable)
    reader = asyncio.StreamReader()
    pipe = os.fdopen(readable, "rb", 0)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return writable, reader


async def _fork(address, arguments, env, cwd, descriptors):
    request = {"arguments": [str(word) for word in arguments], "env": os.environ | env, "cwd": str(cwd)}
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(address)
        with open(os.devnull) as nothing:
            socket.send_fds(line, [b"."], [nothing.fileno(), *descriptors])
        line.setblocking(False)
        pid = await _number(line)
        await asyncio.get_running_loop().sock_sendall(line, json.dumps(request).encode() + b"\n")
    except BaseException as error:
        line.close()
        if isinstance(error, OSError):
            raise AssertionError("The fork server has ended. If an import failed, see the captured stderr.") from error
        raise
    return pid, line


async def _number(line):
    text = b""
    while not text.endswith(b"\n"):
        if not (part := await asyncio.get_running_loop().sock_recv(line, 16)):
            raise ConnectionResetError
        text += part
    return int(text)


async def _server(preload):
    if preload in _servers:
        return _servers[preload]
    base = await _server(()) if preload else None
    address = _resources.enter_context(tempfile.TemporaryDirectory(prefix="postbus-forks-")) + "/socket"
    lifeline, theirs = socket.socketpair()
    with theirs, socket.create_server(address, family=socket.AF_UNIX) as listener:
        passed = [listener.fileno(), theirs.fileno()]
        _servers[preload] = address
        if base:
            _, line = await _fork(base, ["--serve", *preload], {}, ROOT, [1, 2, *passed])
            line.close()
        else:
            command = [sys.executable, "-m", "tests.support.fork_server", *map(str, passed), *_ENGINE]
            server = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.DEVNULL, pass_fds=passed, start_new_session=True
            )
            _resources.callback(server.wait)
    _resources.enter_context(lifeline)
    return address
