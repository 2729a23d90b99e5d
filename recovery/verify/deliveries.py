"""Tries a bus's code on each unfinished delivery of its agents, a page at a time."""

import asyncio
import sys
from typing import Literal, TypeAlias

import asyncpg
from sqlalchemy.ext.asyncio import AsyncEngine

from postbus._db.alchemy import make_engine
from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.statements import Statements
from postbus._engine.retrace import sites, trail
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.record import Record
from postbus._engine.steps import summary
from postbus._model.declaration import Declaration
from postbus._model.errors import Reject
from postbus._model.rows import Claimed
from postbus.recovery._results import Doubt, Skipped, Verification
from postbus.recovery.verify.trial import Trial

sql = Statements(__file__)

_PAGE = 100
_AT_ONCE = 20

_Outcome: TypeAlias = tuple[Literal["stops", "unsure"], str] | None


async def verify(db: Database, agents: dict[str, Declaration], version: str) -> Verification:
    """It only reads. Deliveries that are made meanwhile are left out, so that it ends on a busy bus."""
    last, names = await db.value(sql.last_delivery), list(agents)
    counts = await db.fetch(sql.counts_by_agent, deadline=LONG_DEADLINE)
    engine = make_engine(db.dsn, _AT_ONCE)
    verifier = _Verifier(db, engine, agents, version)
    found: dict[str, list[Doubt]] = {"stops": [], "unsure": []}
    checked = after = 0
    try:
        while rows := await db.fetch(sql.unfinished_deliveries, names, after, last, _PAGE, deadline=LONG_DEADLINE):
            for row, outcome in zip(rows, await asyncio.gather(*map(verifier.check, rows)), strict=True):
                if outcome:
                    address = {name: row[name] for name in ("message_id", "task_id", "agent", "key", "type")}
                    found[outcome[0]].append(Doubt(**address, is_dead=row["is_dead"], reason=sys.intern(outcome[1])))
            checked, after = checked + len(rows), rows[-1]["id"]
    finally:
        await engine.dispose()
    skipped = tuple(_skipped(row) for row in counts if row["agent"] not in agents)
    return Verification(
        version=version, checked=checked, stops=tuple(found["stops"]), unsure=tuple(found["unsure"]), skipped=skipped
    )


def _skipped(row: asyncpg.Record) -> Skipped:
    reason = "This bus has no such agent. If you removed it, let its deliveries finish first, or discard them."
    if row["takes_any_type"]:
        reason = "It runs outside a bus, as AutoGen's agents do, and cannot be run on stored steps alone."
    return Skipped(agent=row["agent"], deliveries=row["count"], reason=reason)


class _Verifier:
    def __init__(self, db: Database, engine: AsyncEngine, agents: dict[str, Declaration], version: str) -> None:
        self._db = db
        self._engine = engine
        self._agents = agents
        self._version = version
        self._per = {name: each.registration().per for name, each in agents.items()}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def check(self, row: asyncpg.Record) -> _Outcome:
        agent, declaration = row["agent"], self._agents[row["agent"]]
        if row["type"] not in declaration.routing.types:
            return "stops", (
                f"{agent} has no handler for {row['type']}, so no worker would take it. "
                "Keep the handler until its deliveries have finished, or discard them."
            )
        if row["per"] != self._per[agent] and not row["is_dead"]:
            return "stops", (
                f"{agent} gains or loses state, or changes per=, so a worker would refuse to start. "
                "Let its deliveries finish first, or give it a new name."
            )
        try:
            if row["payload"] is None:
                raise Reject("The message is gone from postbus.outbox. Discard its delivery.")
            declaration.decode_message(row["type"], row["payload"], row["untyped"])
            if declaration.has_state:
                declaration.decode_state(row["state"])
        except Exception as error:
            return "stops", summary(error)
        if not row["entries"]:  # there is nothing to retrace, so the handler need not run
            return None
        async with self._slots:
            return await self._rerun(declaration, row)

    async def _rerun(self, declaration: Declaration, row: asyncpg.Record) -> _Outcome:
        claim = Claimed._make(row.get(name) for name in Claimed._fields)
        entries = list(map(Entry.of, row["entries"]))
        if not (claim.stopping or row["is_dead"]) and (refusal := trail.cleaned_up(entries)):
            return "stops", summary(refusal)
        # A trial is never cancelled, so it does not come to a clean-up.
        record = Record(self._version, (entry for entry in entries if not sites.follows_a_halt(entry.site)))
        trial = Trial(self._agents, self._db, self._engine, claim, record, row["now"])
        try:
            message, dropped = await declaration.receive(claim, row["payload"])
            if dropped:
                return "stops", f"In the middle of its work, the message would be {dropped}"
            handler = declaration.routing.matching_handler(message, claim.topic)
        except Exception as error:
            return "stops", summary(error)
        await trial.run(handler, message, row["state"])
        if trial.stop:
            return "stops", summary(trial.stop)
        if trial.error and not _failed_so_before(trial, row["last_error"]):
            return "stops", f"The handler would raise {summary(trial.error)[:2000]}\nMake it accept its stored steps."
        return ("unsure", blind_spot) if (blind_spot := trial.blind_spot) else None


def _failed_so_before(trial: Trial, last_error: str | None) -> bool:
    """A delivery that retraces its steps and then fails as it last did is no reason against a deploy."""
    error = trial.error
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    is_alike = error is not None and summary(error).partition(":")[0] == (last_error or "").partition(":")[0]
    return is_alike and not any(entry.has_outcome for entry in trial.ahead)
