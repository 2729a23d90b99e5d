"""Says why a task has not completed. This module gathers and ranks the others' findings."""

from collections import Counter
from functools import partial

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import no_such_task
from postbus._operations import ownership
from postbus.recovery._results import Explanation, Finding
from postbus.recovery._wording import command, counted, excerpt, instant
from postbus.recovery.explain.dead import DeadLetters, settled_as_not_done, unknown_in_withdrawn
from postbus.recovery.explain.effects import stored_undos
from postbus.recovery.explain.endings import ending
from postbus.recovery.explain.pauses import deadlines_and_pauses
from postbus.recovery.explain.pending import pending_deliveries
from postbus.recovery.explain.relatives import causes_below, open_children
from postbus.recovery.explain.undoing import left_done, undoing
from postbus.recovery.explain.unrouted import unrouted_messages

sql = Statements(__file__)

_MOST_OF_A_KIND = 10
# What needs a person comes before what only needs time.
_ORDER = (
    *("completed", "cancelled", "timed_out", "failed", "undo", "overdue", "paused", "loop", "price", "budget"),
    *("outcome_unknown", "diverged", "dead_letter", "unrouted", "dropped", "worker_lost", "no_worker"),
    *("signal", "idle", "not_done"),
    *("clean_up", "join", "children", "mailbox", "concurrency", "rate", "retry", "reply", "timer", "delay"),
    *("running", "queued"),
)


async def explain(db: Database, task_id: str, tenant: str | None = None) -> Explanation:
    """To a `tenant`, another's task is missing, and neither workers nor the bus's subscriptions are named."""
    await ownership.require_task(db, task_id, tenant)
    task_id = checks.text("The task id", task_id)
    return await db.in_snapshot(partial(_explain, task_id=task_id, for_tenant=tenant is not None))


async def _explain(connection: Connection, task_id: str, for_tenant: bool) -> Explanation:
    await connection.execute(sql.use_indexes)
    task = await _task(connection, task_id)

    async def findings_of(other_id: str) -> list[Finding]:
        return await _own_findings(connection, await _task(connection, other_id), for_tenant)

    findings = await _own_findings(connection, task, for_tenant)
    if task["outcome"]:
        findings.append(await ending(connection, task, findings))
    if not any(finding.kind == "join" for finding in findings):
        findings += await open_children(connection, task)
    findings += await causes_below(connection, task_id, findings, findings_of)
    if task["outcome"] not in (None, "completed"):
        findings += await left_done(connection, task)
    return Explanation(task_id=task_id, status=task["status"], findings=_ranked(findings, task_id))


async def _task(connection: Connection, task_id: str) -> asyncpg.Record:
    if (task := await connection.fetchrow(sql.task, task_id)) is None:
        raise no_such_task(task_id)
    return task


async def _own_findings(connection: Connection, task: asyncpg.Record, for_tenant: bool) -> list[Finding]:
    task_id = task["task_id"]
    findings = await unknown_in_withdrawn(connection, task) + await settled_as_not_done(connection, task_id)
    findings += (await DeadLetters.read(connection, task_id=task_id)).findings()
    findings += await unrouted_messages(connection, task, for_tenant)
    if task["outcome"] != "cancelled":
        findings += [_dropped(row, task) for row in await connection.fetch(sql.drops, task_id)]
    findings += await pending_deliveries(connection, task, for_tenant)
    findings += await deadlines_and_pauses(connection, task)
    findings += await undoing(connection, task)
    if task["status"] == "stalled":
        findings += await _idle(connection, task)
    return findings


def _ranked(findings: list[Finding], task_id: str) -> tuple[Finding, ...]:
    totals = Counter(finding.kind for finding in findings)
    ranked = []
    for kind in sorted(totals, key=_ORDER.index):
        ranked += [finding for finding in findings if finding.kind == kind][:_MOST_OF_A_KIND]
        if (more := totals[kind] - _MOST_OF_A_KIND) > 0:
            ranked.append(
                Finding(kind=kind, text=f"And {more:,} more like these.", commands=(command("show", task_id),))
            )
    return tuple(ranked)


async def _idle(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    task_id = task["task_id"]
    cancel = command("cancel", task_id)
    discarded = await connection.fetchval(sql.count_discarded, task_id)
    text = "Nothing is left to run, and no handler called ctx.complete or ctx.fail."
    text += f" Someone discarded {counted(discarded, 'delivery')}." if discarded else ""
    if undos := await connection.fetch(sql.stored_undos, task_id):
        text += f"\n{stored_undos(undos)}"
    if task["parent_id"] and await connection.fetchval(sql.has_handled_start_without_recipient, task_id):
        text += (
            "\nIt was started without to=, so its handler's return did not complete it. Pass to= to ctx.start, or call "
            "ctx.complete. A join waits for it until it ends, and takes a cancel for a failure."
        )
    order = -1 if undos and discarded else 1  # someone has given the job up, which leaves the undo to do
    findings = [
        Finding(
            kind="idle",
            text=f"{text}\n{row['agent']} (key {row['key']!r}) has been idle since {instant(row['handled_at'])}, "
            f"in this state:\n{excerpt(row['state'] or 'null')}\nIt takes {', '.join(sorted(row['types']))}. "
            "Send it what it lacks, or end the task:",
            commands=(command("publish", "TYPE", "JSON", to=row["agent"], key=row["key"], task=task_id), cancel)[
                ::order
            ],
        )
        for row in await connection.fetch(sql.states_of_task, task_id)
    ]
    publish = command("publish", "TYPE", "JSON", task=task_id)
    return findings or [
        Finding(kind="idle", text=f"{text} Publish what it lacks, or end it:", commands=(publish, cancel)[::order])
    ]


def _dropped(row: asyncpg.Record, task: asyncpg.Record) -> Finding:
    """Explains the messages or replies that an intervention dropped."""
    agents = ", ".join(agent for agent in row["agents"] if agent != "*")
    subject = f"{row['type']} {row['message_id']!r}"
    subject = (
        f"The reply of {agents} to {subject}" if row["what"] == "reply" else subject + (agents and f" for {agents}")
    )
    alike = f"({row['count']:,} alike) " if row["count"] > 1 else ""
    text = f"{alike}{subject} was dropped by an intervention:\n{excerpt(row['reason'].removeprefix('dropped by '))}\n"
    show = command("show", task["task_id"])
    if task["outcome"] or row["what"] == "reply":
        return Finding(kind="dropped", text=f"{text}A drop is final. To see where it was:", commands=(show,))
    publish = command("publish", row["type"], "JSON", task=task["task_id"])
    text += "A drop is final. If the task needs it, publish one in its place:"
    return Finding(kind="dropped", text=text, commands=(publish, show))
