"""Each step that began in an order that did not complete is undone once: the last first, and children's before all.

A step may be undone that never began, since its undo is stored first.
"""

from itertools import pairwise

from postbus._tools.chaos.checker.evidence import Evidence, Line, Message, Task
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("undo", "What began is undone once, the last first.", "steps that began and were undone")


def check(e: Evidence, result: Result) -> None:
    acts, undoings = e.lines_by("acted", "task_id"), e.lines_by("undoing", "task_id")
    for order, task in e.starts("Order"):
        _check_counts(e, result, task, acts.get(task.id, []))
        _check_order(e, result, task)
        for line in undoings.get(task.id, []):
            _check_told(e, result, order, line, acts.get(task.id, []))
        # A worker that is frozen just before the function calls it late, so the call of ctx.step is what counts.
        for act in acts.get(task.id, []):
            if any(line["at"] < act["called_at"] for line in undoings.get(task.id, [])):
                result.add("out_of_order", f"Step {act['step']} of task {task.id} began after an undo.")


def _undos(e: Evidence, *tasks: Task) -> list[Message]:
    """Those of each task are in the order in which they are owed."""
    undos = [message for task in tasks for message in e.by_task.get(task.id, []) if message.type == "TakeBack"]
    return sorted(undos, key=lambda undo: -undo.payload["number"])


def _check_counts(e: Evidence, result: Result, task: Task, acts: list[Line]) -> None:
    undone, began = [undo.payload["step"] for undo in _undos(e, task)], {act["step"] for act in acts}
    is_owed = task.has_ended and task.status != "completed"
    is_held = any(e.crashed_out(undo.id) for undo in _undos(e, *e.subtree(task)))
    for step in sorted({*began, *undone}):
        what = f"Undos of step {step} of task {task.id} ({task.status})"
        result.count(what, undone.count(step), int(is_owed and step in began and not is_held), at_most=int(is_owed))
    for undo in _undos(e, task):
        result.exercised += undo.id in e.handled and undo.payload["step"] in began
        if undo.id in e.withdrawn:
            result.add("lost", f"The undo of step {undo.payload['step']} of task {task.id} was withdrawn.")


def _check_told(e: Evidence, result: Result, order: Message, line: Line, acts: list[Line]) -> None:
    """What `ctx.undoing` gave the handler of an undo."""
    if (undo := e.messages.get(line["message_id"])) is None:
        result.add("lost", f"Undo {line['message_id']} ran, and is not stored.")
        return
    step, told = undo.payload["step"], line["told"] or {}
    stored = e.steps.get((order.id, step))
    owed = {"name": step, "status": "done" if stored else "unknown", "result": stored}
    if keys := [act["key"] for act in acts if act["step"] == step]:
        owed["idempotency_key"] = keys[0]
    if not owed.items() <= told.items():
        result.add("lost", f"{undo} was told {told} of its step, and was owed {owed}.")


def _check_order(e: Evidence, result: Result, task: Task) -> None:
    def follows(undo: Message, before: Message) -> bool:
        return any(row.handled_at <= undo.published_at for row in e.handled.get(before.id, []))

    undos = _undos(e, task)
    for before, undo in pairwise(undos):
        if not follows(undo, before):
            steps = f"{undo.payload['step']} before that of {before.payload['step']}"
            result.add("out_of_order", f"Task {task.id} sent the undo of {steps} was handled.")
    if not all(follows(undo, before) for undo in undos for before in _undos(e, *e.subtree(task)[1:])):
        result.add("out_of_order", f"Task {task.id} began to undo before its descendants were undone.")
