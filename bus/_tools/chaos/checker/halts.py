"""A cancel, a deadline or a failure reaches every descendant, leaves nothing behind, and bars later commits."""

from math import inf

from postbus._tools.chaos.checker.evidence import Evidence, Task
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("halts", "Nothing of a halted tree is left, or commits.", "descendants that a halt stopped")


def check(e: Evidence, result: Result) -> None:
    returns, cancels = e.lines_by("returned", "message_id"), e.lines_by("cancelled tree", "task_id")
    of_the_task = e.lines_by("noticed", "task_id"), e.lines_by("cancelled child", "task_id"), cancels
    for start, task in e.starts("Limb", "Order"):
        ancestors = e.ancestors(task)
        result.exercised += task.halted_by not in (None, task.id) and task.status in ("cancelled", "timed_out")
        _check_remains(e, result, task, ancestors)

        told = [line for lines in of_the_task for line in lines.get(task.id, [])]
        if told and not task.halted_by:
            result.add("lost", f"Task {task.id} was said to be stopped, and is not.")
        # A cancel from outside returns once it has reached the whole tree, but for what another halt is reaching.
        if ancestors and all(each.halted_by in (None, ancestors[-1].id) for each in ancestors):
            told += cancels.get(ancestors[-1].id, [])
        known_at = min((line["at"] for line in told), default=inf)
        # If a run returned earlier, the commit may be that run's.
        if start.id in e.handled and start.id in returns and all(line["at"] > known_at for line in returns[start.id]):
            result.add("duplicated", f"{start} committed, although its tree had been halted.")


def _check_remains(e: Evidence, result: Result, task: Task, ancestors: list[Task]) -> None:
    """`endings` names any delivery that is left."""
    if ancestors and ancestors[0].halted_by and not task.halted_by:
        result.add("lost", f"Task {task.id} was not stopped with its parent.")
    if any(e.crashed_out(message.id) for each in e.subtree(task) for message in e.by_task.get(each.id, [])):
        return
    if task.ending:
        result.add("stranded", f"Task {task.id} is still {task.ending}.")
    elif not task.has_ended:
        result.add("stranded", f"Task {task.id} is {task.status}.")
