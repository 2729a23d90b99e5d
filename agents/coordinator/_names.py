"""The names of a join's parts. Each part rewrites the state, so a long list is stored once, as a step."""

import hashlib
import json

from postbus import Context, Reject
from postbus._engine.hosting import Statements

sql = Statements(__file__)

_SHORT = 10
_KEPT = 64

# The latest lists, by their step, whose name holds a digest of the list.
_known: dict[str, dict[str, int]] = {}


async def store(ctx: Context, names: list[str]) -> list[str] | str:
    """Returns what the state is to hold: the names, or the name of their step."""
    if len(names) <= _SHORT:
        return names
    text = json.dumps(names)
    step = f"join:names:{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    await ctx.step(step, lambda: text)
    return step


async def load(ctx: Context, held: list[str] | str) -> dict[str, int]:
    """Each name's place in the list."""
    if isinstance(held, list):
        return _places(held)
    if (places := _known.get(held)) is None:
        rows = await ctx.fetch(sql.stored_names, ctx.task_id, ctx.agent, held)
        if not rows:
            raise Reject(f"The step {held!r}, which lists {ctx.agent}'s parts, is gone. Start the job again.")
        places = _known[held] = _places(json.loads(rows[0]["names"]))
        for old in list(_known)[:-_KEPT]:
            _known.pop(old, None)
    return places


def _places(names: list[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}
