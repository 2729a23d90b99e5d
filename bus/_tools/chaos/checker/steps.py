"""A finished step does not run again, and later runs get what was stored.

Each call of a step's function makes a new random value. A call that is cut short, or whose worker has lost the
delivery, gives its value to no handler. So handlers may only ever have been given the stored one.
"""

from postbus._tools.chaos.checker.evidence import Evidence
from postbus._tools.chaos.checker.verdict import Verdict


def check(e: Evidence, verdict: Verdict) -> None:
    for (message_id, name), given in e.step_values.items():
        what, stored = f"Step {name} of message {message_id}", e.steps.get((message_id, name))
        if stored is None:
            verdict.add("lost", f"{what} finished, and is not stored.")
        if len(values := given | ({stored} if stored else set())) > 1:
            verdict.add("steps_rerun", f"{what} finished {len(values)} times.")

    for piece in e.messages.values():
        if piece.type == "Piece" and (part := piece.caused_by):
            made, answer, polished = piece.payload["value"].split()
            replies = [row.reply for request in e.caused(part, "Question") for row in e.handled.get(request.id, [])]
            if (made, polished) != (e.steps.get((part, "make")), e.steps.get((part, "polish"))):
                verdict.add("lost", f"{piece} is made of step results that are not stored.")
            if answer not in replies:
                verdict.add("lost", f"{piece} is made of a reply that is not stored.")
