"""What the apps of tests/migrations do outside the database. It imports no Postbus, so any version may use it."""

import asyncio
import os
from pathlib import Path


def _file(name):
    return Path(os.environ["TEST_FOLDER"], name)


def note(kind, line):
    with _file(kind).open("a") as file:
        file.write(f"{line}\n")


async def paid(call):
    """Stands for a call that costs money, and so must never be repeated."""
    note("paid", call)
    return call.upper()


def is_gate_open():
    return _file("gate").exists()


async def gate(place):
    """Holds the caller in mid-flight until the test opens the gate."""
    note("at_gate", place)
    while not is_gate_open():
        await asyncio.sleep(0.01)
    note("past_gate", place)
