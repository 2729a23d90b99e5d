"""Real Python processes at a tenth of the cost: each is forked from a server that has done the imports.

    process = await forks.python("-m", "postbus", "sweep", "--watch", env={"POSTBUS_DSN": dsn}, stdout=PIPE)

A process has a process group, environment and folder of its own. What Python reads only at its start, such as
PYTHONHASHSEED or -X options, needs a fresh interpreter.
"""

import asyncio
import atexit
import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from postbus._tools.forks import ENGINE, ForkServer

ROOT = Path(__file__).parents[2]

_servers = {}  # by the modules that each has imported beyond the engine
_resources = ExitStack()
atexit.register(_resources.close)


class PipedProcess:
    """A forked process, with readers for the streams that are pipes."""

    def __init__(self, process, stdout, stderr):
        self._process = process
        self.stdout = stdout
        self.stderr = stderr

    def __getattr__(self, name):
        return getattr(self._process, name)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    async def communicate(self):
        async def read(stream):
            return stream and await stream.read()

        out, err, _ = await asyncio.gather(read(self.stdout), read(self.stderr), self.wait())
        return out, err


async def python(*arguments, env=None, cwd=ROOT, stdout=None, stderr=None, preload=()):
    """Runs `-m MODULE`, `-c CODE` or a script. `env` is added to this process's environment.

    A stream is a file, PIPE or STDOUT. The modules in `preload` are imported once for all the processes that name
    them, before `env` applies: they must not read it, connect or start a thread on import.
    """
    server = await _server(tuple(preload))
    with ExitStack() as ours:
        out, out_reader = await _stream(stdout, 1, ours)
        err, err_reader = (out, None) if stderr == subprocess.STDOUT else await _stream(stderr, 2, ours)
        return PipedProcess(await server.fork(_as_python(arguments, env, cwd), out, err), out_reader, err_reader)


def _as_python(arguments, env=None, cwd=ROOT):
    request = [[str(word) for word in arguments], {**os.environ, **(env or {})}, str(cwd)]
    return ["runpy:run_path", str(Path(__file__).with_name("as_python.py")), {"REQUEST": request}, "as_python"]


class _Server(ForkServer):
    async def start_from(self, base, modules):
        """Starts the server as a fork of `base`, whose imports it need not repeat."""
        # This folder leaves the path after the imports, as each child has a working folder of its own.
        code = f"import sys, {', '.join(modules)}, postbus._tools.fork_server as s; sys.path.remove(''); s.main([])"
        with self._listen() as listener:
            _, connection = await base._request(_as_python(["-c", code]), [listener.fileno(), 1, 2])
        connection.close()


async def _stream(target, inherited, ours):
    if target != subprocess.PIPE:
        return (target.fileno() if target else inherited), None
    readable, writable = os.pipe()
    ours.callback(os.close, writable)
    reader = asyncio.StreamReader()
    pipe = os.fdopen(readable, "rb", 0)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return writable, reader


async def _server(preload):
    if preload not in _servers:
        base = await _server(()) if preload else None
        folder = _resources.enter_context(tempfile.TemporaryDirectory(prefix="postbus-forks-"))
        server = _servers[preload] = _Server(Path(folder, "socket"))
        _resources.callback(server.stop)
        if base:
            await server.start_from(base, preload)
        else:
            server.start([*ENGINE, "postbus._tools.cli", "postbus._tools.cli.serving", "postbus._engine.service"])
    return _servers[preload]
