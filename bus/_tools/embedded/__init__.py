"""The embedded database: a real Postgres server in the user's data folder, started on demand.

Every call blocks. The functions here act on the server in `POSTBUS_HOME`; `Server` takes any folder.
"""

from pathlib import Path

from postbus._tools.embedded.folders import default_home
from postbus._tools.embedded.server import Server

__all__ = ["Server", "default_home", "program", "start", "stop", "url"]


def start() -> str:
    """Start the server unless it is running, and return its URL. The schema is not migrated."""
    return Server(default_home()).start()


def stop() -> bool:
    """Stop the server and keep its data. False if it was not running."""
    return Server(default_home()).stop()


def url() -> str | None:
    """The server's URL, or None if it is not running."""
    return Server(default_home()).url()


def program(name: str) -> Path:
    """The path of a program such as `psql` or `pg_dump`, of the same version as the server."""
    return Server(default_home()).program(name)
