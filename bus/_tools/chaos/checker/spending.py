"""What a tree spends is counted once, for the task and each ancestor, and the root's budget holds for all of it."""

from math import inf

from postbus._tools.chaos.checker.evidence import Evidence
from postbus._tools.chaos.checker.verdict import Promise, Result

PROMISE = Promise("spending", "A tree's spending adds up, under one budget.", "descendants that spent under a budget")


def check(e: Evidence, result: Result) -> None:
    calls, budgets, raises = (e.lines_by(event, "task_id") for event in ("spending", "budget", "raising"))
    for limb, task in e.starts("Limb"):
        tokens, lines = limb.payload["tokens"], calls.get(task.id, [])
        # A crash loses the spending of a call whose result was not stored.
        owed, own = tokens * ((limb.id, "spend") in e.steps), e.usage.get(task.id, 0)
        result.count(f"Tokens of task {task.id} itself", own, owed, at_most=tokens * len(lines))
        whole = sum(e.usage.get(each.id, 0) for each in e.subtree(task))
        result.count(f"Tokens of task {task.id} with its descendants", task.tokens, whole)
        result.count(f"Cost, in quarters, of task {task.id} with its descendants", int(task.cost * 4), whole)

        ancestors = e.ancestors(task)
        if lines and ancestors and (root := ancestors[-1].id) in budgets:
            result.exercised += 1
            # Each ancestor stored its own spending before it started its child.
            is_spent = tokens * len(ancestors) >= budgets[root][0]["tokens"]
            raised_at = min((line["at"] for line in raises.get(root, [])), default=inf)
            if is_spent and any(line["at"] < raised_at for line in lines):
                result.add("duplicated", f"Task {task.id} began a step when the budget of {root} was spent.")
