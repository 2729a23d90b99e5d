"""Starts and stops the server of one home folder."""

import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from postbus._model.errors import PostbusError
from postbus._tools.embedded import cluster, folders
from postbus._tools.embedded.account import Account
from postbus._tools.embedded.binaries import find_binaries
from postbus._tools.embedded.processes import TIMEOUT, end, end_orphans, find_postmaster, wait_until


class Server:
    """The Postgres server in `home`, by default POSTBUS_HOME. Any number of processes may manage it at once."""

    def __init__(self, home: Path | None = None) -> None:
        if os.name != "posix":
            raise PostbusError(
                "The embedded database needs Linux or macOS. Set POSTBUS_DSN to a Postgres server, "
                "or run Postbus in WSL."
            )
        self.home = (home or folders.default_home()).resolve()
        self.data = self.home / "postgres-data"
        self.log = self.home / "postgres.log"

    def start(self) -> str:
        """Start the server unless it is running, and return its URL. The server outlives this process."""
        with self._explaining_os_errors(), self._lock():
            # A process that died while it held the lock may have left the server starting or stopping.
            wait_until(self._is_ready_or_stopped, f"the server in {self.home} to finish starting or stopping")
            return self.url() or self._launch()

    def stop(self, *, immediate: bool = False) -> bool:
        """Disconnect clients and stop the server. False if it was not running.

        An `immediate` stop is a crash: it writes no checkpoint, and the next start recovers from the WAL.
        """
        with self._explaining_os_errors():
            if not self.home.exists():
                return False
            with self._lock():
                postmaster = find_postmaster(self.data)
                if postmaster is None:
                    return False
                end(postmaster.process, signal.SIGQUIT if immediate else signal.SIGINT)
                with suppress(OSError):
                    folders.outside_socket_folder(self.home).rmdir()
                return True

    def url(self) -> str | None:
        """The URL for asyncpg and libpq, or None unless the server is ready for connections."""
        with self._explaining_os_errors():
            postmaster = find_postmaster(self.data)
        if postmaster is None or not postmaster.ready:
            return None
        return _url(postmaster.socket_folder, postmaster.port)

    def program(self, name: str) -> Path:
        """The path of a program such as `psql`, of the same major version as the data."""
        with self._explaining_os_errors():
            path = find_binaries(Account.for_data(self.data), cluster.major_version(self.data)) / name
        if not path.is_file():
            raise PostbusError(f"There is no {name!r} in {path.parent}. Install Postgres's client programs.")
        return path

    def _launch(self) -> str:
        account = Account.for_data(self.data)
        major = cluster.major_version(self.data)
        binaries = find_binaries(account, major)
        if major is None:
            cluster.create(self.data, binaries, account)
        sockets = folders.socket_folder(self.home, account)
        account.make_private_folder(sockets)
        self._clear_after_kill(sockets)

        options = shlex.join(["-c", "listen_addresses=", "-k", str(sockets), "-p", str(folders.PORT)])
        command = ["start", "--silent", "--wait", f"--timeout={TIMEOUT}", "-o", options]
        self.log.touch(mode=0o600)  # Failed statements are logged with their values.
        with self.log.open("ab") as log:
            earlier = log.tell()
            started = account.run([binaries / "pg_ctl", *command], data=self.data, log=log)
        if started.returncode != 0:
            said = self.log.read_bytes()[earlier:].decode(errors="replace").strip()
            raise PostbusError(
                f"The embedded database in {self.home} did not start:\n{said}\n"
                "Remove the cause and try again, or set POSTBUS_HOME to another folder."
            )
        return _url(str(sockets), str(folders.PORT))

    def _clear_after_kill(self, sockets: Path) -> None:
        """Postgres would respect a killed server's lock files if their pid were a zombie's or reused."""
        pid_file = self.data / "postmaster.pid"
        if pid_file.exists():
            end_orphans(self.data)
            pid_file.unlink(missing_ok=True)
        (sockets / f"{folders.SOCKET_NAME}.lock").unlink(missing_ok=True)

    def _is_ready_or_stopped(self) -> bool:
        postmaster = find_postmaster(self.data)
        return postmaster is None or postmaster.ready

    def _lock(self) -> FileLock:
        self.home.mkdir(parents=True, exist_ok=True)
        return FileLock(self.home / "postgres.lock")

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PostbusError(
                f"Cannot use the embedded database in {self.home}: {error}. "
                "Set POSTBUS_HOME to a folder that you can write to, or set POSTBUS_DSN."
            ) from error


def _url(socket_folder: str, port: str) -> str:
    # The URL names the port, or clients would take it from PGPORT.
    return f"postgresql://{cluster.SUPERUSER}@/{cluster.DATABASE}?host={socket_folder}&port={port}"
