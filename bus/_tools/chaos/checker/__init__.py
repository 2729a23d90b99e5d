"""Compares what publishers and handlers were told with what is stored: one module for each promise.

Of Postbus it imports only the statement loader, so that a mistake in the engine or the workload cannot hide itself.
"""

from pathlib import Path
from typing import Any

from postbus._tools.chaos.checker import (
    attempts,
    cancels,
    cleanup,
    effects,
    endings,
    fencing,
    halts,
    joins,
    notices,
    once,
    order,
    publishing,
    retracing,
    signals,
    spending,
    steps,
    undo,
    values,
)
from postbus._tools.chaos.checker.evidence import Evidence, gather
from postbus._tools.chaos.checker.verdict import Result, Verdict

__all__ = ["Result", "Verdict", "check"]

# Each has a `PROMISE`, and a `check` that adds findings and counts how often the promise was exercised.
_RULES = (
    publishing,
    effects,
    order,
    fencing,
    endings,
    values,
    retracing,
    steps,
    once,
    signals,
    cancels,
    joins,
    spending,
    halts,
    notices,
    cleanup,
    undo,
    attempts,
)


async def check(connection: Any, journals: Path) -> Verdict:
    """`connection` is an asyncpg connection to the scratch database, in which all work has ended."""
    evidence = await gather(connection, journals)
    verdict = Verdict(_work(evidence), {})
    for rules in _RULES:
        verdict.results[rules.PROMISE.name] = result = Result(rules.PROMISE)
        rules.check(evidence, result)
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
        "plain_deliveries": sum(note.id in e.handled for note in e.of_type("Note")),
        "sql_rows": sum(map(len, e.entries.values())) + e.receipts.total(),
        "tasks_completed": sum(task.status == "completed" for task in e.tasks.values()),
        "tasks_cancelled": sum(task.status == "cancelled" for task in e.tasks.values()),
        "tasks_timed_out": sum(task.status == "timed_out" for task in e.tasks.values()),
        "child_tasks": sum(task.parent_id is not None for task in e.tasks.values()),
        "steps_stored": len(e.steps),
        "asks_answered": sum(row.reply is not None for row in e.inbox),
        "timers_fired": e.timers,
        "failed_attempts": sum(map(len, e.failures.values())) - crashes,
        "runs_cut_short": crashes,
        "dead_letters": len(e.dead),
        "dead_after_five_crashes": sum(map(e.crashed_out, e.dead)),
        "dead_with_outcome_unknown": len(e.unknown_outcomes & e.dead.keys()),
    }
