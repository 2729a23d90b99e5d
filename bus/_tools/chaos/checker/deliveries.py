"""Every message was handled once, with all of its effects, or else has none. Every task got its result."""

from postbus._tools.chaos.checker.evidence import Evidence, Message, grouped
from postbus._tools.chaos.checker.verdict import Verdict

_WORKLOAD = ("Add", "Counted", "Job", "Part", "Question", "Piece")


def check(e: Evidence, verdict: Verdict) -> None:
    for message in e.messages.values():
        if message.type in _WORKLOAD:
            _check_outcome(e, verdict, message)
            _check_effects(e, verdict, message)
    for message_id in (e.entries.keys() | e.receipts.keys()) - e.messages.keys():
        verdict.add("lost", f"Message {message_id} was handled, and is not stored.")
    _check_tasks(e, verdict)


def _check_outcome(e: Evidence, verdict: Verdict, message: Message) -> None:
    handled = e.handled.get(message.id, [])
    if message.id in e.pending:
        verdict.add("stranded", f"{message} is still {e.pending[message.id]}.")
    outcomes = len(handled) + (message.id in e.dead) + (message.id in e.pending)
    verdict.count(f"The delivery of {message}", outcomes, 1)

    # No fault may use up an attempt, so only the failures that the message asked for are in order.
    errors = [failure.error for failure in e.failures.get(message.id, []) if not failure.crashed]
    is_rejected = message.payload.get("is_rejected", False)
    told = message.payload["fails"] + is_rejected
    if any(e.crashed_out(request.id) for request in e.caused(message.id, "Question")):
        return
    if strange := [error for error in errors if "as told" not in error]:
        verdict.add("unexpected", f"{message} was charged an attempt for: {strange[0]}")
    elif (handled or message.id in e.dead) and not e.crashed_out(message.id):
        if len(errors) != told or any(row.attempts != told + 1 for row in handled):
            verdict.add("unexpected", f"{message} should fail {told} times, and failed {len(errors)} times.")
        elif bool(handled) == is_rejected:
            verdict.add("unexpected", f"{message} should{'' if is_rejected else ' not'} be a dead letter.")


def _check_effects(e: Evidence, verdict: Verdict, message: Message) -> None:
    done = int(message.id in e.handled)

    def published(type: str, owed: int, at_most: int | None = None) -> None:
        verdict.count(f"{type} messages of {message}", len(e.caused(message.id, type)), owed, at_most=at_most)

    published("DeliveryFailed", int(message.id in e.dead))
    match message.type:
        case "Add":
            published("Counted", done)
        case "Counted":
            verdict.count(f"SQL rows of {message}", len(e.entries.get(message.id, [])), done)
        case "Job":
            indexes = [part.payload["index"] for part in e.caused(message.id, "Part")]
            for index in range(message.payload["parts"]):
                flushed = 1 if index == 0 else None  # the first part goes out before the handler ends
                verdict.count(f"Part {index} of {message}", indexes.count(index), done, at_most=flushed)
        case "Part":
            published("Question", done, at_most=1)
            published("Piece", done)
        case "Piece":
            verdict.count(f"SQL rows of {message}", e.receipts[message.id], done)


def _check_tasks(e: Evidence, verdict: Verdict) -> None:
    by_task = grouped(e.messages.values(), lambda message: message.task_id)
    for job in (message for message in e.messages.values() if message.type == "Job"):
        messages, task = by_task[job.task_id], e.tasks.get(job.task_id or "")
        pieces = sorted(message.payload["value"] for message in messages if message.type == "Piece")
        if task is None:
            verdict.add("lost", f"The task of {job} is not stored.")
        elif task.status != "completed":
            if not any(e.crashed_out(message.id) for message in messages):
                verdict.add("stranded", f"Task {task.id} is {task.status}.")
        elif sorted(task.result) != pieces:
            verdict.add("lost", f"The result of task {task.id} is not made of its pieces.")
