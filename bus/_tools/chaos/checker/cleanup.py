"""A handler that rented a machine gives it back in `finally`, however its task ends, and not while it still works."""

from postbus._tools.chaos.checker.evidence import Evidence
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("cleanup", "A step in `finally` runs when its task is halted.", "machines given back after a halt")


def check(e: Evidence, result: Result) -> None:
    returns, acts = e.lines_by("gave back", "task_id"), e.lines_by("acted", "task_id")
    for start, task in e.starts("Limb", "Order"):
        machine, lines = e.steps.get((start.id, "rent")), returns.get(task.id, [])
        is_back = (start.id, "give back") in e.steps and bool(lines)
        result.exercised += is_back and start.id in e.withdrawn
        # A dead letter does not run again to clean up.
        is_over = start.id in e.handled or (start.id in e.withdrawn and not e.had_five_crashes(start.id))
        if machine and is_over and not is_back:
            result.add("lost", f"Task {task.id} is {task.status}, and never gave its machine back.")
        for line in lines:
            if line["machine"] != machine:
                result.add("diverged", f"Task {task.id} gave back a machine other than the one that is stored.")
            if any(act["called_at"] > line["at"] for act in acts.get(task.id, [])):
                result.add("out_of_order", f"Task {task.id} went on to a step after it gave its machine back.")
