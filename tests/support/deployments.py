"""Servers as people deploy them, each started by one test in a scratch folder."""

import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from postbus import PostbusError
from postbus._tools.embedded.account import Account, is_root
from postbus._tools.embedded.binaries import find_binaries


def lacking(what):
    (pytest.fail if os.environ.get("POSTBUS_TEST_ALL") == "1" else pytest.skip)(f"This test needs {what}")


def tool(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin") or lacking(f"the program {name}")


def run(*command, stdin=None):
    done = subprocess.run([tool(command[0]), *command[1:]], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"


def run_privileged(*command):
    """For a test's first command that the machine may forbid."""
    done = subprocess.run([tool(command[0]), *command[1:]], capture_output=True, text=True)
    if done.returncode:
        lacking(f"the right to run `{' '.join(map(str, command))}`: {done.stderr.strip()}")


@functools.cache
def account():
    return Account.for_data(Path("/nonexistent"))


@contextmanager
def scratch_folder():
    """A folder that the server's user owns and can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory(prefix="postbus-test-", dir="/tmp") as folder:
        os.chown(folder, account().uid, account().gid)
        yield Path(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


class Cluster:
    """A Postgres on a loopback port. `url` leads there, and `local_url` to its socket, which needs no password."""

    def __init__(self, folder, major, data):
        try:
            self._binaries = find_binaries(account(), major)
        except PostbusError as error:
            lacking(f"Postgres {major}: {error}")
        self.folder = folder
        self.data = data or folder / "data"
        account().make_private_folder(self.data)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"postgresql://postgres@{self.address}/postgres"
        self.local_url = f"postgresql://postgres@/postgres?host={folder}&port={self.port}"
        self._log = folder / "postgres.log"

    def _run(self, program, *arguments):
        return account().run([self._binaries / program, *arguments], data=self.data)

    def _must(self, program, *arguments):
        done = self._run(program, *arguments)
        assert done.returncode == 0, done.stdout

    def create(self, *options):
        self._must("initdb", "--auth=trust", "--username=postgres", "-E", "UTF8", "--locale=C", "--no-sync", *options)
        self._listen()

    def create_as_standby_of(self, primary):
        source = f"--dbname={primary.url}"
        self._must("pg_basebackup", source, "-D", self.data, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        self._listen()

    def _listen(self):
        # No test cuts the power, and a killed server's writes are still in the kernel.
        self.configure(port=self.port, listen_addresses="127.0.0.1", unix_socket_directories=self.folder, fsync="off")

    def configure(self, **settings):
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def admit(self, *lines):
        (self.data / "pg_hba.conf").write_text("\n".join(["local all all trust", *lines, ""]))

    def start(self, *, namespace=None):
        command = ["-D", self.data, "--log", self._log, "start"]
        if namespace:
            user = f"--setuid={account().uid}", f"--setgid={account().gid}"
            run("nsenter", f"--net=/run/netns/{namespace}", *user, self._binaries / "pg_ctl", *command)
        else:
            self._must("pg_ctl", *command)

    def promote(self):
        self._must("pg_ctl", "promote")

    def crash(self):
        """Stops the server at once. It may have stopped already."""
        self._run("pg_ctl", "--mode=immediate", "stop")

    def log(self):
        return self._log.read_text() if self._log.exists() else ""


@contextmanager
def cluster(major=None, *, data=None):
    """Yields a `Cluster` that is yet to be created and started."""
    with scratch_folder() as folder:
        server = Cluster(folder, major, data)
        try:
            yield server
        finally:
            server.crash()
            print(server.log()[-3000:])  # pytest shows it when the test fails


@contextmanager
def pgbouncer(dsn, *, size=8, mode="transaction"):
    """Yields the URL of a PgBouncer before that database, without `pooler=transaction`."""
    program, parts, port = tool("pgbouncer"), urlsplit(dsn), free_port()
    options = dict(parse_qsl(parts.query))
    host = f"host={parts.hostname or options['host']} port={parts.port or options.get('port', 5432)}"
    password = f"password='{unquote(parts.password)}'" if parts.password else ""
    with scratch_folder() as folder, ExitStack() as stack:
        # Round robin hands a client another server connection whenever it can.
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n{parts.path[1:]} = {host} user={parts.username} {password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = {mode}\ndefault_pool_size = {size}\nserver_round_robin = 1\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        user = {"user": account().uid, "group": account().gid} if is_root() else {}
        process = stack.enter_context(subprocess.Popen([program, folder / "pgbouncer.ini"], **user))
        stack.callback(process.kill)
        while not _answers(port):
            assert process.poll() is None, "PgBouncer did not start"
            time.sleep(0.02)
        yield f"postgresql://{parts.username}@127.0.0.1:{port}{parts.path}"


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
