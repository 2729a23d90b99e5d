"""The process behind `forks.ForkServer`. It imports its arguments once, then forks a child for each connection.

Its standard input is the listening socket. The first connection is the owner's: when that closes, however the owner
ended, the server kills its children and exits. Each other connection is sent its child's pid, and later its status.
"""

import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
from contextlib import suppress


def main(modules: list[str]) -> None:
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a child's first collection would copy every page
    gc.enable()
    _run_request(_serve())


def _serve() -> socket.socket:
    """Returns only in a child, with the connection that asked for it."""
    listener = socket.socket(fileno=os.dup(0))
    owner, _ = listener.accept()
    callers: dict[int, socket.socket] = {}  # by the pid of their child, which is not yet reaped
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    while owner not in (ready := select.select([listener, owner, child_ended], [], [])[0]):
        if child_ended in ready:
            child_ended.recv(4096)
            while callers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with callers.pop(ended[0]) as caller:
                    _send(caller, os.waitstatus_to_exitcode(ended[1]))
            continue
        caller, _ = listener.accept()
        if not (pid := os.fork()):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            for inherited in (listener, owner, child_ended, wakeup, *callers.values()):
                inherited.close()
            return caller
        with suppress(ProcessLookupError):
            os.setpgid(pid, pid)
        callers[pid] = caller
        _send(caller, pid)

    for pid in callers:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only a zombie
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _send(caller: socket.socket, number: int) -> None:
    with suppress(OSError):
        caller.sendall(number.to_bytes(4, signed=True))


def _run_request(caller: socket.socket) -> None:
    """Takes on the standard streams that the caller sends, and calls the function that it names."""
    try:
        with caller, caller.makefile("rb") as lines:
            _, streams, _, _ = socket.recv_fds(caller, 1, 3)
            function, *arguments = json.loads(lines.readline())
    except (OSError, ValueError):  # the caller was cancelled
        os._exit(1)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    pkgutil.resolve_name(function)(*arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
