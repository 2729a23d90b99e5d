"""What a task has done that still stands: a new start would repeat it, and only a cancel undoes it."""

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.retrace import sites
from postbus.recovery._wording import listed

sql = Statements(__file__)

_NAMED = 10


async def what_stands(connection: Connection, task_id: str) -> str | None:
    """Set unless every finished step of the ended task's tree has been undone."""
    steps = await connection.fetch(sql.finished_steps, task_id)
    standing, doubtful, clean_ups, undone = list[str](), list[str](), list[str](), list[str]()
    cleaned = set()
    for step in reversed(steps):
        if step["is_undone"]:
            undone.append(step["name"])
        elif sites.follows_a_halt(step["site"]):
            clean_ups.append(step["name"])
            cleaned.add(step["delivery_id"])
        else:
            (doubtful if step["delivery_id"] in cleaned else standing).append(step["name"])
    if not (standing or doubtful):
        return None
    texts = [f"The undo of {_named(undone)} has run."] if undone else []
    if standing:
        texts.append(f"{'But no' if undone else 'No'} undo has taken back the finished {_steps(standing)}.")
    if doubtful:
        texts.append(f"Only you know whether the clean-up with {_named(clean_ups)} took back {_named(doubtful)}.")
    return " ".join(texts)


def stored_undos(undos: list[asyncpg.Record]) -> str:
    names = listed(dict.fromkeys(undo["name"] for undo in undos), _NAMED)
    return f"The undo of {names} is stored. A cancel stops the whole task and publishes it; a discard does not."


def _steps(last_first: list[str]) -> str:
    return f"step{'s' * (len(set(last_first)) > 1)} {_named(last_first)}"


def _named(last_first: list[str]) -> str:
    return listed(dict.fromkeys(reversed(last_first)), _NAMED)
