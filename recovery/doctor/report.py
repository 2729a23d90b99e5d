"""Runs the doctor's checks. A check that cannot run says why, and stops no other."""

from collections.abc import AsyncIterator, Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

import asyncpg

from postbus._db.dsn import Dsn
from postbus._model.errors import DatabaseUnavailable
from postbus.recovery.doctor import bus_checks as bus
from postbus.recovery.doctor import server_checks as server
from postbus.recovery.doctor.inspection import Inspection, Verdict
from postbus.recovery.doctor.subscriptions import Code


class _Check(NamedTuple):
    function: Callable[[Inspection], AsyncIterator[Verdict]]
    when_ok: str
    needs_schema: bool = False


_CHECKS = (
    _Check(bus.schema, "The schema is up to date."),
    _Check(server.durability, "Commits reach the disk."),
    _Check(server.pooler, "The connection leads straight to Postgres."),
    _Check(bus.workers, "Every agent with mail has a worker.", needs_schema=True),
    _Check(bus.subscriptions, "No subscription is known to be stale.", needs_schema=True),
    _Check(bus.unrouted, "No message lacks a subscriber.", needs_schema=True),
    _Check(bus.dead_letters, "There are no dead letters.", needs_schema=True),
    _Check(bus.erasures, "No erase is unfinished.", needs_schema=True),
    _Check(server.transactions, "No transaction is old."),
    _Check(server.bloat, "Vacuum keeps up."),
)


async def examine(dsn: Dsn, targets: Sequence[str], code: Code, transaction_age: timedelta) -> dict[str, list[Verdict]]:
    """Returns the verdicts of each check, by its name, and changes nothing."""
    try:
        inspection = Inspection(dsn, await dsn.connect(), targets, code, transaction_age)
    except DatabaseUnavailable as error:
        text, _, remedy = str(error).rpartition(" Check that ")
        return {"connection": [Verdict("error", text, f"Check that {remedy}")]}
    found: dict[str, list[Verdict]] = {}
    try:
        for check in _CHECKS:
            if check.needs_schema and any(verdict.level == "error" for verdict in found["schema"]):
                verdicts = [Verdict("skipped", "It needs the current schema.", found["schema"][-1].remedy)]
            else:
                verdicts = await _run(check, inspection)
            found[check.function.__name__] = verdicts
    finally:
        inspection.connection.terminate()
    return found


async def _run(check: _Check, inspection: Inspection) -> list[Verdict]:
    try:
        return [verdict async for verdict in check.function(inspection)] or [Verdict("ok", check.when_ok)]
    except asyncpg.InsufficientPrivilegeError as error:
        remedy = "As the schema's owner, run: SELECT postbus.grant_access('ROLE', 'reader')"
        return [Verdict("skipped", f"This role may not look: {error}.", remedy)]
    except (asyncpg.UndefinedTableError, asyncpg.UndefinedColumnError, asyncpg.UndefinedFunctionError) as error:
        return [Verdict("error", f"Part of the schema is missing: {error}.", "Restore it from a backup.")]
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError, DatabaseUnavailable) as error:
        reason = str(error) or "Postgres gave no answer in time"
        return [Verdict("error", f"The check failed: {reason}.", "Look at the server's log and load, and try again.")]
