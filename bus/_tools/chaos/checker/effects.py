"""A message that was handled has its inbox row and all of its effects, once. Any other has none."""

from postbus._tools.chaos.checker.evidence import Evidence, Message
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("effects", "A handler's effects commit once, together.", "deliveries handled after a run was undone")


def check(e: Evidence, result: Result) -> None:
    for message in e.workload:
        if e.has_run(message.id):
            result.count(f"The delivery of {message}, whose handler ran", e.outcomes(message.id), 1)
        result.exercised += message.id in e.handled and message.id in e.failures
        _check_effects(e, result, message)
    _check_states(e, result)
    _check_results(e, result)


def _check_effects(e: Evidence, result: Result, message: Message) -> None:
    done = int(message.id in e.handled)

    def published(type: str, owed: int, at_most: int | None = None) -> None:
        result.count(f"{type} messages of {message}", len(e.caused(message.id, type)), owed, at_most=at_most)

    # A cancel withdraws dead letters too.
    published("DeliveryFailed", int(message.id in e.dead), at_most=1 if message.id in e.withdrawn else None)
    match message.type:
        case "Add":
            published("Counted", done)
        case "Counted":
            result.count(f"SQL rows of {message}", len(e.entries.get(message.id, [])), done)
        case "Job":
            indexes = [part.payload["index"] for part in e.caused(message.id, "Part")]
            for index in range(message.payload["parts"]):
                flushed = 1 if index == 0 else None  # the first part goes out before the handler ends
                result.count(f"Part {index} of {message}", indexes.count(index), done, at_most=flushed)
        case "Part":
            published("Question", done, at_most=1)
            published("Piece", done)
        case "Piece" | "TakeBack":
            result.count(f"SQL rows of {message}", e.receipts[message.id], done)
        case "Errand":
            result.count(f"SQL rows of {message}", e.receipts[message.id], done * message.payload["has_receipt"])
        case "Limb" | "Order":
            started = [child.task_id for child in e.caused(message.id, message.type)]
            for label in (child["label"] for child in message.payload["children"]):
                flushed = None if message.payload.get("waits") == "never" else 1
                result.count(f"Child {label} of {message}", started.count(label), done, at_most=flushed)
        case "Shift":
            published("Logged", done)


def _check_states(e: Evidence, result: Result) -> None:
    for agent, key in sorted(e.mailboxes.keys() | e.states.keys()):
        if agent in ("Counter", "Ledger", "Joiner"):
            handled, state = e.mailboxes.get((agent, key), []), e.states.get((agent, key)) or {}
            counted = len(state.get("values", [])) if agent == "Joiner" else state.get("count", 0)
            result.count(f"Messages counted in the state of {agent}/{key}", counted, len(handled))


def _check_results(e: Evidence, result: Result) -> None:
    for job in e.of_type("Job"):
        if (task := e.tasks.get(job.task_id or "")) and task.status == "completed":
            pieces = [message.payload["value"] for message in e.by_task[task.id] if message.type == "Piece"]
            if sorted(task.result) != sorted(pieces):
                result.add("lost", f"The result of task {task.id} is not made of its pieces.")
