"""Compares what publishers and handlers were told with what is stored.

Of Postbus it imports only the statement loader, so that a mistake in the engine or the workload cannot hide itself.
"""

from pathlib import Path
from typing import Any

from postbus._tools.chaos.checker import deliveries, mailboxes, publishes, steps
from postbus._tools.chaos.checker.evidence import Evidence, gather
from postbus._tools.chaos.checker.verdict import Verdict

__all__ = ["Verdict", "check"]


async def check(connection: Any, journals: Path) -> Verdict:
    """`connection` is an asyncpg connection to the scratch database, in which all work has ended."""
    evidence = await gather(connection, journals)
    verdict = Verdict(_work(evidence))
    for rules in (publishes, deliveries, mailboxes, steps):
        rules.check(evidence, verdict)
    return verdict


def _work(e: Evidence) -> dict[str, int]:
    outcomes = [publish.outcome for publish in e.publishes.values()]
    crashes = sum(failure.crashed for failures in e.failures.values() for failure in failures)
    return {
        "publishes": outcomes.count("committed"),
        "publishes_rolled_back": outcomes.count("rolled back"),
        "publishes_in_doubt": outcomes.count("unknown"),
        "messages": len(e.messages),
        "deliveries_handled": len(e.inbox),
        "sql_rows": sum(map(len, e.entries.values())) + e.receipts.total(),
        "tasks_completed": sum(task.status == "completed" for task in e.tasks.values()),
        "steps_stored": len(e.steps),
        "asks_answered": sum(row.reply is not None for row in e.inbox),
        "timers_fired": e.timers,
        "failed_attempts": sum(map(len, e.failures.values())) - crashes,
        "runs_cut_short": crashes,
        "dead_letters": len(e.dead),
        "dead_after_five_crashes": sum(map(e.crashed_out, e.dead)),
    }
