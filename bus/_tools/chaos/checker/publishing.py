"""A message exists exactly if its transaction committed, once, and as it was given. Its delivery never vanishes."""

from postbus._tools.chaos.checker.evidence import Evidence, grouped
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("publishing", "Nothing published is lost.", "publishes whose outcome was known")


def check(e: Evidence, result: Result) -> None:
    from_outside = (message for message in e.workload if message.sender is None)
    stored = grouped(from_outside, lambda message: message.payload["label"])
    for publish in e.publishes.values():
        copies = [stored.pop(sent["payload"]["label"], []) for sent in publish.messages]
        # A publisher that was killed or cut off does not know. Then it is all or nothing.
        has_trace = any(copies) or publish.name in e.orders
        owed = int(publish.outcome == "committed" or (publish.outcome == "unknown" and has_trace))
        result.exercised += publish.outcome != "unknown"
        told = f"publish {publish.name} ({publish.outcome})"
        result.count(f"The order row of {told}", e.orders[publish.name], owed * publish.has_order)
        for sent, messages in zip(publish.messages, copies, strict=True):
            result.count(f"Message {sent['payload']['label']} of {told}", len(messages), owed)
            for message in messages:
                if (message.key, message.payload) != (sent["key"], sent["payload"]):
                    result.add("lost", f"{message} is not what {told} gave.")
    for label, messages in stored.items():
        result.count(f"Message {label}, which nobody published", len(messages), 0)
    _check_deliveries(e, result)


def _check_deliveries(e: Evidence, result: Result) -> None:
    cancelled = e.lines_by("cancelling", "task_id")
    causes = (t for t in e.tasks.values() if t.id in cancelled or t.deadline or (t.has_ended and t.status == "failed"))
    may_be_halted = {task.id for cause in causes for task in e.subtree(cause)}
    for message in e.workload:
        if not e.has_run(message.id):  # otherwise the outcome is one of its handler's effects
            result.count(f"The delivery of {message}", e.outcomes(message.id), 1)
        if message.id in e.withdrawn and message.task_id not in may_be_halted:
            result.add("lost", f"{message} was withdrawn, and nobody cancelled its task.")
    for message_id in (e.entries.keys() | e.receipts.keys()) - e.messages.keys():
        result.add("lost", f"Message {message_id} was handled, and is not stored.")
