"""The process that creates a trial's `Scratch`, and removes it when the command ends, even by SIGKILL.

The supervisor also makes the calls that start and stop Postgres, so that the command's end cannot cut one short.
"""

import asyncio
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from postbus._model.errors import PostbusError
from postbus._tools.chaos.scratch import ENDING_SIGNALS, Scratch
from postbus._tools.forks import ForkServerEnded

T = TypeVar("T")

_DIED = "The process that keeps the workers has died, so nothing was checked. Run it again."


class Supervisor:
    """The command's end of the connection to the supervisor."""

    def __init__(self, connection: Connection, thread: ThreadPoolExecutor) -> None:
        self._connection = connection
        self._thread = thread  # makes one call at a time, and reads the answer to a cancelled one too

    async def call(self, method: Callable[..., T], *arguments: object) -> T:
        """Calls a method of `Scratch` on the supervisor's copy."""
        return await asyncio.wrap_future(self._thread.submit(self._call, method, arguments))

    def _call(self, *request: object) -> Any:
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise PostbusError(_DIED) from None
        if isinstance(answer, PostbusError):
            raise answer
        return answer


@contextmanager
def supervised(scratch: Scratch) -> Iterator[Supervisor]:
    """On the way out, waits until the supervisor has removed everything, or does that if the supervisor was killed."""
    ours, theirs = Pipe()
    with theirs:
        # Neither Ctrl-C nor a signal to the command's group reaches another session.
        command = [sys.executable, "-P", "-m", "postbus._tools.chaos.supervisor"]
        process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
    try:
        with ours, ThreadPoolExecutor(1) as thread:
            ours.send(scratch)
            yield Supervisor(ours, thread)
    except ForkServerEnded:
        raise PostbusError(_DIED) from None
    finally:
        if process.wait() < 0:
            scratch.remove()


def main() -> None:
    # A signal to every process of a job ends the command, and so the supervisor, in good order. These signals get
    # handlers, because an ignored signal would stay ignored in Postgres's programs.
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
    connection = Connection(0)
    with suppress(EOFError, ConnectionError):
        scratch = connection.recv()
        try:
            while True:
                method, arguments = connection.recv()
                try:
                    answer = method(scratch, *arguments)
                except (PostbusError, OSError) as error:
                    answer = PostbusError(str(error))
                connection.send(answer)
        finally:
            try:
                scratch.remove()
            except PostbusError as error:
                print(f"Error: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
