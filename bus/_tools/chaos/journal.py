"""What a process was told, kept outside the database. The checker reads it with code of its own."""

import json
import os
from pathlib import Path
from time import monotonic_ns


class Journal:
    """One file for each process. A line is one unbuffered write, so that SIGKILL loses none."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, event: str, **fields: object) -> None:
        # The monotonic clock is one for all processes of a machine.
        os.write(self._file, json.dumps({"event": event, "at": monotonic_ns(), **fields}).encode() + b"\n")
