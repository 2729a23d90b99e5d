"""The processes that the demo starts: its workers, and the command line."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from postbus._model.errors import PostbusError
from postbus.agents._demo import faults
from postbus.agents._demo.workshop import MODEL_VARIABLE

_STOP_TIME = 5


class Processes:
    """None of these processes outlives `async with`."""

    def __init__(self, url: str, folder: Path, model: str | None) -> None:
        self.workers: dict[int, Process] = {}  # by process id, less those killed on purpose
        self._started: list[Process] = []
        self._folder = folder
        self._log = folder / "workers.log"
        # The URL goes in the environment, because other users can read a process's arguments.
        self._environment = os.environ | {"POSTBUS_DSN": url, faults.FOLDER_VARIABLE: str(folder)}
        self._app = "postbus.agents._demo.workshop:bus"
        if model:
            self._app = "postbus.agents._demo.model_workshop:bus"
            self._environment |= {MODEL_VARIABLE: model, "PYDANTIC_AI_NO_VERSION_CHECK": "1"}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            for process in self._started:
                with suppress(ProcessLookupError):
                    process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended(), _STOP_TIME)
        finally:
            for process in self._started:
                with suppress(ProcessLookupError):
                    process.kill()
            await self._ended()

    async def start_worker(self) -> None:
        with self._log.open("ab") as log:
            process = await self._start(log, "worker", self._app, "--drain-timeout=0")
        self.workers[process.pid] = process

    async def kill_worker(self, pid: int) -> None:
        process = self.workers.pop(pid)
        process.kill()
        await process.wait()

    def check_workers(self) -> None:
        for pid, process in self.workers.items():
            if process.returncode is not None:
                log = self._log.read_text(errors="replace")[-4000:]
                raise PostbusError(f"Worker {pid} ended with status {process.returncode}. The workers said:\n{log}")

    async def command(self, *arguments: str) -> str:
        """Runs `postbus` with those arguments, and returns what it printed."""
        process = await self._start(PIPE, *arguments)
        output = (await process.communicate())[0].decode(errors="replace").strip()
        if process.returncode:
            raise PostbusError(f"`postbus {arguments[0]}` ended with status {process.returncode}:\n{output}")
        return output

    async def _start(self, output: IO[bytes] | int, *arguments: str) -> Process:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "postbus", *arguments),
            cwd=self._folder,  # a worker imports from its working folder, where the user's modules must not be
            env=self._environment,
            stdin=DEVNULL,
            stdout=output,
            stderr=STDOUT,
        )
        self._started.append(process)
        return process

    async def _ended(self) -> None:
        for process in self._started:
            await process.wait()
