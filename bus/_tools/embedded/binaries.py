"""Finds Postgres programs of a suitable version: installed ones first, else downloaded ones."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from postbus._tools.embedded.account import Account
from postbus._tools.embedded.download import downloaded

OLDEST_MAJOR = 15
DOWNLOADED_MAJOR = 18
DEBIAN_VERSIONS = Path("/usr/lib/postgresql")


def find_binaries(account: Account, major: int | None) -> Path:
    """The folder of a Postgres that `account` can run: version `major`, or any supported one if None."""
    for folder in _installed():
        found = _major_version(folder, account)
        if found is not None and found >= OLDEST_MAJOR and major in (None, found):
            return folder
    return downloaded(major or DOWNLOADED_MAJOR)


def _installed() -> Iterator[Path]:
    if postgres := shutil.which("postgres"):
        yield Path(postgres).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())
    yield from sorted(DEBIAN_VERSIONS.glob("*/bin"), reverse=True)


def _major_version(folder: Path, account: Account) -> int | None:
    """None if the folder holds only clients, or a server that `account` cannot run."""
    if not all(shutil.which(name, path=folder) for name in ("initdb", "pg_ctl", "postgres")):
        return None
    try:
        answer = account.run([folder / "postgres", "--version"])
    except OSError:
        return None
    version = re.search(r"\(PostgreSQL\) (\d+)", answer.stdout)
    return int(version[1]) if version else None
