"""Real Postgres servers for the tests."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from postbus._tools.embedded import Server
from postbus.testing._databases import server_for_tests


@contextmanager
def postgres_server():
    """Yield the URL of a role that may create databases.

    The server is POSTBUS_TEST_DSN if that is set, else a container if Docker answers, else an embedded one.
    """
    if not os.environ.get("POSTBUS_TEST_DSN") and docker_answers():
        from testcontainers.community.postgres import PostgresContainer

        container = PostgresContainer("postgres:18", driver=None)
        with container.with_command("postgres -c max_connections=300 -c fsync=off"):
            yield container.get_connection_url()
    else:
        with server_for_tests() as url:
            yield url


def docker_answers():
    import docker

    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@functools.cache
def _unused_data():
    home = tempfile.mkdtemp(prefix="postbus-test-")
    atexit.register(shutil.rmtree, home)
    server = Server(Path(home))
    server.start()
    server.stop()
    return server.data


def skip_initdb(server):
    """Gives a new server a copy of an empty data folder, at a fraction of the cost of making one."""
    server.home.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-Rp", _unused_data(), server.data], check=True)
    return server


class PrivateServer:
    """A running server that one test may stop and crash. Its `url` stays the same across restarts."""

    def __init__(self, home):
        self._server = skip_initdb(Server(home))
        self.url = self._server.start()

    def start(self):
        """Return once the server accepts connections."""
        self._server.start()

    def stop(self):
        """Shut down cleanly, disconnecting clients."""
        self._server.stop()

    def crash(self):
        """Stop at once, with no checkpoint. The next start recovers from the write-ahead log."""
        self._server.stop(immediate=True)


@contextmanager
def private_server():
    """Yield a `PrivateServer` in a scratch folder, with an empty database. Both are gone afterwards."""
    with tempfile.TemporaryDirectory(prefix="postbus-test-") as home:
        try:
            yield PrivateServer(Path(home))
        finally:
            Server(Path(home)).stop(immediate=True)
