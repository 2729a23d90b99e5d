"""What the engine does for forks: it guards the unsafe steps that one took over, and names a step that failed."""

import json
from typing import NamedTuple

from postbus._engine.retrace.branches import Scope
from postbus._engine.retrace.entries import Entry
from postbus._model.errors import Reject

GUARD = "postbus.guard"  # the entry of a fork whose result is a Guard
WOULD_REPEAT = "This fork may be about to repeat"  # explain looks for these words
_RAISED_IN = "\nIt was raised in the step "


class Guard(NamedTuple):
    """A fork that strays from its original may come to a step again that it took over, as in a child of a new id.

    The deliveries and children that were written with the fork are exempt: their steps were checked then.
    """

    steps: list[tuple[str, str, str | None]]  # agent, name and function of those that must not run again
    repeat: list[str]
    deliveries: list[int]
    children: list[str]

    @classmethod
    def of(cls, result: str) -> "Guard":
        return cls(*json.loads(result))

    def binds(self, delivery_id: int, line: list[str]) -> bool:
        """`line` has the ids of the delivery's task and of those above it."""
        return delivery_id not in self.deliveries and set(line).isdisjoint(self.children)

    def refusal(self, agent: str, step: Entry) -> Reject | None:
        """A step's name may hold an id, so its function counts too."""
        own = [(name, function) for owner, name, function in self.steps if owner == agent]
        alike = [name for name, _ in own if name == step.name] or [name for name, each in own if each == step.subject]
        if not alike or step.name in self.repeat:
            return None
        return Reject(
            f"{WOULD_REPEAT} {', '.join(map(repr, alike[:50]))}, which its original had begun and which is unsafe "
            f"to repeat: it came to {step} in work that the original's record does not have. A message that holds "
            "ctx.task_id can cause that. If the step is to run, fork the original again, with --repeat for each."
        )


NO_GUARD = Guard([], [], [], [])


def with_failed_step(trace: str, error: BaseException, root: Scope | None) -> str:
    """The step that fails its handler is not stored, so its traceback names it."""
    step = next((entry for entry, _, failure in (root.unsaved if root else ()) if failure is error), None)
    return f"{trace.rstrip()}{_RAISED_IN}{json.dumps(step.name, ensure_ascii=False)}.\n" if step else trace


def failed_step(trace: str | None) -> str | None:
    _, found, rest = (trace or "").rpartition(_RAISED_IN)
    try:
        return str(json.loads(rest.removesuffix(".\n"))) if found else None
    except ValueError:
        return None
