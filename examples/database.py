"""Where the examples keep their rows."""

import os
import subprocess
import sys


def database_url() -> str:
    """POSTBUS_DSN, else the embedded database, which the command line also uses by default."""
    if url := os.environ.get("POSTBUS_DSN"):
        return url
    return subprocess.check_output([sys.executable, "-m", "postbus", "db", "url"], text=True).strip()
