"""The doctor's checks of the schema and of what is in it."""

from collections.abc import AsyncIterator
from itertools import groupby

from postbus._db.statements import REVISION, Statements
from postbus.recovery._wording import command, counted, instant
from postbus.recovery.doctor.inspection import Inspection, Verdict, listed
from postbus.recovery.doctor.subscriptions import SubscriptionRecords

sql = Statements(__file__)


async def schema(inspection: Inspection) -> AsyncIterator[Verdict]:
    server = await inspection.server()
    if server["version"] < 15:
        yield Verdict("error", f"Postgres is version {server['version']}.", "Upgrade it to 15 or later.")
    found = (await inspection.fetch(sql.revision))[0]["max"] if server["has_schema"] else None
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


async def workers(inspection: Inspection) -> AsyncIterator[Verdict]:
    for agent, group in groupby(await inspection.fetch(sql.deliveries_without_worker), key=lambda row: row["agent"]):
        rows = list(group)
        deliveries = counted(sum(row["count"] for row in rows), "unfinished delivery")
        types = listed([row["type"] for row in rows])
        lack = "its running workers do not handle that" if rows[0]["is_hosted"] else "no worker runs it"
        start = command("worker", inspection.targets[0] if len(inspection.targets) == 1 else "MODULE:BUS")
        discard = command("discard", agent=agent, pending=True)
        yield Verdict(
            "error" if any(row["is_due"] for row in rows) else "warning",
            f"{agent} has {deliveries} of {types}, and {lack}.",
            f"Start a worker whose code handles it: {start}"
            + ("" if rows[0]["is_hosted"] else f"\nIf the agent is gone for good: {discard}"),
        )


async def subscriptions(inspection: Inspection) -> AsyncIterator[Verdict]:
    records = await SubscriptionRecords.read(inspection.fetch)
    code = {**records.newest_code(), **inspection.code}
    stale = [each for each in records.stale(code) if not each.kept]
    for agent, group in groupby(stale, key=lambda each: each.agent):
        is_given = agent in inspection.code
        yield Verdict(
            "warning",
            f"{'This code' if is_given else 'The newest code that a worker ran'} no longer declares "
            f"{listed(list(group))}. Such mail is still delivered.",
            f"Run: {command('unsubscribe', *(inspection.targets if is_given else ['MODULE:BUS']))}",
        )
    # While no worker runs at all, an agent's absence says nothing about it.
    if inspection.code or records.has_workers():
        for agent in records.unhosted():
            if agent not in inspection.code:
                where = "is not in this code, and " if inspection.code else ""
                yield Verdict(
                    "warning" if inspection.code else "note",
                    f"{agent} has subscriptions, but {where}no worker runs it.",
                    f"If it is gone for good, and not only stopped: {command('unsubscribe', agent=agent)}",
                )


async def unrouted(inspection: Inspection) -> AsyncIterator[Verdict]:
    if rows := await inspection.fetch(sql.unrouted_by_type):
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


async def dead_letters(inspection: Inspection) -> AsyncIterator[Verdict]:
    if rows := await inspection.fetch(sql.dead_letters_by_agent):
        agents = listed([f"{count:,} of {agent}" for agent, count in rows])
        yield Verdict(
            "warning",
            f"{counted(sum(count for _, count in rows), 'delivery')} failed for good: {agents}.",
            "The view postbus.dead_letters has the errors. Mend the cause, then run: postbus replay --failed",
        )


async def erasures(inspection: Inspection) -> AsyncIterator[Verdict]:
    for (tenant,) in await inspection.fetch(sql.tenants_being_erased):
        yield Verdict(
            "warning",
            f"The erase of tenant {tenant!r} has not finished. None of its work runs, and its publishes are refused.",
            f"Unless it is still running, run: {command('erase', tenant=tenant)}",
        )
