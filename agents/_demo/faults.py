"""The faults that the demo injects. Each lasts while a file named for it and its task exists."""

import asyncio
import os
from pathlib import Path
from typing import Literal

# Names the folder of those files. A worker without it meets no faults.
FOLDER_VARIABLE = "POSTBUS_DEMO_FAULTS"


def flag_file(folder: Path, fault: Literal["hang", "outage"], task_id: str | None) -> Path:
    return folder / f"{fault}-{task_id}"


async def inject(task_id: str | None) -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        while flag_file(Path(folder), "hang", task_id).exists():
            await asyncio.sleep(0.05)
        if flag_file(Path(folder), "outage", task_id).exists():
            raise ConnectionError("injected outage")
