"""What replay, discard, explain and verify return. Their texts are for people, and may be reworded."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Delivery:
    message_id: str
    task_id: str | None
    agent: str
    key: str
    type: str


@dataclass(frozen=True, kw_only=True)
class Selected(Delivery):
    """A delivery that a repair covers.

    ref    names it as it stands. Pass a preview's refs as `only`, to act on those and no others.
    error  the start of its last error
    """

    ref: str
    error: str | None
    tenant: str | None = None


@dataclass(frozen=True, kw_only=True)
class Rerun(Selected):
    """A delivery that runs again. Its reused steps return their stored results; dropped ones run afresh."""

    reused_steps: tuple[str, ...]
    dropped_steps: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a replay did, or with `dry_run` would do.

    deliveries    empty if there was nothing to run
    reopened      the tasks whose outcome, `ctx.fail` or a time-out, was undone
    notes         what was left out or still stands in the way, and what to do about it
    needs         the options for want of which something was left: "deadline", "out_of_order" or "repeat"
    unsafe_steps  those within this replay's reach that run again only if `repeat` names them
    clean_ups     the steps that stand in the way, unless `repeat` says that they took back nothing that counts
    overtaken     the refs of those that are out of order. Pass them as `out_of_order`, to allow those and no others.
    """

    deliveries: tuple[Rerun, ...]
    reopened: tuple[str, ...]
    notes: tuple[str, ...]
    needs: tuple[str, ...] = ()
    unsafe_steps: tuple[str, ...] = ()
    clean_ups: tuple[str, ...] = ()
    overtaken: tuple[str, ...] = ()
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One reason why a task is where it is.

    kind      a stable word such as "dead_letter"; later versions may add more
    commands  shell commands that would mend it: the likeliest first, then alternatives. Words in
              capitals, such as JSON, are for you to fill in.
    task_id   the other task that it is about, if the cause lies in an ancestor, a descendant or an awaited task
    """

    kind: str
    text: str
    commands: tuple[str, ...]
    task_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why a task has not completed. Findings that need a person come first."""

    task_id: str
    status: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True, kw_only=True)
class Doubt(Delivery):
    """An unfinished delivery that verify could not pass. The reason names the remedy."""

    is_dead: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """An agent with unfinished deliveries, whose code the bus does not have."""

    agent: str
    deliveries: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What a bus's code would make of the unfinished deliveries.

    version  of the code
    checked  how many deliveries its agents have
    stops    those that would stop
    unsure   those with stored steps that lie beyond a step or wait which would have to run first
    """

    version: str
    checked: int
    stops: tuple[Doubt, ...]
    unsure: tuple[Doubt, ...]
    skipped: tuple[Skipped, ...]
