"""Finds Postgres programs of a suitable version: installed ones first, else conda-forge's, which py-rattler fetches."""

import asyncio
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from postbus._model.errors import PostbusError
from postbus._tools.embedded.account import Account, is_root
from postbus._tools.embedded.folders import downloads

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


def downloaded(major: int) -> Path:
    """The folder of the downloaded programs, which are fetched first if they are not there."""
    # The packages have their folder's path written into them, so they cannot be installed aside and
    # moved into place. A marker tells a finished installation from an interrupted one.
    prefix = downloads() / f"postgresql-{major}"
    complete = prefix / ".complete"
    if not complete.exists():
        if importlib.util.find_spec("rattler") is None:
            raise PostbusError(
                f"Postgres {major} is not installed, and downloading it needs the 'embedded' extra: "
                "run `pip install '.[embedded]'` in the Postbus checkout, or set POSTBUS_DSN."
            )
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if not complete.exists():
                _install(major, prefix)
                complete.touch()
    return prefix / "bin"


def _install(major: int, prefix: Path) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    print(f"Installing Postgres {major} from conda-forge into {prefix}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch, ThreadPoolExecutor(1) as thread:
        try:
            # The download gets a thread, because the caller's may already run an event loop.
            thread.submit(asyncio.run, _fetch(major, prefix, Path(scratch))).result()
        except Exception as error:  # py-rattler's exceptions have no base class of their own.
            raise PostbusError(
                f"Could not download Postgres {major} from conda-forge: {str(error).strip()}\n"
                f"Check the network and try again, install Postgres {major} yourself, or set POSTBUS_DSN."
            ) from error
    if is_root():  # Another user runs these programs, whatever root's umask.
        subprocess.run(["chmod", "-R", "a+rX", prefix.parent], check=True)


async def _fetch(major: int, prefix: Path, scratch: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    packages = await solve(
        ["conda-forge"],
        [f"postgresql {major}.*"],
        gateway=Gateway(cache_dir=scratch / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    megabytes = sum(package.size or 0 for package in packages) / 1e6
    print(f"Downloading {len(packages)} packages, {megabytes:.0f} MB", file=sys.stderr)
    await install(packages, prefix, cache_dir=scratch / "packages", show_progress=True)
