"""The doctor's checks of the schema and of what is in it."""

from collections.abc import AsyncIterator
from itertools import groupby

from postbus._db.statements import REVISION
from postbus.recovery._wording import command, counted, instant
from postbus.recovery.doctor.checkup import Patient, Verdict, listed
from postbus.recovery.doctor.subscriptions import Evidence

# From the catalog, which every role may read.
_HAS_SCHEMA = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'postbus' AND tablename = 'alembic_version')"
_UNATTENDED = """
SELECT agent, type, count, is_due, EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles ? mail.agent) AS is_hosted
FROM (
    SELECT agent, type, count(*), min(run_at) <= postbus._now() AS is_due FROM postbus._deliveries
    WHERE state NOT IN ('dead', 'paused') GROUP BY agent, type
) mail
WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> mail.agent ?| ARRAY[mail.type, '*'])
ORDER BY agent, type
"""
_UNROUTED = """
SELECT type, count(*), count(DISTINCT topic) AS topics, min(topic) AS topic,
    (SELECT published_at FROM postbus.outbox WHERE position = min(u.position)) AS since
FROM postbus._unrouted u GROUP BY type ORDER BY count(*) DESC, type
"""
_DEAD = "SELECT agent, count(*) FROM postbus._deliveries WHERE state = 'dead' GROUP BY agent ORDER BY 2 DESC, 1"


async def schema(patient: Patient) -> AsyncIterator[Verdict]:
    version = await patient.value("SELECT current_setting('server_version_num')::int / 10000")
    if version < 15:
        yield Verdict("error", f"Postgres is version {version}.", "Upgrade it to 15 or later.")
    found = None
    if await patient.value(_HAS_SCHEMA):
        found = await patient.value("SELECT max(version_num) FROM postbus.alembic_version")
    if found is None:
        yield Verdict("error", "The database has no Postbus schema.", "Run: postbus migrate")
    elif found < REVISION:
        yield Verdict("error", f"The schema is at revision {found}, and this needs {REVISION}.", "Run: postbus migrate")
    elif found > REVISION:
        yield Verdict(
            "error",
            f"The schema is at revision {found}, which is newer than this Postbus ({REVISION}).",
            "Upgrade Postbus here.",
        )


async def workers(patient: Patient) -> AsyncIterator[Verdict]:
    for agent, group in groupby(await patient.fetch(_UNATTENDED), key=lambda row: row["agent"]):
        rows = list(group)
        mail = f"{counted(sum(row['count'] for row in rows), 'unfinished delivery')}"
        types = listed([row["type"] for row in rows])
        lack = "its running workers do not handle that" if rows[0]["is_hosted"] else "no worker runs it"
        start = command("worker", patient.targets[0] if len(patient.targets) == 1 else "MODULE:BUS")
        discard = command("discard", agent=agent, pending=True)
        yield Verdict(
            "error" if any(row["is_due"] for row in rows) else "warning",
            f"{agent} has {mail} of {types}, and {lack}.",
            f"Start a worker whose code handles it: {start}"
            + ("" if rows[0]["is_hosted"] else f"\nIf the agent is gone for good: {discard}"),
        )


async def subscriptions(patient: Patient) -> AsyncIterator[Verdict]:
    evidence = await Evidence.read(patient.fetch)
    code = {**evidence.newest_code(), **patient.code}
    stale = [each for each in evidence.stale(code) if not each.kept]
    for agent, group in groupby(stale, key=lambda each: each.agent):
        is_given = agent in patient.code
        yield Verdict(
            "warning",
            f"{'This code' if is_given else 'The newest code that a worker ran'} no longer declares "
            f"{listed(list(group))}. Such mail is still delivered.",
            f"Run: {command('unsubscribe', *(patient.targets if is_given else ['MODULE:BUS']))}",
        )
    # While no worker runs at all, an agent's absence says nothing about it.
    if patient.code or evidence.has_workers():
        for agent in evidence.unhosted():
            if agent not in patient.code:
                where = "is not in this code, and " if patient.code else ""
                yield Verdict(
                    "warning" if patient.code else "note",
                    f"{agent} has subscriptions, but {where}no worker runs it.",
                    f"If it is gone for good, and not only stopped: {command('unsubscribe', agent=agent)}",
                )


async def unrouted(patient: Patient) -> AsyncIterator[Verdict]:
    if rows := await patient.fetch(_UNROUTED):
        kinds = [
            f"{row['count']:,} of {row['type']} on {row['topic']}{' and other topics' * (row['topics'] > 1)}"
            for row in rows
        ]
        oldest = min((row["since"] for row in rows if row["since"]), default=None)
        yield Verdict(
            "warning",
            f"Nobody subscribes to {counted(sum(row['count'] for row in rows), 'message')}"
            f"{f', the first from {instant(oldest)}' if oldest else ''}: {listed(kinds)}.",
            "Start an agent that handles them, and it gets them. The view postbus.unrouted lists them.\n"
            "If nobody ever will: postbus prune --older-than 30d --unrouted",
        )


async def dead_letters(patient: Patient) -> AsyncIterator[Verdict]:
    if rows := await patient.fetch(_DEAD):
        agents = listed([f"{count:,} of {agent}" for agent, count in rows])
        yield Verdict(
            "warning",
            f"{counted(sum(count for _, count in rows), 'delivery')} failed for good: {agents}.",
            "The view postbus.dead_letters has the errors. Mend the cause, then run: postbus replay --failed",
        )
