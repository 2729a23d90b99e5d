"""The system user that runs Postgres: the caller, or an unprivileged one, since Postgres refuses root."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from postbus._model.errors import PostbusError


def is_root() -> bool:
    return os.name == "posix" and os.geteuid() == 0


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def for_data(cls, data: Path) -> "Account":
        """The caller. For root: the owner of `data` if it exists, else `postgres`, else `nobody`."""
        if not is_root():
            return cls(os.geteuid(), os.getegid())
        if data.exists() and (owner := data.stat()).st_uid != 0:
            return cls(owner.st_uid, owner.st_gid)

        import pwd  # Windows has no such module, and must get as far as the error that explains its limits.

        for name in ("postgres", "nobody"):
            with suppress(KeyError):
                user = pwd.getpwnam(name)
                return cls(user.pw_uid, user.pw_gid)
        raise PostbusError(
            "Postgres refuses to run as root, and there is no user 'postgres' or 'nobody' to run it as. "
            "Create one of them, or run Postbus as an ordinary user."
        )

    def run(
        self,
        command: Sequence[str | Path],
        *,
        data: Path | None = None,
        stdin: str = "",
        log: IO[bytes] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a program as this user, on the data folder `data`. Output goes to `log`, or is captured."""
        # PGPORT, PGOPTIONS and the like are meant for the user's other databases.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        switch = is_root()
        with self._access_to(data) as (variables, descriptors):
            return subprocess.run(
                command,
                input=stdin,
                stdout=log or subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                cwd="/",
                env=env | variables | {"LC_ALL": "C"},
                pass_fds=descriptors,
                user=self.uid if switch else None,
                group=self.gid if switch else None,
                extra_groups=[] if switch else None,
            )

    def can_enter(self, folder: Path) -> bool:
        return not is_root() or self.run(["test", "-x", folder]).returncode == 0

    def make_private_folder(self, folder: Path) -> None:
        """Create a folder that only this user can enter, or check that the existing one is such."""
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            if is_root():
                os.chown(folder, self.uid, self.gid, follow_symlinks=False)
        found = folder.lstat()
        if found.st_uid != self.uid or found.st_mode & 0o077 or folder.is_symlink():
            raise PostbusError(
                f"{folder} must be a folder with mode 0700 that belongs to user {self.uid}, because "
                "whoever can enter it can use the embedded database. Remove it and try again."
            )

    @contextmanager
    def _access_to(self, data: Path | None) -> Iterator[tuple[dict[str, str], list[int]]]:
        """The environment and open descriptors with which a child process finds `data`."""
        if data is None:
            yield {}, []
        elif self.can_enter(data):
            yield {"PGDATA": str(data)}, []
        elif Path("/proc/self/fd").is_dir():
            # A folder above `data` is closed to this user. An inherited descriptor leads straight to the
            # data folder, so no permissions have to change.
            descriptor = os.open(data, os.O_RDONLY | os.O_DIRECTORY)
            try:
                yield {"PGDATA": f"/proc/self/fd/{descriptor}"}, [descriptor]
            finally:
                os.close(descriptor)
        else:
            raise PostbusError(
                f"Postgres refuses to run as root, and user {self.uid}, who would run it, cannot reach "
                f"{data}. Set POSTBUS_HOME to a folder that every user can reach, such as /var/lib/postbus."
            )
