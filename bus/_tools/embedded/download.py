"""Installs conda-forge's Postgres with py-rattler, once for each major version."""

import asyncio
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from postbus._model.errors import PostbusError
from postbus._tools.embedded.account import is_root
from postbus._tools.embedded.folders import downloads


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
            # In a thread, because the caller's may already run an event loop.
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
