"""A message exists exactly if its transaction committed, once, and as it was given."""

from postbus._tools.chaos.checker.evidence import Evidence, grouped
from postbus._tools.chaos.checker.verdict import Verdict


def check(e: Evidence, verdict: Verdict) -> None:
    from_outside = (message for message in e.messages.values() if message.type in ("Add", "Job"))
    stored = grouped(from_outside, lambda message: message.payload["label"])
    for publish in e.publishes.values():
        copies = [stored.pop(sent["payload"]["label"], []) for sent in publish.messages]
        # A publisher that was killed or cut off does not know. Then it is all or nothing.
        has_trace = any(copies) or publish.name in e.orders
        owed = int(publish.outcome == "committed" or (publish.outcome == "unknown" and has_trace))
        told = f"publish {publish.name} ({publish.outcome})"
        verdict.count(f"The order row of {told}", e.orders[publish.name], owed * publish.has_order)
        for sent, messages in zip(publish.messages, copies, strict=True):
            verdict.count(f"Message {sent['payload']['label']} of {told}", len(messages), owed)
            for message in messages:
                if (message.key, message.payload) != (sent["key"], sent["payload"]):
                    verdict.add("lost", f"{message} is not what {told} gave.")
    for label, messages in stored.items():
        verdict.count(f"Message {label}, which nobody published", len(messages), 0)
