"""A join gives the outcomes that its tasks have, the same in every run, neither early nor never."""

from math import inf

from postbus._tools.chaos.checker.evidence import Evidence, Line, Message, Task
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("joins", "A join wakes, with exactly its children's outcomes.", "joins that returned")


def check(e: Evidence, result: Result) -> None:
    began, returned = e.lines_by("joining", "task_id"), e.lines_by("joined", "task_id")
    for limb, task in e.starts("Limb"):
        if lines := returned.get(task.id):
            result.exercised += 1
            if any(line[part] != lines[0][part] for line in lines for part in ("results", "failures", "pending")):
                result.add("diverged", f"The join of task {task.id} gave different outcomes in two runs.")
            first = min(lines, key=lambda line: line["at"])
            _check_outcomes(e, result, limb, task, first)
            _check_moment(result, limb, first, min(line["at"] for line in began[task.id]))
    for task_id in sorted(e.waiting_joins):
        if all(child.has_ended for child in e.children.get(task_id, [])):
            result.add("stranded", f"The join of task {task_id} is asleep, and all its children have ended.")


def _check_outcomes(e: Evidence, result: Result, limb: Message, task: Task, line: Line) -> None:
    named = sorted([*line["results"], *line["failures"], *line["pending"]])
    children = {child.id: child for child in e.children.get(task.id, [])}
    if not named == sorted(children) == sorted(child["label"] for child in limb.payload["children"]):
        result.add("lost", f"The join of task {task.id} told of {named}, and its children are {sorted(children)}.")
        return
    given = {child: ("completed", value) for child, value in line["results"].items()}
    given |= {child: (status, None) for child, status in line["failures"].items()}
    for child, outcome in given.items():
        stored = children[child].status, children[child].result
        # A child with only a dead letter counts as failed, and may be halted later.
        if outcome != stored and not (outcome[0] == "failed" and e.had_five_crashes(f"postbus.start:{child}")):
            result.add("lost", f"The join of task {task.id} gave {outcome} for {child}, which has {stored}.")


def _check_moment(result: Result, limb: Message, line: Line, began_at: int) -> None:
    has_enough = not line["pending"] or len(line["results"]) >= (limb.payload["at_least"] or inf)
    # Half of the time-out is left as a margin between the clocks.
    if not has_enough and line["at"] < began_at + (limb.payload["timeout"] or inf) * 1e9 / 2:
        result.add("lost", f"The join of task {limb.task_id} returned early, without {line['pending']}.")
