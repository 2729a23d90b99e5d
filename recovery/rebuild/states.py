"""Reads and replaces agents' state, beside live workers."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from types import EllipsisType
from typing import Any

from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.declaration import Declaration
from postbus._model.errors import InvalidInput, NotFound, Reject
from postbus._operations import audit

sql = Statements(__file__)

_BATCH = 1000  # each key takes a mailbox lock
_RECORDED = 20


def require_state(declaration: Declaration) -> None:
    if not declaration.has_state:
        raise InvalidInput(f"{declaration.name} has no state. Name an agent that is declared as Agent[Model].")


async def replace_states(
    connection: Connection, agent: str, tenant: str, states: dict[str, str], ordinal: int | None = None
) -> None:
    await connection.execute(sql.replace_states, agent, tenant, list(states), list(states.values()), ordinal)


async def agents_with_state(db: Database) -> list[str]:
    return [name for (name,) in await db.fetch(sql.agents_with_state)]


async def tenants_with_state(db: Database, agent: str, most: int | None = None) -> list[str]:
    return [name for (name,) in await db.fetch(sql.tenants_with_state, agent, most, deadline=LONG_DEADLINE)]


async def meant_tenant(db: Database, agent: str, tenant: str | EllipsisType | None) -> str:
    """One that is left out stands for none, but only while that cannot be a slip."""
    if tenant is not ...:
        return checks.tenant(tenant)
    if await tenants_with_state(db, agent, 1):
        raise InvalidInput(
            f"{agent} has states for tenants. Pass tenant= to say whose you mean, or tenant=None for those of none."
        )
    return ""


async def export_state(db: Database, agent: str, tenant: str, keys: list[str] | None = None) -> dict[str, Any]:
    if agent not in (known := await agents_with_state(db)):
        raise NotFound(f"No agent with state is named {agent!r}. There are: {', '.join(known) or 'none'}.")
    if keys is None:
        rows = await db.fetch(sql.all_states, agent, tenant, deadline=LONG_DEADLINE)
    else:
        rows = await db.fetch(sql.states_of_keys, agent, tenant, keys, deadline=LONG_DEADLINE)
    return {row["key"]: json.loads(row["state"]) for row in rows if row["state"] is not None}


async def import_states(db: Database, agents: Iterable[tuple[Declaration, str, Mapping[str, Any]]]) -> None:
    """Takes each agent with a tenant and its states. Checks every value before writing any."""
    checked = [(declaration.name, tenant, _checked(declaration, states)) for declaration, tenant, states in agents]
    for agent, tenant, states in checked:
        for start in range(0, len(states), _BATCH):
            batch = dict(states[start : start + _BATCH])
            await db.transact(partial(_import, agent=agent, tenant=tenant, states=batch))


async def _import(connection: Connection, agent: str, tenant: str, states: dict[str, str]) -> None:
    await replace_states(connection, agent, tenant, states)
    details = {"agent": agent, "tenant": tenant or None, "states": len(states), "keys": list(states)[:_RECORDED]}
    await audit.record(connection, "state imported", {None: details})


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
