"""Fallbacks that a halt cut short. A replay runs the rest of one, which may ship what has been refunded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.clean_ups import CUT_SHORT
from postbus.recovery._remedies import names_after
from postbus.recovery._wording import listed, quoted
from postbus.recovery.replay.entries import Outline

sql = Statements(__file__)

_NAMED = 5


@dataclass(frozen=True)
class Fallback:
    steps: list[str]  # at which it was cut short
    taken_back: list[str]  # a sentence for the undos and one for the clean-ups, where there are any

    def warning(self) -> str:
        consent = " ".join(f"--repeat {quoted(name)}" for name in self.steps)
        return (
            f"{' '.join(self.taken_back)} A replay would run the fallback on from {listed(self.steps, _NAMED)} all the "
            f"same, and nothing would undo that. Only if that block gives something back, replay with {consent}."
        )


async def cut_short(
    connection: Connection, rows: Iterable[asyncpg.Record], outlines: Mapping[int, Outline]
) -> dict[int, Fallback]:
    """By the ids of those among the dead letters."""
    found, undos = {}, {}
    for row in rows:
        if not row["stopping"] or CUT_SHORT not in (row["error"] or ""):
            continue
        if (task_id := row["task_id"]) not in undos:
            undos[task_id] = await connection.fetch(sql.undos_around, task_id)
        taken_back = [
            f"The undo of {listed(steps, _NAMED)} {'has run' if is_done else 'is due, but has not been handled'}."
            for is_done, steps in undos[task_id]
        ]
        if cleaned := [step["name"] for step in outlines[row["id"]].clean_ups()]:
            taken_back.append(f"{row['agent']} has cleaned up with {listed(cleaned, _NAMED)}.")
        cuts = row["error"].partition(CUT_SHORT)[2]
        found[row["id"]] = Fallback(names_after(r" at \w+ ", cuts) or ["flush"], taken_back)
    return found
