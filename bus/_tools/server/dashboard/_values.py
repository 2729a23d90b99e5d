"""Reads one stored value: its start for a page, or all of it for a file."""

from collections.abc import Mapping
from typing import Any

from postbus._db.database import LONG_DEADLINE, Database
from postbus._model import checks
from postbus._model.errors import InvalidInput

SHOWN = 32_000  # characters

_OF_DELIVERY = "message_id = $1 AND agent = $2 AND key = $3"
# Each kind's query, and the parameters that it takes. A step keeps its first message's id, so it is found by delivery.
_KINDS = {
    "payload": ("SELECT payload FROM postbus.outbox WHERE message_id = $1", "id"),
    "result": ("SELECT result FROM postbus._tasks WHERE task_id = $1", "id"),
    "state": ("SELECT state FROM postbus._states WHERE agent = $1 AND key = $2", "agent key"),
    "reply": (f"SELECT reply FROM postbus.inbox WHERE {_OF_DELIVERY}", "message_id agent key"),
    "step": (
        f"""SELECT result FROM postbus._steps WHERE name = $4 AND delivery_id IN (
            SELECT delivery_id FROM postbus.inbox WHERE {_OF_DELIVERY}
            UNION ALL SELECT delivery_id FROM postbus._withdrawn WHERE {_OF_DELIVERY}
            UNION ALL SELECT id FROM postbus._deliveries WHERE task_id = $5 AND {_OF_DELIVERY})""",
        "message_id agent key name id",
    ),
    "arguments": ("SELECT arguments::text FROM postbus.approvals WHERE task_id = $1 AND signal = $2", "id name"),
    "traceback": (
        """SELECT coalesce(f.traceback, f.error) FROM postbus._failures f
        JOIN postbus._deliveries d ON d.id = f.delivery_id
        WHERE d.state = 'dead' AND d.message_id = $1 AND d.agent = $2 AND d.key = $3 ORDER BY f.id DESC""",
        "message_id agent key",
    ),
    "turn": (
        "SELECT text FROM postbus.transcripts WHERE task_id = $1 AND conversation = $2 AND position::text = $3",
        "id key name",
    ),
}


def _query(place: Mapping[str, str]) -> tuple[str, list[str]]:
    if place.get("kind") not in _KINDS:
        raise InvalidInput(f"The kind of value must be one of: {', '.join(_KINDS)}.")
    query, names = _KINDS[place["kind"]]
    return query, [checks.text(name, place.get(name, ""), 8 * checks.MAX_ID_BYTES) for name in names.split()]


async def start(db: Database, place: Mapping[str, str]) -> dict[str, Any]:
    query, arguments = _query(place)
    rows = await db.fetch(f"SELECT left(v, {SHOWN + 1}), octet_length(v) FROM ({query} LIMIT 1) q (v)", *arguments)
    text, size = rows[0] if rows else (None, None)
    return {"text": text and text[:SHOWN], "bytes": size, "is_cut": len(text or "") > SHOWN}


async def whole(db: Database, place: Mapping[str, str]) -> str | None:
    query, arguments = _query(place)
    text: str | None = await db.value(f"{query} LIMIT 1", *arguments, deadline=LONG_DEADLINE)
    return text
