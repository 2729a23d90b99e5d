"""The process that tests/support/forks.py forks from. It imports once, then forks a child for each request.

Run as: python -m tests.support.fork_server LISTENING_FD LIFELINE_FD MODULE...
"""

import gc
import importlib
import json
import os
import runpy
import selectors
import signal
import socket
import sys
import tempfile
from contextlib import suppress


def serve(listener, lifeline):
    """Returns only in a child, with its request. The server ends, and kills its children, when the tests do."""
    callers = {}  # by the pid of their child
    ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    for source in (listener, lifeline, ended):
        selector.register(source, selectors.EVENT_READ)

    while True:
        for key, _ in selector.select():
            if key.fileobj is lifeline:
                for pid in callers:
                    with suppress(ProcessLookupError):
                        os.killpg(pid, signal.SIGKILL)
                os._exit(0)
            elif key.fileobj is ended:
                ended.recv(4096)
                while callers and (found := os.waitpid(-1, os.WNOHANG))[0]:
                    with callers.pop(found[0]) as caller, suppress(OSError):
                        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(found[1]))
            else:
                caller, _ = listener.accept()
                if pid := os.fork():
                    callers[pid] = caller
                    continue
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                for inherited in (listener, lifeline, ended, wakeup, *callers.values()):
                    inherited.close()
                return receive(caller)


def receive(caller):
    os.setsid()
    with caller:
        _, streams, _, _ = socket.recv_fds(caller, 1, 8)
        if not streams:  # the caller was cancelled
            os._exit(1)
        caller.sendall(b"%d\n" % os.getpid())
        with caller.makefile("rb") as lines:
            request = json.loads(lines.readline())
    for number, stream in enumerate(streams[:3]):
        os.dup2(stream, number)
        os.close(stream)
    return request | {"passed": streams[3:]}


def become(request):
    """Does what `python ARGUMENTS...` would."""
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    match request["arguments"]:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(code, {"__name__": "__main__"})
        case ["--serve", *modules]:
            sys.path.insert(0, os.getcwd())
            main(*request["passed"], modules)
        case [script, *rest]:
            sys.argv = [script, *rest]
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")


def main(listening, lifeline, modules):
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # a collection in a child would copy every page
    gc.enable()
    become(serve(socket.socket(fileno=listening), socket.socket(fileno=lifeline)))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
