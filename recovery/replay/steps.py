"""The part of a replay that decides which stored steps stand."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import InvalidInput

sql = Statements(__file__)

_NAMES_SHOWN = 50


async def drop_from(connection: Connection, ids: list[int], step: str) -> list[asyncpg.Record]:
    """Drops the step and the later ones, in those of the deliveries that have it."""
    names = [row["name"] for row in await connection.fetch(sql.step_names, ids, step, _NAMES_SHOWN + 1)]
    if ids and step not in names:
        listed = ", ".join(map(repr, names[:_NAMES_SHOWN])) + (" and more" if len(names) > _NAMES_SHOWN else "")
        has = f"Their steps are {listed}." if names else "They have no stored steps, so leave the step out."
        raise InvalidInput(f"None of the deliveries to replay has a step {step!r}. {has}")
    dropped = await connection.fetch(sql.drop_steps_from, ids, step)
    # The caller will send these requests afresh, and the callee must not work twice.
    if requests := [row["request"] for row in dropped if row["request"]]:
        await connection.execute(sql.withdraw_requests, ids, requests)
    return dropped


async def renew_asks(connection: Connection, ids: list[int], now: datetime) -> list[asyncpg.Record]:
    """Call this once the deliveries are ready. Returns the asks that were dropped instead."""
    dropped = await connection.fetch(sql.drop_withdrawn_asks, ids)
    await connection.execute(sql.renew_asks, ids, now)
    return dropped


async def reused(connection: Connection, ids: list[int]) -> dict[int, tuple[str, ...]]:
    return names_by_delivery(await connection.fetch(sql.reused_steps, ids))


def names_by_delivery(steps: Iterable[asyncpg.Record]) -> dict[int, tuple[str, ...]]:
    names = defaultdict(list)
    for step in sorted(steps, key=lambda step: step["position"]):
        names[step["delivery_id"]].append(step["name"])
    return {delivery_id: tuple(own) for delivery_id, own in names.items()}
