"""Whether a repair would go on as if a clean-up had not run. Only a person knows what that took back. No I/O."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace

import asyncpg

from postbus._engine.retrace import sites
from postbus.recovery._remedies import DIVERGED
from postbus.recovery._wording import command, listed, quoted
from postbus.recovery.replay.entries import Outline, Plan

_NAMED = 5


@dataclass(frozen=True)
class Doubt:
    steps: list[asyncpg.Record]  # of the clean-up
    earlier: list[str]  # the stored steps that it may have taken back. One that was interrupted may have no entry.
    needs_new_keys: bool  # a replay would give those their old idempotency keys
    is_final: bool = False  # the replay would run one of those again with its old key, so no consent helps

    def way_on(self, *, as_fork: bool = False) -> str:
        task_id = self.steps[0]["task_id"]
        why = " A replay would reuse its idempotency key, which a provider takes for a repeat." * self.needs_new_keys
        if not self.earlier:
            anew = command("fork", task_id) if task_id else "publish the message anew"
            return f"Begin anew.{why} For new keys: {anew}"
        first = self.earlier[0]
        if not (as_fork or self.needs_new_keys):
            how = f"replay with --from-step {quoted(first)}"
        else:
            how = command("fork", task_id, from_step=first) if task_id else "publish the message anew"
        return f"Begin from the first step that was taken back.{why} If that is {first!r}: {how}"

    def warning(self, *, as_fork: bool = False) -> str:
        names = [step["name"] for step in self.steps]
        consent = " ".join(f"--repeat {quoted(name)}" for name in names)
        otherwise = f"Only if it took none of those back, and may run again, add {consent}."
        if self.is_final:
            otherwise = "If it took none of those back, fork from a later step, which keeps them." * bool(self.earlier)
        taken_back = listed(self.earlier, _NAMED) if self.earlier else "a step that was interrupted"
        return (
            f"{self.steps[0]['agent']} has cleaned up with {listed(names, _NAMED)}, which may have taken back "
            f"{taken_back}. {self.way_on(as_fork=as_fork)}\n{otherwise}"
        ).rstrip()


def in_replay(
    outline: Outline,
    plan: Plan,
    repeat: Collection[str] = (),
    *,
    keep_steps: bool = False,
    error: str | None = None,
    has_new_keys: bool = False,
) -> Doubt | None:
    """`error` is the start of the dead letter's, and `has_new_keys` holds for a corrected payload."""
    going = {row["name"] for row in plan.going}
    if not has_new_keys and (doubt := _with_old_keys(outline, plan)):
        whole = _doubt(outline, doubt.steps, outline.rows, True)  # also names the steps that the replay would keep
        return replace(whole or doubt, is_final=True)
    lost = going | {row["name"] for row in plan.spared}
    if keep_steps:  # without it, a run that leaves out a clean-up stops itself
        strayed = error if error and error.startswith(DIVERGED) else ""
        named = {row["name"] for row in _finished(outline) if f"{row['kind']} {row['name']!r}" in strayed}
        last = {row["name"] for row in at_the_end(outline)}
        lost |= last - named if "with other arguments" in strayed else last | named  # the run came to such a step
    steps = [row for row in _finished(outline) if row["name"] in lost and row["name"] not in repeat]
    same_keys = (_uses_keys(outline) or _may_use_keys(plan.going)) and not has_new_keys
    # Where keys are used, a step that runs again may have no effect, and so is no better than one that is kept.
    return _doubt(outline, steps, outline.rows if same_keys else outline.rows.keys() - going, same_keys)


def _with_old_keys(outline: Outline, plan: Plan) -> Doubt | None:
    """Set if the replay would drop a clean-up, and run what that may have taken back again with the same key."""
    going = {row["name"] for row in plan.going}
    if not (_uses_keys(outline) or _may_use_keys(filter(_has_finished, plan.going))):
        return None
    dropped = [row for row in _begun(outline) if row["name"] in going]
    # The step that a halt cancels gets no entry, and runs again whatever is kept.
    was_halted = any(sites.follows_a_halt(row["site"]) for row in dropped)
    return _doubt(outline, dropped, outline.rows if was_halted else going, True)


def spare(outline: Outline, plan: Plan) -> Doubt | None:
    """Keeps the clean-ups that may have taken back what stays. A run that passes over one then stops."""
    going = {row["name"] for row in plan.going}
    dropped = [row for row in _finished(outline) if row["name"] in going]
    if doubt := _doubt(outline, dropped, outline.rows.keys() - going, False):
        plan.going = [row for row in plan.going if row not in doubt.steps]
        plan.spared += doubt.steps
    return doubt


def in_fork(outline: Outline, kept: Container[str], repeat: Collection[str]) -> Doubt | None:
    dropped = [row for row in _begun(outline) if row["name"] not in kept and row["name"] not in repeat]
    return _doubt(outline, dropped, kept, False)


def at_the_end(outline: Outline) -> list[asyncpg.Record]:
    """The finished steps of clean-ups after which the handler went on to no other work."""
    work = (row for row in outline.rows.values() if row["kind"] != "value" and not _is_in_one(row))
    last = max((row["position"] for row in work if row["status"] == "done"), default=0)
    return [row for row in _finished(outline) if row["position"] > last or sites.follows_a_halt(row["site"])]


def after_a_halt(outline: Outline) -> str | None:
    """Set if a halt has made the handler clean up."""
    if not (steps := outline.clean_ups()):
        return None
    doubt = _doubt(outline, steps, outline.rows, _uses_keys(outline))
    return (
        f"{steps[0]['agent']} was stopped and has cleaned up with {listed([step['name'] for step in steps], _NAMED)}, "
        "so it cannot go on where it stopped. "
    ) + (doubt.way_on() if doubt else f"To begin again, replay with --from-step {quoted(steps[0]['name'])}")


def names(outline: Outline) -> set[str]:
    return {row["name"] for row in outline.rows.values() if _is_in_one(row)}


def _doubt(outline: Outline, steps: list[asyncpg.Record], relied_on: Container[str], same_keys: bool) -> Doubt | None:
    """With the same keys a step that failed or was interrupted counts too, as it may have had its effect."""
    tried = [row for row in outline.rows.values() if _has_finished(row) or (same_keys and row["kind"] == "step")]
    done = [row for row in tried if row["name"] in relied_on]
    found, earlier = [], set()
    for step in steps:
        # Within a step that has finished, a clean-up is that step's own affair.
        outer = (name for name in outline.around(step["name"]) if name in outline.rows)
        own = next((name for name in outer if _has_finished(outline.rows[name])), None)
        before = [row["name"] for row in done if row["position"] < step["position"] and row not in steps]
        if before := [name for name in before if own is None or own in outline.around(name)]:
            found.append(step)
            earlier.update(before)
        elif same_keys and own is None and all(row in steps for row in tried if row["position"] < step["position"]):
            found.append(step)  # what it cleaned up after has no entry
    return Doubt(found, [row["name"] for row in done if row["name"] in earlier], same_keys) if found else None


def _finished(outline: Outline) -> list[asyncpg.Record]:
    return [row for row in outline.rows.values() if _has_finished(row) and _is_in_one(row)]


def _begun(outline: Outline) -> list[asyncpg.Record]:
    return list({row["name"]: row for row in (*_finished(outline), *outline.clean_ups())}.values())


def _has_finished(row: asyncpg.Record) -> bool:
    return bool(row["kind"] in ("step", "ask") and row["status"] == "done")


def _is_in_one(row: asyncpg.Record) -> bool:
    return sites.is_in_a_block(row["site"]) or sites.follows_a_halt(row["site"])


def _uses_keys(outline: Outline) -> bool:
    return any(sites.may_use_a_key(row["site"]) for row in outline.rows.values())


def _may_use_keys(rows: Iterable[asyncpg.Record]) -> bool:
    """The site of a once=True step is stored as it begins, and so tells of no key that its function asked for."""
    return any(row["once"] or sites.may_use_a_key(row["site"]) for row in rows)
