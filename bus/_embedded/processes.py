"""Finds, signals and waits for the processes of the server on a data folder."""

import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from postbus._errors import PostbusError

PATIENCE = 300  # Seconds. Crash recovery and the last checkpoint take long on a slow disk.


@dataclass(frozen=True)
class Postmaster:
    """A live server, as its pid file describes it."""

    process: psutil.Process
    port: str
    socket_folder: str
    ready: bool


def find_postmaster(data: Path) -> Postmaster | None:
    """None also if the pid file is left over: its pid may by now belong to any other process."""
    try:
        lines = (data / "postmaster.pid").read_text(errors="replace").splitlines()
        # A starting server adds these lines one by one.
        pid, _, _, port, socket_folder, _, _, status, *_ = lines + [""] * 8
        process = psutil.Process(int(pid))
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        return None
    try:
        serving = _works_in(process, data)
    except psutil.AccessDenied:
        # Root in a container may not see another user's working folder. Taking a live server for a
        # dead one would be the worse mistake.
        serving = _is_postgres_of(process, data.stat().st_uid)
    return Postmaster(process, port, socket_folder, status.strip() == "ready") if serving else None


def end_orphans(data: Path) -> None:
    """End the backends that outlived a killed postmaster. No server can start while one is left."""
    for process in psutil.process_iter():
        with suppress(psutil.AccessDenied):
            if _works_in(process, data):
                end(process, signal.SIGQUIT)


def end(process: psutil.Process, how: signal.Signals) -> None:
    with suppress(psutil.NoSuchProcess):
        process.send_signal(how)
    wait_until(lambda: not _is_alive(process), f"Postgres process {process.pid} to exit")


def wait_until(condition: Callable[[], bool], what: str) -> None:
    poll = Retrying(retry=retry_if_not_result(bool), wait=wait_fixed(0.02), stop=stop_after_delay(PATIENCE))
    try:
        poll(condition)
    except RetryError:
        raise PostbusError(
            f"Waited {PATIENCE} s for {what}. See postgres.log in the embedded database's folder."
        ) from None


def _is_alive(process: psutil.Process) -> bool:
    # Where nothing reaps orphans, as in many containers, a dead server stays a zombie for good.
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_postgres_of(process: psutil.Process, uid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.name() == "postgres" and process.uids().real == uid and _is_alive(process)
    return False


def _works_in(process: psutil.Process, data: Path) -> bool:
    """Every process of a server has the data folder as its working folder."""
    with suppress(psutil.NoSuchProcess, FileNotFoundError, PermissionError):
        return process.name() == "postgres" and _is_alive(process) and data.samefile(process.cwd())
    return False
