"""Creates the data folder, whole or not at all."""

import os
import shutil
from pathlib import Path

from postbus._model.errors import PostbusError
from postbus._tools.embedded.account import Account

DATABASE = "postbus"
# The role is not "postbus": a role named like the schema would have it first on its search path.
SUPERUSER = "postgres"

# Postgres's defaults are durable, and stay. ALTER SYSTEM overrides what is set here.
SETTINGS = """
max_connections = 200
listen_addresses = ''
"""


def major_version(data: Path) -> int | None:
    """The version of Postgres that the data folder needs, or None if there is no data folder yet."""
    if not data.exists():
        return None
    try:
        return int((data / "PG_VERSION").read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise PostbusError(
            f"{data} is not a Postgres data folder. Move it away, or set POSTBUS_HOME to another folder."
        ) from None


def create(data: Path, binaries: Path, account: Account) -> None:
    draft = data.with_name("postgres-data.incomplete")
    shutil.rmtree(draft, ignore_errors=True)
    account.make_private_folder(draft)

    def run(program: str, *arguments: str, stdin: str = "") -> None:
        done = account.run([binaries / program, *arguments], data=draft, stdin=stdin)
        if done.returncode != 0:
            raise PostbusError(
                f"Could not create the embedded database in {data}:\n{done.stdout.strip()}\n"
                "Remove the cause and try again, or set POSTBUS_HOME to another folder."
            )

    # The socket's private folder is what keeps other users out.
    authentication = ("--auth-local=trust", "--auth-host=reject", f"--username={SUPERUSER}")
    run("initdb", *authentication, "--encoding=UTF8", "--locale=C", "--data-checksums")
    with (draft / "postgresql.conf").open("a") as settings:
        settings.write(SETTINGS)
    run("postgres", "--single", "-c", "exit_on_error=on", "postgres", stdin=f"CREATE DATABASE {DATABASE}\n")

    draft.rename(data)
    # If a power cut undid the rename, the next start would discard the data as a draft.
    parent = os.open(data.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)
