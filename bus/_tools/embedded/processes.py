"""Finds, signals and waits for the processes of the server on a data folder."""

import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from postbus._model.errors import PostbusError
from postbus._tools.embedded.account import Account

TIMEOUT = 300  # Seconds. Crash recovery and the last checkpoint take long on a slow disk.


@dataclass(frozen=True)
class Postmaster:
    """A live server, as its pid file describes it."""

    process: psutil.Process
    port: str
    socket_folder: str
    ready: bool


def find_postmaster(data: Path) -> Postmaster | None:
    """Also None if the pid file is left over from a killed server, whose pid may belong to any other process."""
    try:
        lines = (data / "postmaster.pid").read_text(errors="replace").splitlines()
        # A starting server adds these lines one by one.
        pid, _, _, port, socket_folder, _, _, status, *_ = lines + [""] * 8
        process = psutil.Process(int(pid))
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        return None
    # In doubt, the process is the server: taking a live one for dead would be the worse mistake.
    if _serves(process, data) is False:
        return None
    return Postmaster(process, port, socket_folder, status.strip() == "ready")


def end_orphans(data: Path) -> None:
    """End the backends that outlived a killed postmaster. No server can start while one is left."""
    for pid in psutil.pids():
        with suppress(psutil.NoSuchProcess):
            if _serves(process := psutil.Process(pid), data):
                end(process, signal.SIGQUIT)


def end(process: psutil.Process, how: signal.Signals) -> None:
    with suppress(psutil.NoSuchProcess):
        process.send_signal(how)
    wait_until(lambda: not _is_alive(process), f"Postgres process {process.pid} to exit")


def wait_until(condition: Callable[[], bool], what: str) -> None:
    poll = Retrying(retry=retry_if_not_result(bool), wait=wait_fixed(0.02), stop=stop_after_delay(TIMEOUT))
    try:
        poll(condition)
    except RetryError:
        raise PostbusError(
            f"Waited {TIMEOUT} s for {what}. See postgres.log in the embedded database's folder."
        ) from None


def _is_alive(process: psutil.Process) -> bool:
    # Where nothing reaps orphans, as in many containers, a dead server stays a zombie for good.
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _serves(process: psutil.Process, data: Path) -> bool | None:
    """Whether the process is a live process of the server on `data`, or None if that cannot be told.

    Every process of a server has the data folder as its working folder.
    """
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError, PermissionError):
        if process.name() == "postgres" and process.uids().real == data.stat().st_uid and _is_alive(process):
            folder = _working_folder(process, data)
            return data.samefile(folder) if folder else None
    return False


def _working_folder(process: psutil.Process, data: Path) -> str | None:
    try:
        return process.cwd()
    except psutil.AccessDenied:
        # Root in a container may not look into another user's process, but that user may.
        answer = Account.for_data(data).run(["readlink", f"/proc/{process.pid}/cwd"])
        return answer.stdout.removesuffix("\n") if answer.returncode == 0 else None
