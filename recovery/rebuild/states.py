"""Reads and replaces agents' state, beside live workers."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._model import checks
from postbus._model.declaration import Declaration
from postbus._model.errors import InvalidInput, NotFound, Reject

_BATCH = 1000  # each key takes a mailbox lock
_LOCK = "SELECT postbus._lock_mailboxes(array(SELECT postbus._mailbox($1, key) FROM unnest($2::text[]) key))"
# A handler that is running has loaded the old state. Its commit is refused, and it runs again.
_REPLACE = """
WITH stale AS (UPDATE postbus._deliveries SET stale = true WHERE agent = $1 AND key = ANY ($2) AND held)
INSERT INTO postbus._states AS old (updated_at, ordinal, agent, key, state)
SELECT postbus._now(), coalesce($4::bigint, 0), $1, * FROM unnest($2::text[], $3::text[])
ON CONFLICT (agent, key) DO UPDATE SET state = excluded.state, updated_at = excluded.updated_at,
    ordinal = coalesce($4, old.ordinal)
"""


def require_state(declaration: Declaration) -> None:
    if not declaration.has_state:
        raise InvalidInput(f"{declaration.name} has no state. Name an agent that is declared as Agent[Model].")


async def lock_mailboxes(connection: Connection, agent: str, keys: list[str]) -> None:
    """Until the transaction ends, no handler of these keys starts or commits."""
    await connection.execute(_LOCK, agent, keys)


async def replace_states(
    connection: Connection, agent: str, states: dict[str, str], ordinal: int | None = None
) -> None:
    await lock_mailboxes(connection, agent, list(states))
    await connection.execute(_REPLACE, agent, list(states), list(states.values()), ordinal)


async def agents_with_state(db: Database) -> list[str]:
    return [name for (name,) in await db.fetch("SELECT name FROM postbus._agents WHERE per IS NOT NULL ORDER BY 1")]


async def export_state(db: Database, agent: str, keys: list[str] | None = None) -> dict[str, Any]:
    if agent not in (known := await agents_with_state(db)):
        raise NotFound(f"No agent with state is named {agent!r}. There are: {', '.join(known) or 'none'}.")
    rows = await db.fetch(
        "SELECT key, state FROM postbus._states WHERE agent = $1 AND state IS NOT NULL "
        f"AND {'$2::text[] IS NULL' if keys is None else 'key = ANY ($2)'} ORDER BY key",
        agent,
        keys,
        deadline=LONG_DEADLINE,
    )
    return {key: json.loads(state) for key, state in rows}


async def import_states(db: Database, agents: Iterable[tuple[Declaration, Mapping[str, Any]]]) -> None:
    """Checks every value before it writes any."""
    checked = [(declaration.name, _checked(declaration, states)) for declaration, states in agents]
    for agent, states in checked:
        for start in range(0, len(states), _BATCH):
            await db.transact(partial(replace_states, agent=agent, states=dict(states[start : start + _BATCH])))


def _checked(declaration: Declaration, states: Mapping[str, Any]) -> list[tuple[str, str]]:
    require_state(declaration)
    if not isinstance(states, Mapping):
        raise InvalidInput(f"The states of {declaration.name} must be an object that maps each key to its state.")
    checked = []
    for key, state in states.items():
        try:
            value, others = declaration.decode_state(json.dumps(state))
        except (Reject, TypeError) as error:
            raise InvalidInput(
                f"Nothing was imported: the state of {declaration.name} for the key {key!r} does not fit its model: "
                f"{error.__cause__ or error}. Correct it; it must be plain JSON, as an export gives it."
            ) from None
        checked.append((checks.text("key", key), declaration.encode_state(value, others)))
    return checked
