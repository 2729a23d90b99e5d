"""The embedded database: a real Postgres server in the user's data folder, started on demand. Every call blocks."""

from postbus._tools.embedded.folders import default_home
from postbus._tools.embedded.server import Server

__all__ = ["Server", "default_home"]
