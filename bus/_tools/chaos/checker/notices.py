"""A task that is cancelled or times out has one event that says so, and any other has none."""

from postbus._tools.chaos.checker.evidence import Evidence, grouped
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("notices", "TaskCancelled and TaskTimedOut come once.", "tasks that were cancelled or timed out")

_EVENTS = {"cancelled": "TaskCancelled", "timed_out": "TaskTimedOut"}


def check(e: Evidence, result: Result) -> None:
    stored = grouped(e.messages.values(), lambda message: (message.task_id, message.type))
    for task in e.tasks.values():
        result.exercised += task.status in _EVENTS
        for status, type in _EVENTS.items():
            events = stored.get((task.id, type), [])
            result.count(f"{type} messages of task {task.id}", len(events), int(task.status == status))
            for event in events:
                result.count(f"The delivery of {event}", e.outcomes(event.id), 1)
