"""Where the embedded database keeps its data, its socket and downloaded programs."""

import hashlib
import os
import re
from pathlib import Path

import platformdirs

from postbus._tools.embedded.account import Account, is_root

PORT = 5432  # Only a part of the socket's name: no TCP port is opened.
SOCKET_NAME = f".s.PGSQL.{PORT}"
MAX_SOCKET_PATH = 103  # Bytes. Linux allows 107, macOS 103.


def default_home() -> Path:
    if chosen := os.environ.get("POSTBUS_HOME"):
        return Path(chosen).expanduser()
    return Path("/var/lib/postbus") if is_root() else platformdirs.user_data_path("postbus")


def downloads() -> Path:
    """Shared by all homes. Root's lies outside its own home, where the server's user can read it."""
    return platformdirs.site_cache_path("postbus") if is_root() else platformdirs.user_cache_path("postbus")


def socket_folder(home: Path, account: Account) -> Path:
    """The same folder at every start, so that clients find a restarted server at the URL they have."""
    inside = home / "run"
    # Other characters would need quoting in the URL, and clients disagree on how.
    plain = re.fullmatch(r"[\w./-]+", str(inside), re.ASCII)
    if plain and len(str(inside / SOCKET_NAME)) <= MAX_SOCKET_PATH and account.can_enter(home):
        return inside
    return outside_socket_folder(home)


def outside_socket_folder(home: Path) -> Path:
    # The folder is not in TMPDIR, which differs between processes and can itself be long or closed.
    return Path("/tmp", f"postbus-{hashlib.sha256(bytes(home)).hexdigest()[:16]}")
